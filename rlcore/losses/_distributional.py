"""Losses on distributions of returns, with the conventions of the temporal-difference errors."""

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, all_frozen, as_rows, optional_arg, shaped
from .._compile import fused
from .._primitives.projection import project, projected_cross_entropy
from .._primitives.regression import quantile_losses
from .._primitives.softmax import softmax_mean
from .._primitives.targets import greedy_targets
from ..distributions._discrete import check_mask
from ._regression import check_taus
from ._value import check_actions, check_reward_and_discount


def _check_atoms(be: Backend, name: str, atoms: Array) -> Array:
    if atoms.ndim != 1 or atoms.shape[0] == 0:
        raise ValueError(f"{name} must be a vector of atoms, got shape {tuple(atoms.shape)}")
    if (known := be.known(atoms)) is not None:
        previous = np.concatenate([(-np.inf,), known[:-1]])
        _checks.require(name, known, known > previous, "strictly increasing")
    return atoms


_project = fused(project)


def categorical_l2_project(z_p: ArrayLike, probs: ArrayT, z_q: ArrayLike) -> ArrayT:
    """Move each mass to the two nearest atoms of another support (Bellemare et al. 2017).

    Parameters
    ----------
    z_p
        Where the masses lie, of shape ``(P,)`` or ``(..., P)``.
    probs
        The masses, of shape ``(..., P)``.
    z_q
        The new support, of shape ``(Q,)``: increasing, though not necessarily evenly.

    Returns
    -------
    projected
        The masses on `z_q`, of shape ``(..., Q)``. Gradient reaches `probs` and `z_p`.

    Examples
    --------
    >>> rlcore.losses.categorical_l2_project([0.25, 7.0], [0.5, 0.5], [0.0, 1.0, 2.0])
    array([0.375, 0.125, 0.5  ], dtype=float32)
    """
    be = resolve(z_p, probs, z_q)
    z_p, masses, z_q = _checks.floats(be, z_p=z_p, probs=probs, z_q=z_q)
    shape = _checks.classes("probs", masses).shape
    z_p = _checks.row_or_broadcast(be, "z_p", z_p, shape)
    projected = _project(be, z_p, masses, _check_atoms(be, "z_q", z_q))
    return be.asarray(projected, _checks.result_dtype(be, probs))


@fused
def _c51_loss(
    be: Backend,
    atoms_tm1: Array,
    logits_tm1: Array,
    a_tm1: Array,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
    q_t_selector: Array,
    mask: Array,
    *,
    stop: bool,
) -> Array:
    """Without a `q_t_selector`, the means of the next distributions select the next action."""
    if q_t_selector is None:
        (means,) = softmax_mean(be, as_rows(be, logits_t), atoms_t)
        q_t_selector = shaped(be, means, logits_t.shape[:-1])
    atoms_tm1, r_t, discount_t, atoms_t, logits_t = all_frozen(
        be, stop, atoms_tm1, r_t, discount_t, atoms_t, logits_t
    )
    transition = a_tm1, r_t, discount_t, atoms_t, logits_t, be.stop_gradient(q_t_selector)
    return projected_cross_entropy(be, logits_tm1, atoms_tm1, *transition, *optional_arg(mask))[0]


def _check_c51(
    be: Backend,
    atoms_tm1: Array,
    logits_tm1: Array,
    a_tm1: ArrayLike,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
) -> tuple[Array, ...]:
    """Return `a_tm1` as indices, `r_t`, `discount_t` and `logits_t`, to match `logits_tm1`."""
    shape = tuple(_checks.classes("q_logits_tm1", logits_tm1, 2).shape)
    batch, num_actions = shape[:-2], shape[-2]
    _check_atoms(be, "q_atoms_tm1", atoms_tm1)
    _checks.has_shape("q_atoms_tm1", atoms_tm1, shape[-1:])
    if atoms_t is not atoms_tm1:
        _check_atoms(be, "q_atoms_t", atoms_t)
    shape_t = (*batch, num_actions, atoms_t.shape[0])
    logits_t = _checks.broadcast(be, "q_logits_t", logits_t, shape_t, exact=2)
    r_t, discount_t = check_reward_and_discount(be, r_t, discount_t, batch)
    return check_actions(be, "a_tm1", a_tm1, batch, num_actions), r_t, discount_t, logits_t


