"""Priorities, and the trees that hold them."""

from rlcore_backends import Array, Backend

from .._ops import clamp, consuming
from .._primitives.tree import tree_write
from ._spec import Spec
from ._state import State


def priorities_of(be: Backend, spec: Spec, td_errors: Array) -> tuple[Array, Array]:
    """Return priorities, and which of them can be used."""
    size = abs(td_errors)
    base = clamp(be, size, 1.0) if spec.priority == "lap" else size + spec.epsilon
    return base**spec.alpha, size <= spec.max_error


def write_leaves(
    be: Backend, spec: Spec, state: State, slots: Array, values: Array
) -> tuple[Array, Array]:
    """Return both trees with new leaves. Slots out of range are dropped."""
    (tree,) = tree_write(be, state.tree, slots, values, capacity=spec.slots, least=0)
    if state.least is None:
        return tree, None
    return tree, *tree_write(be, state.least, slots, values, capacity=spec.slots, least=1)


def count_true(be: Backend, flags: Array, axis: int | None = None) -> Array:
    return be.xp.sum(be.xp.astype(flags, be.xp.int32), axis=axis, dtype=be.xp.int32)


@consuming
def update(
    be: Backend, state: State, ids: Array, td_errors: Array, *, spec: Spec, checked: bool
) -> State:
    """Set the priorities of the steps that are still there. `checked` errors are all usable."""
    xp, slots = be.xp, ids % spec.slots
    priorities, usable = priorities_of(be, spec, td_errors)
    fresh, rejected = (be.take(state.ids, slots) == ids) & (ids >= 0), state.rejected
    if not checked:
        fresh, rejected = fresh & usable, rejected + count_true(be, ~usable)
    tree, least = write_leaves(be, spec, state, xp.where(fresh, slots, -1), priorities)
    highest = xp.max(xp.where(fresh, priorities, state.max_priority))
    return state._replace(
        tree=tree,
        least=least,
        max_priority=xp.maximum(highest, state.max_priority),
        rejected=rejected,
    )
