"""Changing steps that are already stored, and forgetting them. These are plans, as in `write`."""

from typing import Any

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import CROSSING

from ..._primitives.tree import new_tree, with_highest
from ..._primitives.windows import rows_to_write
from .options import Options
from .state import State, wrapped_cursor
from .windows import steps_of_windows
from .write import Change


def plan_rewrite(
    be: Backend, state: State, ids: Array, values: dict[str, Any], *, options: Options
) -> Change:
    """Give the steps of `ids` that are still stored new `values`, by their names in `Step`."""
    (rows,) = rows_to_write(be, be.reshape(ids & ~CROSSING, (-1,)), state.ids)
    values = trees.map(lambda x: be.reshape(x, (rows.shape[0], *x.shape[ids.ndim :])), values)
    return Change({}, steps=((rows, values),))


def plan_window_rewrite(
    be: Backend, state: State, ids: Array, values: dict[str, Any], valid: Array, *, options: Options
) -> Change:
    """Like `plan_rewrite`, for the windows that start at `ids`. `valid` may be None."""
    step_ids = steps_of_windows(be, options, state, ids, trees.leaves(values)[0].shape[0], valid)
    return plan_rewrite(be, state, step_ids, values, options=options)


def plan_clear(be: Backend, state: State, *, options: Options) -> Change:
    """Forget all steps. The cursor moves forward to slot 0, so that old ids stay stale."""
    xp, cursor = be.xp, state.cursor + -state.cursor % options.length
    counters = {
        "cursor": wrapped_cursor(be, options, cursor),
        "sizes": xp.zeros_like(state.sizes),
        "running": xp.zeros_like(state.running),
    }
    slots = be.arange(options.slots, xp.int32)
    tree = with_highest(be, new_tree(be, options.slots), 1.0) if options.has_tree else None
    return Change(counters, ids=((slots, xp.full_like(slots, -1)),), whole_tree=tree)