def categorical_q_learning(
    q_atoms_tm1: ArrayLike,
    q_logits_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_atoms_t: ArrayLike,
    q_logits_t: ArrayLike,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Return C51's cross-entropy to the projected target (Bellemare et al. 2017).

    The next action `a_t` is the legal one whose distribution has the highest mean::

        target = project(r_t + discount_t * q_atoms_t, softmax(q_logits_t[a_t]), q_atoms_tm1)
        loss = -sum(target * log_softmax(q_logits_tm1[a_tm1]))

    where `project` is `categorical_l2_project`.

    Parameters
    ----------
    q_atoms_tm1, q_atoms_t
        The increasing supports at the step's start and end, of shapes ``(N,)`` and ``(M,)``.
    q_logits_tm1, q_logits_t
        Shapes ``(..., A, N)`` and ``(..., A, M)``.
    a_tm1, r_t, discount_t, mask
        As for `q_learning`.
    stop_target_gradients
        If True only `q_logits_tm1` carries gradient. If False the target does too.

    Returns
    -------
    loss
        Shape ``(...)``.

    Examples
    --------
    >>> atoms, logits = np.array([0.0, 1.0]), np.zeros((3, 2))
    >>> float(rlcore.losses.categorical_q_learning(atoms, logits, 0, 1.0, 0.9, atoms, logits))
    0.6931...
    """
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    be = resolve(a_tm1, mask, q_atoms_tm1, q_logits_tm1, r_t, discount_t, q_atoms_t, q_logits_t)
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t = _checks.floats(
        be,
        q_atoms_tm1=q_atoms_tm1,
        q_logits_tm1=q_logits_tm1,
        r_t=r_t,
        discount_t=discount_t,
        q_atoms_t=q_atoms_t,
        q_logits_t=q_logits_t,
    )
    a_tm1, r_t, discount_t, logits_t = _check_c51(
        be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t
    )
    mask = check_mask(be, mask, logits_t.shape[:-1])
    return _c51_loss(
        be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t, None, mask, stop=stop
    )


def categorical_double_q_learning(
    q_atoms_tm1: ArrayLike,
    q_logits_tm1: ArrayT,
    a_tm1: ArrayLike,
    r_t: ArrayLike,
    discount_t: ArrayLike,
    q_atoms_t: ArrayLike,
    q_logits_t: ArrayLike,
    q_t_selector: ArrayLike,
    stop_target_gradients: bool = True,
    *,
    mask: ArrayLike = None,
) -> ArrayT:
    """Return `categorical_q_learning`'s loss, with ``argmax(q_t_selector)`` as the next action.

    Parameters
    ----------
    q_t_selector
        Q values of shape ``(..., A)``, usually from the online network. They carry no gradient.
        The other arguments are those of `categorical_q_learning`.

    Returns
    -------
    loss
        Shape ``(...)``.
    """
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    be = resolve(
        a_tm1, mask, q_atoms_tm1, q_logits_tm1, r_t, discount_t, q_atoms_t, q_logits_t, q_t_selector
    )
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t, selector = _checks.floats(
        be,
        q_atoms_tm1=q_atoms_tm1,
        q_logits_tm1=q_logits_tm1,
        r_t=r_t,
        discount_t=discount_t,
        q_atoms_t=q_atoms_t,
        q_logits_t=q_logits_t,
        q_t_selector=q_t_selector,
    )
    a_tm1, r_t, discount_t, logits_t = _check_c51(
        be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t
    )
    selector = _checks.broadcast(be, "q_t_selector", selector, logits_t.shape[:-1], exact=1)
    mask = check_mask(be, mask, selector.shape)
    return _c51_loss(
        be,
        atoms_tm1,
        logits_tm1,
        a_tm1,
        r_t,
        discount_t,
        atoms_t,
        logits_t,
        selector,
        mask,
        stop=stop,
    )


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
