"""Losses on distributions of returns, with the conventions of the temporal-difference errors."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, frozen, pick, weighted
from .._compile import fused
from .._primitives.softmax import normalized
from ..distributions._discrete import read_mask
from ._regression import pinball, read_taus
from ._value import greedy_action, read_actions, read_step


def _support(be: Backend, name: str, atoms: Array) -> Array:
    if atoms.ndim != 1 or atoms.shape[0] == 0:
        raise ValueError(f"{name} must be a vector of atoms, got shape {tuple(atoms.shape)}")
    if (known := be.known(atoms)) is not None:
        _checks.require(name, known, np.diff(known, prepend=-np.inf) > 0, "strictly increasing")
    return atoms


@fused
def _project(be: Backend, z_p: Array, probs: Array, z_q: Array) -> Array:
    xp = be.xp
    gaps = z_q[1:] - z_q[:-1] if z_q.shape[0] > 1 else z_q[:0]
    probs = xp.where(xp.all(gaps > 0), probs, math.nan)
    gaps = xp.concat([xp.ones_like(z_q[:1]), gaps, xp.ones_like(z_q[:1])])
    offsets = clamp(be, z_p, z_q[:1], z_q[-1:])[..., None] - z_q
    shares = clamp(be, 1 - offsets / xp.where(offsets < 0, -gaps[:-1], gaps[1:]), 0.0)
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

    Examples
    --------
    >>> rlcore.losses.categorical_l2_project([0.25, 7.0], [0.5, 0.5], [0.0, 1.0, 2.0])
    array([0.375, 0.125, 0.5  ], dtype=float32)
    """
    be = resolve(z_p, probs, z_q)
    places, masses, support = _checks.floats(be, z_p=z_p, probs=probs, z_q=z_q)
    shape = _checks.classes("probs", masses).shape
    _checks.has_shape("z_p", places, shape[-1:] if places.ndim == 1 else shape, " like probs")
    projected = _project(be, places, masses, _support(be, "z_q", support))
    return be.asarray(projected, _checks.result_dtype(be, probs))


def _of_action(be: Backend, table: Array, action: Array) -> Array:
    """Return ``table[..., :, action]``."""
    return pick(be, table, be.xp.broadcast_to(action[..., None], table.shape[:-1]))


@fused
def _cross_entropy(be: Backend, mask: Array, a_tm1: Array, *arrays: Array, stop: bool) -> Array:
    xp = be.xp
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t, *selector = arrays
    probs_t = xp.exp(normalized(be, frozen(be, logits_t, stop)))
    a_t, factor = greedy_action(
        be, selector[0] if selector else xp.sum(probs_t * atoms_t, axis=-1), mask
    )
    discount_t = weighted(be, discount_t, factor)[..., None]
    # With a discount of 0 all atoms coincide, so that any masses will do.
    masses = xp.where(discount_t == 0, 1 / atoms_t.shape[0], _of_action(be, probs_t.mT, a_t))
    target = frozen(
        be, _project(be, r_t[..., None] + discount_t * atoms_t, masses, atoms_tm1), stop
    )
    log_probs = normalized(be, _of_action(be, logits_tm1.mT, a_tm1))
    return -xp.sum(weighted(be, target, log_probs), axis=-1)


def _categorical_loss(a_tm1: ArrayLike, mask: ArrayLike, stop: bool, **named: Any) -> Array:
    be = resolve(a_tm1, mask, *named.values())
    arrays = _checks.floats(be, **named)
    atoms_tm1, logits_tm1, r_t, discount_t, atoms_t, logits_t, *selector = arrays
    *batch, count, _ = _checks.classes("q_logits_tm1", logits_tm1, 2).shape
    _checks.has_shape("q_atoms_tm1", _support(be, "q_atoms_tm1", atoms_tm1), logits_tm1.shape[-1:])
    _checks.has_shape(
        "q_logits_t", logits_t, (*batch, count, *_support(be, "q_atoms_t", atoms_t).shape)
    )
    for values in selector:
        _checks.has_shape("q_t_selector", values, (*batch, count))
    read_step(r_t, discount_t, tuple(batch))
    a_tm1 = read_actions(be, "a_tm1", a_tm1, tuple(batch), count)
    return _cross_entropy(be, read_mask(be, mask, logits_t[..., 0]), a_tm1, *arrays, stop=stop)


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

    Atoms have shape ``(N,)`` and logits ``(..., A, N)``. The next action has the highest mean.

    Examples
    --------
    >>> atoms, logits = np.array([0.0, 1.0]), np.zeros((3, 2))
    >>> float(rlcore.losses.categorical_q_learning(atoms, logits, 0, 1.0, 0.9, atoms, logits))
    0.6931...
    """
    before = {"q_atoms_tm1": q_atoms_tm1, "q_logits_tm1": q_logits_tm1}
    after = {"r_t": r_t, "discount_t": discount_t, "q_atoms_t": q_atoms_t, "q_logits_t": q_logits_t}
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _categorical_loss(a_tm1, mask, stop, **before, **after)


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
    """Like `categorical_q_learning`, with the best action of a ``(..., A)`` `q_t_selector`."""
    before = {"q_atoms_tm1": q_atoms_tm1, "q_logits_tm1": q_logits_tm1}
    after = {"r_t": r_t, "discount_t": discount_t, "q_atoms_t": q_atoms_t, "q_logits_t": q_logits_t}
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _categorical_loss(a_tm1, mask, stop, **before, **after, q_t_selector=q_t_selector)


@fused
def _quantile_loss(be: Backend, mask: Array, a_tm1: Array, *arrays: Array, stop: bool) -> Array:
    taus, kappa, source, r_t, discount_t, selector, values = arrays
    a_t, factor = greedy_action(be, be.xp.mean(selector, axis=-2), mask)
    discount_t = weighted(be, discount_t, factor)[..., None]
    target = r_t[..., None] + weighted(be, discount_t, _of_action(be, values, a_t))
    return pinball(be, _of_action(be, source, a_tm1), taus, frozen(be, target, stop), kappa)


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

    The three distributions have shape ``(..., quantiles, A)``, each with its own number of
    quantiles. The next action has the highest mean under `dist_q_t_selector`.

    Examples
    --------
    >>> q = np.zeros((2, 3))
    >>> float(rlcore.losses.quantile_q_learning(q, [0.25, 0.75], 0, 1.0, 0.9, q, q))
    1.0
    """
    tables = {"dist_q_t_selector": dist_q_t_selector, "dist_q_t": dist_q_t}
    be = resolve(dist_q_tm1, tau_q_tm1, a_tm1, r_t, discount_t, huber_param, mask, *tables.values())
    arrays = _checks.floats(be, dist_q_tm1=dist_q_tm1, r_t=r_t, discount_t=discount_t, **tables)
    source, r_t, discount_t, *after = arrays
    *batch, _, count = _checks.classes("dist_q_tm1", source, 2).shape
    for name, table in zip(tables, after, strict=True):
        _checks.has_shape(name, table, (*batch, _checks.classes(name, table, 2).shape[-2], count))
    read_step(r_t, discount_t, tuple(batch))
    a_tm1 = read_actions(be, "a_tm1", a_tm1, tuple(batch), count)
    taus = read_taus(be, "tau_q_tm1", tau_q_tm1, source, source.shape[:-1])
    kappa = _checks.setting(be, "huber_param", huber_param, source.dtype)
    mask = read_mask(be, mask, source[..., 0, :])
    stop = _checks.switch("stop_target_gradients", stop_target_gradients)
    return _quantile_loss(be, mask, a_tm1, taus, kappa, *arrays, stop=stop)
