"""Writing steps into the ring, in place and without reading more of it than they replace."""

from typing import Any

from rlcore_backends import Array, Backend
from rlcore_kernels.shared import HIGHEST

from .._array_ops import count_true
from .._compile import consuming
from .._primitives.tree import head
from ._fields import apply
from ._frames import Links, link, real_steps, tail_of
from ._priorities import priorities_of, usable, write_leaves
from ._spec import Spec
from ._state import State, Step


def _ids(be: Backend, spec: Spec, state: State, offsets: Array) -> Array:
    """Return the ids at `offsets` from each environment's cursor, which is the last axis."""
    positions = (state.cursor + offsets) % (spec.period // spec.envs)
    return (
        positions if spec.envs == 1 else positions * spec.envs + be.arange(spec.envs, be.xp.int32)
    )


def _rows(be: Backend, spec: Spec, ids: Array, wanted: Array) -> Array:
    """Return the flat slots of `ids`, with the spare row wherever they are not `wanted`."""
    slots = ids % spec.slots
    return be.xp.reshape(slots if wanted is None else be.xp.where(wanted, slots, spec.slots), (-1,))


def _put(be: Backend, storage: Any, rows: Array, values: Any) -> Any:
    def put(x: Array, new: Array) -> Array:
        return be.put(x, rows, be.xp.reshape(new, (rows.shape[0], *x.shape[1:])))

    return apply(put, storage, values)


def _new_priorities(
    be: Backend, spec: Spec, state: State, td_errors: Array, kept: Array, count: int
) -> tuple[State, Array]:
    xp, highest = be.xp, head(be, state.tree, HIGHEST)
    if td_errors is None:
        return state, be.full((count,), 1, xp.float32) * highest
    good = usable(spec, td_errors)
    counted, bad = (good, ~good) if kept is None else (good & kept, ~good & kept)
    priorities = xp.where(counted, priorities_of(be, spec, td_errors), highest)
    return state._replace(rejected=state.rejected + count_true(be, bad)), xp.reshape(
        priorities, (-1,)
    )


def _make_room(be: Backend, spec: Spec, state: State, total: Array, most: int) -> State:
    """Forget the steps in the next `total` slots, and those after them whose frames lie there."""
    xp = be.xp
    offsets = be.arange(min(most + spec.history, spec.length), xp.int32)[:, None]
    doomed = offsets < total + spec.history
    rows = _rows(be, spec, _ids(be, spec, state, offsets), doomed)
    lost = count_true(be, doomed & (xp.reshape(be.take(state.ids, rows), doomed.shape) >= 0), 0)
    ids = be.put(state.ids, be.after(rows, xp.max(lost)), xp.full_like(rows, -1))
    tree, least = write_leaves(be, spec, state, rows, be.full(rows.shape, 0, xp.float32))
    return state._replace(ids=ids, sizes=state.sizes - lost, tree=tree, least=least)


def _write_first_frames(
    be: Backend, spec: Spec, state: State, obs: Any, links: Links, offsets: Array, oldest: Array
) -> State:
    frames = state.steps.next_obs
    for i in range(spec.history):
        at = offsets - (spec.history - i)
        rows = _rows(be, spec, _ids(be, spec, state, at), links.starts & (at >= oldest))
        frame = obs if spec.frame_stack is None else apply(lambda x, i=i: x[:, :, i, ...], obs)
        frames = _put(be, frames, rows, frame)
    return state._replace(steps=state.steps._replace(next_obs=frames))


@consuming
def extend(be: Backend, state: State, steps: Step, td_errors: Array, *, spec: Spec) -> State:
    """Append steps, whose leaves have the axes time and environment. Time is not empty."""
    xp, count = be.xp, steps.reward.shape[0]
    done = steps.terminated | steps.truncated
    if spec.history:
        links = link(be, tail_of(be, state, spec=spec), steps, spec=spec)
        kept = links.kept
        used = xp.astype(kept, xp.int32) + spec.history * xp.astype(links.starts, xp.int32)
    elif spec.autoreset == "next_step" or count > spec.length:
        kept = real_steps(be, spec, state.resetting, done)
        used = xp.astype(kept, xp.int32)
    else:
        kept = None

    # Of more steps than the ring holds only the last are written, so no slot is written twice.
    if kept is None:
        offsets, total, written, drawable = be.arange(count, xp.int32)[:, None], count, None, None
    else:
        offsets = be.cumsum(used, 0) - 1
        total = offsets[-1, :] + 1
        oldest = total - spec.length
        written, drawable = kept & (offsets >= oldest), kept & (offsets - spec.history >= oldest)

    if spec.history:
        state = _make_room(be, spec, state, total, count * (spec.history + 1))
        state = _write_first_frames(be, spec, state, steps.obs, links, offsets, oldest)
        state = state._replace(rejected=state.rejected + count_true(be, links.torn))
        if spec.frame_stack is not None:
            steps = steps._replace(next_obs=apply(lambda x: x[:, :, -1, ...], steps.next_obs))
        sizes = state.sizes + count_true(be, drawable, 0)
    else:
        sizes = state.sizes + total
        sizes = xp.where(sizes < spec.length, sizes, spec.length)

    ids = _ids(be, spec, state, offsets)
    rows = _rows(be, spec, ids, written)
    storage = _put(be, state.steps, rows, steps)
    if spec.history:
        rows = _rows(be, spec, ids, drawable)
    tree, least = state.tree, state.least
    if spec.has_tree:
        state, priorities = _new_priorities(be, spec, state, td_errors, kept, rows.shape[0])
        tree, least = write_leaves(be, spec, state, rows, priorities)
    cursor, lap, last = state.cursor + total, spec.period // spec.envs, done[-1, :]
    return State(
        steps=storage,
        ids=_put(be, state.ids, rows, ids),
        cursor=xp.where(cursor < lap + spec.length, cursor, cursor - lap),
        sizes=sizes,
        running=~last if kept is None else kept[-1, :] & ~last,
        resetting=last if spec.autoreset == "next_step" else state.resetting,
        tree=tree,
        least=least,
        rejected=state.rejected,
    )


@consuming
def end_episode(be: Backend, state: State, envs: Array, *, spec: Spec) -> State:
    """Mark the last step of each running episode among `envs` as truncated."""
    rows = _rows(be, spec, _ids(be, spec, state, -1), envs & state.running)
    truncated = be.put(state.steps.truncated, rows, be.xp.ones_like(envs))
    return state._replace(
        steps=state.steps._replace(truncated=truncated),
        running=state.running & ~envs,
        resetting=state.resetting & ~envs,
    )
