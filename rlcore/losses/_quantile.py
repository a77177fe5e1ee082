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
    """Return the quantile regression loss of QR-DQN and IQN (Dabney et al. 2018).

    The next action `a_t` is the legal one with the highest mean under `dist_q_t_selector`::

        u[i, j] = r_t + discount_t * dist_q_t[j, a_t] - dist_q_tm1[i, a_tm1]
        loss = sum over i of mean over j of abs(tau_q_tm1[i] - (u < 0)) * abs(u)

    With kernels, an eager call on NumPy, CuPy or Torch never holds the ``N * M`` errors of all
    pairs. It does under JAX, a compiler or `torch.func`, for a second derivative, and when the
    targets, the levels or `huber_param` carry gradient.

    Gradients: `dist_q_tm1`, `tau_q_tm1` and `huber_param` carry gradient. With
    ``stop_target_gradients=False``, `r_t`, `discount_t` and `dist_q_t` do too. `dist_q_t_selector`
    never does.

    Parameters
    ----------
    dist_q_tm1 : array (..., N, A)
        `N` quantiles of each of `A` actions at the step's start. Actions lie on the last axis,
        unlike in the categorical losses. The leading axes are batch axes.
    tau_q_tm1 : array (N,) or (..., N)
        The levels of those quantiles, in ``[0, 1]``.
    a_tm1 : int array (...)
        The action taken, in ``[0, A)``.
    r_t : float or array (...)
        The step's reward.
    discount_t : float or array (...)
        The discount of the next value: `gamma`, or 0 after a termination. Where it is 0, the next
        values are ignored, even NaN.
    dist_q_t_selector : array (..., K, A)
        `K` quantiles at the step's end that select the next action. Pass the online network's for
        double Q-learning, and otherwise `dist_q_t`.
    dist_q_t : array (..., M, A)
        `M` quantiles at the step's end that value the next action, usually from the target network.
    huber_param : float, default 0.0
        If positive, ``huber_loss(u, huber_param)`` replaces ``abs(u)``. As in rlax, it is not
        divided by `huber_param`.
    stop_target_gradients : bool, default True
        Whether the target is cut off from the gradient.
    mask : bool array (..., A) or (A,), default None
        True for the legal actions at the step's end. Where none is legal, the next value is 0.

    Returns
    -------
    losses : array (...)
        One for each transition. Nothing is reduced.

    Examples
    --------
    >>> quantiles, taus = np.zeros((2, 3)), [0.25, 0.75]  # 2 quantiles of 3 actions
    >>> float(rlcore.losses.quantile_q_learning(quantiles, taus, 0, 1.0, 0.9, quantiles, quantiles))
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
