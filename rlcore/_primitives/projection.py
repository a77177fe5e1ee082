"""Moving masses to the two nearest atoms of a support: C51's loss, and two-hot targets."""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive

from .._array_ops import clamp, weighted
from .outputs import without_last_axis
from .softmax import normalized
from .targets import greedy_action, of_action


def project(be: Backend, z_p: Array, probs: Array, z_q: Array) -> Array:
    """Split each mass of `probs`, which lies at `z_p`, between the atoms of `z_q` around it."""
    xp, size = be.xp, z_q.shape[0]
    z_p = xp.broadcast_to(clamp(be, z_p, z_q[:1], z_q[-1:]), probs.shape)
    if size == 1:
        return be.sum_last(probs + 0 * z_p, keepdims=True)  # a NaN position still shows
    gaps, positions = z_q[1:] - z_q[:-1], xp.reshape(be.stop_gradient(z_p), (-1,))
    lower = xp.reshape(be.count_below(be.stop_gradient(z_q[1:]), positions), probs.shape)
    lower = clamp(be, lower, high=size - 2)
    upper_share = (z_p - be.take(z_q, lower)) / be.take(gaps, lower)
    masses = xp.concat([probs * (1 - upper_share), probs * upper_share], axis=-1)
    projected = be.sum_into_bins(masses, xp.concat([lower, lower + 1], axis=-1), size)
    # A NaN makes its whole row NaN. So do atoms that do not increase, which no check has caught if
    # they are traced or on a GPU.
    atoms_increase, has_nan = xp.all(gaps > 0), xp.any(xp.isnan(masses), axis=-1, keepdims=True)
    return projected * xp.where(atoms_increase & ~has_nan, be.full((), 1, probs.dtype), math.nan)


def _one_per_transition(be: Backend, logits_tm1: Array, *others: Array) -> Any:
    return [(logits_tm1.shape[:-2], logits_tm1.dtype)]


@primitive(_one_per_transition, differentiable=True, slopes=1, eager_only=True)
def projected_cross_entropy(
    be: Backend,
    logits_tm1: Array,
    atoms_tm1: Array,
    a_tm1: Array,
    r_t: Array,
    discount_t: Array,
    atoms_t: Array,
    logits_t: Array,
    selector: Array,
    mask: Array = None,
) -> tuple[Array]:
    """Return C51's loss, with the next action from the Q values in `selector`."""
    xp = be.xp
    a_t, has_action = greedy_action(be, selector, mask)
    discount_t = weighted(be, discount_t, has_action)[..., None]
    # With a discount of 0 all target atoms equal the reward, so uniform masses can stand in for
    # the next distribution, which may be NaN there.
    logits_t = xp.where(discount_t == 0, 0.0, of_action(be, logits_t.mT, a_t))
    target_atoms = r_t[..., None] + discount_t * atoms_t
    target = project(be, target_atoms, xp.exp(normalized(be, logits_t)), atoms_tm1)
    log_probs_tm1 = normalized(be, of_action(be, logits_tm1.mT, a_tm1))
    losses = -xp.sum(weighted(be, target, log_probs_tm1), axis=-1)
    return (xp.where((a_tm1 >= 0) & (a_tm1 < logits_tm1.shape[-2]), losses, math.nan),)


def _one_per_bin(be: Backend, x: Array, *others: Array, bins: int) -> Any:
    return [((*x.shape, bins), x.dtype)]


@primitive(_one_per_bin, differentiable=True, eager_only=True)
def two_hot(be: Backend, x: Array, low: Array, bins_per_unit: Array, *, bins: int) -> tuple[Array]:
    """Split each value between the two nearest of `bins` evenly spaced points from `low` on."""
    xp = be.xp
    position = clamp(be, (x[..., None] - low) * bins_per_unit, 0.0, bins - 1.0)
    lower_bin = clamp(be, xp.floor(position), high=bins - 2.0)
    index = be.arange(bins, x.dtype)
    upper_share = position - lower_bin
    # `upper_share * 0` rather than 0, so that a NaN value makes every bin NaN.
    others = xp.where(index == lower_bin + 1, upper_share, upper_share * 0)
    return (xp.where(index == lower_bin, 1 - upper_share, others),)


def _one_per_given_bin(be: Backend, x: Array, bins: Array) -> Any:
    return [((*x.shape, bins.shape[0]), x.dtype)]


@primitive(_one_per_given_bin, differentiable=True, eager_only=True)
def two_hot_on_bins(be: Backend, x: Array, bins: Array) -> tuple[Array]:
    """Split each value between the two nearest of any increasing `bins`."""
    return (project(be, x[..., None], be.full((*x.shape, 1), 1, x.dtype), bins),)


@primitive(without_last_axis, differentiable=True, eager_only=True)
def mean_of_bins(be: Backend, probs: Array, bins: Array) -> tuple[Array]:
    """Return ``sum(probs * bins)``, in which equal probabilities of opposite bins cancel exactly.

    Dreamer's bins reach 5e8, where the rounding of a plain sum would be a value of 1 or so.
    """
    xp = be.xp
    has_opposite = xp.astype(bins == -xp.flip(bins), bins.dtype)
    excess = probs - has_opposite * xp.flip(probs, axis=-1)
    return (be.sum_last(excess * (bins / (1 + has_opposite))),)


@primitive(without_last_axis, differentiable=True, slopes=1, eager_only=True)
def soft_cross_entropy(be: Backend, logits: Array, labels: Array) -> tuple[Array]:
    """Return the cross-entropy to `labels` over their sum, or NaN if one of them is negative.

    Where a label is 0, its logit may be -inf.
    """
    labels = be.xp.where(labels < 0, math.nan, labels)
    total = be.sum_last(labels)
    losses = be.sum_last(weighted(be, labels, normalized(be, logits)))
    return (0 - losses / be.xp.where(total == 0, 1.0, total),)
