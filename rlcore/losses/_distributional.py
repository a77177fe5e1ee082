"""Losses on distributions of returns, with the conventions of the temporal-difference errors."""

import math

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, frozen, pick, weighted
from .._compile import fused
from .._primitives.softmax import normalized
from ..distributions._discrete import check_mask
from ._regression import check_taus, quantile_loss
from ._value import check_actions, check_reward_and_discount, greedy_action


def _check_atoms(be: Backend, name: str, atoms: Array) -> Array:
    if atoms.ndim != 1 or atoms.shape[0] == 0:
        raise ValueError(f"{name} must be a vector of atoms, got shape {tuple(atoms.shape)}")
    if (known := be.known(atoms)) is not None:
        _checks.require(name, known, np.diff(known, prepend=-np.inf) > 0, "strictly increasing")
    return atoms


@fused
def _project(be: Backend, z_p: Array, probs: Array, z_q: Array) -> Array:
    xp = be.xp
    gaps = z_q[1:] - z_q[:-1] if z_q.shape[0] > 1 else z_q[:0]
    probs = xp.where(xp.all(gaps > 0), probs, math.nan)  # for traced atoms that do not increase
    gaps = xp.concat([xp.ones_like(z_q[:1]), gaps, xp.ones_like(z_q[:1])])
    # A mass's share for an atom of `z_q` falls linearly, from 1 at that atom to 0 at its neighbour.
    offsets = clamp(be, z_p, z_q[:1], z_q[-1:])[..., None] - z_q
    to_neighbour = xp.where(offsets < 0, -gaps[:-1], gaps[1:])
    shares = clamp(be, 1 - offsets / to_neighbour, 0.0)
    return xp.sum(probs[..., None] * shares, axis=-2)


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
    _checks.has_shape("z_p", z_p, shape[-1:] if z_p.ndim == 1 else shape, " like probs")
    projected = _project(be, z_p, masses, _check_atoms(be, "z_q", z_q))
    return be.asarray(projected, _checks.result_dtype(be, probs))


def _of_action(be: Backend, table: Array, action: Array) -> Array:
    """Return ``table[..., :, action]``."""
    return pick(be, table, be.xp.broadcast_to(action[..., None], table.shape[:-1]))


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
    xp = be.xp
    probs_t = xp.exp(normalized(be, frozen(be, logits_t, stop)))
    if q_t_selector is None:
        q_t_selector = xp.sum(probs_t * atoms_t, axis=-1)
    a_t, has_action = greedy_action(be, q_t_selector, mask)
    discount_t = weighted(be, discount_t, has_action)[..., None]
    # With a discount of 0 all target atoms equal the reward, so uniform masses can stand in for
    # `probs_t`, which may be NaN there.
    target_probs = xp.where(discount_t == 0, 1 / atoms_t.shape[0], _of_action(be, probs_t.mT, a_t))
    target_atoms = r_t[..., None] + discount_t * atoms_t
    target = frozen(be, _project(be, target_atoms, target_probs, atoms_tm1), stop)
    log_probs_tm1 = normalized(be, _of_action(be, logits_tm1.mT, a_tm1))
    return -xp.sum(weighted(be, target, log_probs_tm1), axis=-1)


def _check_c51(
    be: Backend,
    atoms_tm1: Array,
    logits_tm1: Array,
    a_tm1: ArrayLike,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
) -> Array:
    """Check the shapes of a transition against `logits_tm1`, and return `a_tm1` as indices."""
    shape = tuple(_checks.classes("q_logits_tm1", logits_tm1, 2).shape)
    batch, num_actions = shape[:-2], shape[-2]
    _check_atoms(be, "q_atoms_tm1", atoms_tm1)
    _checks.has_shape("q_atoms_tm1", atoms_tm1, shape[-1:])
    _check_atoms(be, "q_atoms_t", atoms_t)
    _checks.has_shape("q_logits_t", logits_t, (*batch, num_actions, atoms_t.shape[0]))
    check_reward_and_discount(r_t, discount_t, batch)
    return check_actions(be, "a_tm1", a_tm1, batch, num_actions)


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
    a_tm1 = _check_c51(be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t)
    mask = check_mask(be, mask, logits_t[..., 0])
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
    a_tm1 = _check_c51(be, atoms_tm1, logits_tm1, a_tm1, r_t, discount_t, atoms_t, logits_t)
    _checks.has_shape("q_t_selector", selector, logits_t.shape[:-1])
    mask = check_mask(be, mask, selector)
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
    a_t, has_action = greedy_action(be, be.xp.mean(selector, axis=-2), mask)
    discount_t = weighted(be, discount_t, has_action)[..., None]
    targets = r_t[..., None] + weighted(be, discount_t, _of_action(be, dist_t, a_t))
    quantiles = _of_action(be, dist_tm1, a_tm1)
    return quantile_loss(be, quantiles, taus, frozen(be, targets, stop), kappa)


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
    for name, dist in (("dist_q_t_selector", selector), ("dist_q_t", dist_t)):
        num_quantiles = _checks.classes(name, dist, 2).shape[-2]
        _checks.has_shape(name, dist, (*batch, num_quantiles, num_actions))
    check_reward_and_discount(r_t, discount_t, batch)
    a_tm1 = check_actions(be, "a_tm1", a_tm1, batch, num_actions)
    taus = check_taus(be, "tau_q_tm1", tau_q_tm1, dist_tm1, shape[:-1])
    kappa = _checks.setting(be, "huber_param", huber_param, dist_tm1.dtype)
    mask = check_mask(be, mask, dist_tm1[..., 0, :])
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _quantile_q_loss(
        be, dist_tm1, taus, a_tm1, r_t, discount_t, selector, dist_t, kappa, mask, stop=stop
    )
