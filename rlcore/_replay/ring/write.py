"""Writing into the ring, in place and without reading more of it than is replaced.

A write has two halves. A ``plan_*`` function reads the state and returns a `Change`, and
`apply_change` only assigns. So a write that fails for lack of memory has changed nothing, and one
that is interrupted is finished by applying its change again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import CROSSING, HIGHEST

from ..._array_ops import count_true, delayed
from ..._compile import consuming
from ..._primitives.replay import checked_priorities, to_priorities
from ..._primitives.tree import head, tree_update, tree_write
from .episodes import plan_index, with_changes
from .frames import find_breaks, is_transition, tail_of
from .options import Options
from .stacking import map_shared, plain_part
from .state import COUNTERS, State, Step, ids_at, rows_of, wrapped_cursor

_LEAVES_AT_ONCE = 1 << 16  # bounds the temporaries of an eager tree write, which has no kernel


class Change(NamedTuple):
    """New values for parts of a `State`. None of them is relative to the value it replaces."""

    counters: dict[str, Array]  # whole arrays, by their names in `State`
    steps: tuple[tuple[Array, dict[str, Any]], ...] = ()  # rows, and values by names in `Step`
    ids: tuple[tuple[Array, Array], ...] = ()  # rows, and their ids
    priorities: tuple[Array, Array] | None = None  # slots, and their priorities
    updates: tuple[Array, Array] | None = None  # ids, and priorities for those still stored
    episodes: Any = None  # rows and values for each array of an `IndexedState`'s index
    whole_tree: Array = None  # all cells of the sum-tree, and of the tree of minima


def _as_rows(be: Backend, tree: Any) -> Any:
    """Merge the axes of time and environment."""

    def merged(x: Array) -> Array:
        time, envs, *rest = x.shape
        return x[:, 0, ...] if envs == 1 else be.xp.reshape(x, (time * envs, *rest))

    return trees.map(merged, tree)


def priorities_of(be: Backend, options: Options, td_errors: Array) -> Array:
    return to_priorities(be, td_errors, *options.priority_formula)


def plan_steps(
    be: Backend, state: State, steps: Step, td_errors: Array, *, options: Options
) -> Change:
    """Append `steps`, whose leaves have the axes time and environment. Time is not empty."""
    xp, count, history = be.xp, steps.reward.shape[0], options.history
    done, rejected = steps.terminated | steps.truncated, state.rejected
    stored = None  # flags for the steps to store, or None for all of them
    if history:
        breaks = find_breaks(be, tail_of(be, state, options=options), steps, options=options)
        stored, rejected = breaks.stored, rejected + count_true(be, breaks.bad_stacks)
        slots_used = xp.astype(stored, xp.int32) + history * xp.astype(breaks.starts, xp.int32)
    elif options.autoreset == "next_step" or count > options.length:
        stored = is_transition(be, options, state.resetting, done)
        slots_used = xp.astype(stored, xp.int32)

    # Of more steps than the ring holds only the last are written, so no slot is written twice.
    if stored is None:
        offsets, advance, written = be.arange(count, xp.int32)[:, None], count, None
    else:
        offsets = be.cumsum(slots_used, 0) - 1
        advance = offsets[-1, :] + 1
        oldest = advance - options.length
        written = stored & (offsets >= oldest)
    ids = ids_at(be, options, state, offsets)
    rows = id_rows = rows_of(be, options, ids, written)

    values, first_frames, evictions = steps._asdict(), [], []
    if history:
        for i in range(history):
            at = offsets - (history - i)
            frame_ids = ids_at(be, options, state, at)
            frame_rows = rows_of(be, options, frame_ids, breaks.starts & (at >= oldest))
            frames = _as_rows(be, _frames(options, steps.obs, history - 1 - i))
            first_frames.append((frame_rows, {"next_obs": frames}))
        newest = _frames(options, steps.next_obs, 0)
        values = {**values, "obs": plain_part(options, steps.obs), "next_obs": newest}
        drawable = stored & (offsets - history >= oldest)
        id_rows = rows_of(be, options, ids, drawable)
        evicted, lost = _evicted(be, options, state, advance, count * (history + 1))
        evictions = [(evicted, xp.full_like(evicted, -1))]
        sizes = state.sizes - lost + count_true(be, drawable, 0)
    else:
        sizes = state.sizes + advance
        sizes = xp.where(sizes < options.length, sizes, options.length)

    leaves = None
    if options.has_tree:
        highest = head(be, state.tree, HIGHEST)
        if td_errors is None:
            priorities = be.full(id_rows.shape, 1, xp.float32) * highest
        else:
            good = abs(td_errors) <= options.max_td_error
            good, bad = (good, ~good) if stored is None else (good & stored, ~good & stored)
            rejected = rejected + count_true(be, bad)
            priorities = xp.where(good, priorities_of(be, options, td_errors), highest)
        leaves = id_rows, xp.reshape(priorities, (-1,))
        if history:  # of two priorities for one slot, the later wins
            zeros = be.full(evicted.shape, 0, xp.float32)
            leaves = xp.concat([evicted, leaves[0]]), xp.concat([zeros, leaves[1]])

    episodes = None
    if (index := getattr(state, "episodes", None)) is not None:
        if stored is None:
            written = xp.ones_like(done)
        goes_on = ~done if stored is None else stored & ~done
        begins = breaks.starts if history else written & ~delayed(be, goes_on, state.running)
        row = be.take(index.row, ids_at(be, options, state, -1) % options.slots)
        episodes = plan_index(be, options, row, ids, written, begins)

    ended = done[-1, :]
    counters = {
        "cursor": wrapped_cursor(be, options, state.cursor + advance),
        "sizes": sizes,
        "running": ~ended if stored is None else stored[-1, :] & ~ended,
        "resetting": ended if options.autoreset == "next_step" else state.resetting,
        "rejected": rejected,
    }
    return Change(
        counters,
        steps=(*first_frames, (rows, _as_rows(be, values))),
        ids=(*evictions, (id_rows, xp.reshape(ids, (-1,)))),
        priorities=leaves,
        episodes=episodes,
    )


def _frames(options: Options, obs: Any, age: int) -> Any:
    return map_shared(options, lambda stacking, x: stacking.frame(x, age), obs)


def _evicted(
    be: Backend, options: Options, state: State, advance: Array, most: int
) -> tuple[Array, Array]:
    """Return the slots that a write of `advance` slots invalidates, and each environment's loss.

    They are the overwritten slots, and the `history` after them, whose steps lose frames of their
    `obs`. `most` is a static bound on `advance`. The loss is the number of steps in those slots.
    """
    offsets = be.arange(min(most + options.history, options.length), be.xp.int32)[:, None]
    overwritten = offsets < advance + options.history
    rows = rows_of(be, options, ids_at(be, options, state, offsets), overwritten)
    held_steps = be.xp.reshape(be.take(state.ids, rows), overwritten.shape) >= 0
    lost = count_true(be, overwritten & held_steps, 0)
    return be.after(rows, be.xp.max(lost)), lost


def plan_truncation(be: Backend, state: State, envs: Array, *, options: Options) -> Change:
    """Mark the last step of each running episode as truncated, where the flags `envs` hold."""
    rows = rows_of(be, options, ids_at(be, options, state, -1), envs & state.running)
    counters = {"running": state.running & ~envs, "resetting": state.resetting & ~envs}
    return Change(counters, steps=((rows, {"truncated": be.xp.ones_like(envs)}),))


def plan_checked_update(
    be: Backend, state: State, ids: Array, td_errors: Array, *, options: Options
) -> Change:
    """Set the priorities of steps, from TD errors that are known to be finite."""
    return Change({}, (), (), None, (ids & ~CROSSING, priorities_of(be, options, td_errors)))


def plan_update(
    be: Backend, state: State, ids: Array, td_errors: Array, *, options: Options
) -> Change:
    """Set the priorities of steps. Bad TD errors are dropped and counted."""
    (floor, epsilon, alpha), limit = options.priority_formula, options.max_td_error
    ids, priorities, rejected = checked_priorities(
        be, ids, td_errors, state.rejected, floor=floor, epsilon=epsilon, alpha=alpha, limit=limit
    )
    return Change({"rejected": rejected}, updates=(ids, priorities))


def _set_leaves(
    be: Backend, options: Options, state: State, change: Change, tree: Array, least: int
) -> Array:
    """Apply `change` to `tree`: the sum-tree if `least` is 0, or the tree of minima if it is 1."""
    if change.updates is not None:
        return tree_update(
            be, tree, *change.updates, state.ids, capacity=options.slots, least=least
        )[0]
    if change.whole_tree is not None:
        return be.put(tree, be.arange(tree.shape[0], be.xp.int32), change.whole_tree)
    if change.priorities is not None:
        slots, values = change.priorities
        count = slots.shape[0]
        span = count if be.compiles else _LEAVES_AT_ONCE
        for start in range(0, count, span):
            part = slice(start, min(start + span, count))
            (tree,) = tree_write(
                be, tree, slots[part], values[part], capacity=options.slots, least=least
            )
    return tree


def _with_rows(be: Backend, tables: Any, rows: Array, values: Any) -> Any:
    """Write `values` into a tree of tables. Their dicts may leave out keys."""
    if type(values) is dict:
        return {k: _with_rows(be, x, rows, values.get(k)) for k, x in tables.items()}
    if values is None:
        return tables
    return trees.map(lambda table, new: be.put(table, rows, new), tables, values)


def apply_change(be: Backend, state: State, change: Change, *, options: Options) -> State:
    """Consume `state`. Applying a change again, after any part of it, gives the same result."""
    steps, ids, tree, least = state.steps, state.ids, state.tree, state.least
    for rows, values in change.steps:
        steps = Step(**_with_rows(be, steps._asdict(), rows, values))
    for rows, new_ids in change.ids:
        ids = be.put(ids, rows, new_ids)
    if tree is not None:
        tree = _set_leaves(be, options, state, change, tree, least=0)
    if least is not None:
        least = _set_leaves(be, options, state, change, least, least=1)
    if change.updates and not change.counters and tree is state.tree:  # all was done in place
        return state
    # Not `_replace`, whose result Torch 2.11 returns from a compiled function as an empty tuple.
    arrays: dict[str, Any] = {"steps": steps, "ids": ids, "tree": tree, "least": least}
    arrays.update(change.counters)
    if change.episodes is not None:
        arrays["episodes"] = with_changes(be, state[-1], change.episodes)
    parts: list[Any] = [arrays.get(k, old) for k, old in zip(state._fields, state, strict=True)]
    return type(state)(*parts)


@consuming
def write(
    be: Backend,
    state: State,
    *operands: Any,
    plan: Callable[..., Change],
    options: Options,
) -> State:
    """Plan a change and apply it, as one program that consumes `state`."""
    change = plan(be, state, *operands, options=options)
    return apply_change(be, state, change, options=options)


def with_counters_in_place(be: Backend, old: State, new: State) -> State:
    """Copy the counters of `new` into those of `old`, with which it shares all other arrays."""
    with be.scope():
        for name in COUNTERS:
            target, values = getattr(old, name), getattr(new, name)
            if values is not target:
                target, values = be.reshape(target, (-1,)), be.reshape(values, (-1,))
                be.put(target, be.arange(target.shape[0]), values)
    return old
