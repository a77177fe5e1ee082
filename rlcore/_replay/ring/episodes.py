"""An index that gives the first and the last step of any step's episode, without a search.

Only hindsight needs it, so only an `IndexedState` keeps it up. It is never saved.
"""

from typing import Any, NamedTuple

from rlcore_backends import Array, Backend

from ..._array_ops import delayed
from ..._compile import fused
from .options import Options
from .state import State, ids_at, is_stored, rows_of


class Episodes(NamedTuple):
    """The index. Each episode has a row in `first` and `last`, assigned round a ring like slots."""

    row: Any  # by slot: the row of its step's episode
    first: Any  # by row: the id of the episode's first step, which may since be overwritten
    last: Any  # by row: the id of its last step so far


def plan_index(
    be: Backend, options: Options, row: Array, ids: Array, written: Array, begins: Array
) -> Episodes:
    """Return, for each array of the index, some rows and their new values.

    `ids` are new steps by time and environment, of which those that are `written` count. `begins`
    flags the first of an episode, and `row` is that of each environment's episode before them.
    """
    xp = be.xp
    rows = (row + be.cumsum(xp.astype(begins, xp.int32), 0) * options.envs) % options.slots
    goes_on = xp.concat([written & ~begins, xp.zeros_like(begins[:1, :])])[1:, :]
    return Episodes(
        row=(rows_of(be, options, ids, written), xp.reshape(rows, (-1,))),
        first=(rows_of(be, options, rows, written & begins), xp.reshape(ids, (-1,))),
        last=(rows_of(be, options, rows, written & ~goes_on), xp.reshape(ids, (-1,))),
    )


def with_changes(be: Backend, index: Episodes, changes: Episodes) -> Episodes:
    return Episodes(*[be.put(x, *change) for x, change in zip(index, changes, strict=True)])


@fused
def build_index(be: Backend, state: State, *, options: Options) -> Episodes:
    """Return the index of all stored steps, in one pass over the ring."""
    xp, steps = be.xp, state.steps
    ids = ids_at(be, options, state, be.arange(options.length, xp.int32)[:, None] - options.length)
    stored = is_stored(be, options, state, ids)
    goes_on = stored & ~be.take(steps.terminated | steps.truncated, ids % options.slots)
    begins = stored & ~delayed(be, goes_on, be.full((), False, xp.bool))
    rows = be.arange(options.slots + 1, xp.int32) % options.envs
    changes = plan_index(be, options, rows[: options.envs], ids, stored, begins)
    return with_changes(be, Episodes(rows, xp.full_like(rows, -1), xp.full_like(rows, -1)), changes)
