"""Q-learning on quantiles of returns."""

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, all_frozen, optional_arg
from .._compile import fused
from .._primitives.regression import quantile_losses
from .._primitives.targets import greedy_targets
from ..distributions._discrete import check_mask
from ._regression import check_taus
from ._value import check_actions, check_reward_and_discount


@fused
def _quantile_q_loss(
    be: Backend,
    dist_tm1: Array,
    taus: Array,
    a_tm1: Array,
    r_t: Array,
    discount_t: Array,
    selector: Array,
    dist_t: Array,
    kappa: Array,
    mask: Array,
    *,
    stop: bool,
) -> Array:
    r_t, discount_t, dist_t = all_frozen(be, stop, r_t, discount_t, dist_t)
    (targets,) = greedy_targets(
        be, r_t, discount_t, dist_t, be.stop_gradient(selector), *optional_arg(mask)
    )
    return be.sum_last(quantile_losses(be, dist_tm1, a_tm1, taus, targets, kappa)[0])


def quantile_q_learning(
    dist_q_tm1: ArrayT,
    tau_q_tm1: ArrayLike,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    dist_q_t_selector: ArrayLike,
    dist_q_t: ArrayLike,
    huber_param: ArrayLike = 0.0,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Return the `quantile_regression_loss` of QR-DQN and IQN (Dabney et al. 2018).

    It compares ``dist_q_tm1[:, a_tm1]`` with the targets ``r_t + discount_t * dist_q_t[:, a_t]``,
    where `a_t` is the legal action with the highest mean under `dist_q_t_selector`.

    Parameters
    ----------
    dist_q_tm1, dist_q_t_selector, dist_q_t
        Shape ``(..., quantiles, A)``, each with its own number of quantiles.
    tau_q_tm1
        The levels of `dist_q_tm1`, of shape ``(quantiles,)`` or ``(..., quantiles)``.
    a_tm1, r_t, discount_t, mask
        As for `q_learning`.
    huber_param
        If positive, errors go through `huber_loss` with this `delta`.
    stop_target_gradients
        If True the targets carry no gradient. `dist_q_tm1` always does, and the selector never.

    Returns
    -------
    loss
        Shape ``(...)``.

    Examples
    --------
    >>> q = np.zeros((2, 3))
    >>> float(rlcore.losses.quantile_q_learning(q, [0.25, 0.75], 0, 1.0, 0.9, q, q))
    1.0
    """
    be = resolve(
        dist_q_tm1,
        tau_q_tm1,
        a_tm1,
        r_t,
        discount_t,
        huber_param,
        mask,
        dist_q_t_selector,
        dist_q_t,
    )
    dist_tm1, r_t, discount_t, selector, dist_t = _checks.floats(
        be,
        dist_q_tm1=dist_q_tm1,
        r_t=r_t,
        discount_t=discount_t,
        dist_q_t_selector=dist_q_t_selector,
        dist_q_t=dist_q_t,
    )
    shape = tuple(_checks.classes("dist_q_tm1", dist_tm1, 2).shape)
    batch, num_actions = shape[:-2], shape[-1]

    def check_next(name: str, dist: Array) -> Array:
        num_quantiles = _checks.classes(name, dist, 2).shape[-2]
        return _checks.broadcast(be, name, dist, (*batch, num_quantiles, num_actions), exact=2)

    selector, dist_t = check_next("dist_q_t_selector", selector), check_next("dist_q_t", dist_t)
    r_t, discount_t = check_reward_and_discount(be, r_t, discount_t, batch)
    a_tm1 = check_actions(be, "a_tm1", a_tm1, batch, num_actions)
    taus = check_taus(be, "tau_q_tm1", tau_q_tm1, dist_tm1, shape[:-1])
    kappa = _checks.setting(be, "huber_param", huber_param, dist_tm1.dtype)
    mask = check_mask(be, mask, (*batch, num_actions))
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _quantile_q_loss(
        be, dist_tm1, taus, a_tm1, r_t, discount_t, selector, dist_t, kappa, mask, stop=stop
    )
