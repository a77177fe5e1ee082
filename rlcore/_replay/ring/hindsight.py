"""Replacing the goals of drawn steps with goals that their episodes reached.

Their rewards come from a user's function, which must see arrays of the user's library and cannot
be compiled. So `relabel` only gathers its arguments, and `with_rewards` takes its result.
"""

from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import UNIFORM

from ..._array_ops import along, cast_to, clamp, weighted
from ..._compile import fused
from ..._keys import draw
from .episodes import first_and_last
from .frames import observed
from .options import Options
from .stacking import stacking_of
from .state import Batch, State, take
from .windows import in_ring_order, within_episode

_FIRST_COUNTER = -(1 << 31)  # of the draw's key, far from those that have chosen the steps


class Relabelling(NamedTuple):
    """The settings of a `Hindsight`, but for its function."""

    ratio: float
    strategy: str
    goal: Any
    achieved: Any


class Relabelled(NamedTuple):
    """A batch whose `chosen` rows have new goals, but still their old rewards."""

    batch: Batch
    chosen: Array
    arguments: tuple[Any, Any, Any]  # of `compute_reward`, with a row for each step of each sum
    factors: Array  # of the rewards in the n-step sums, time first; None for single steps


def _goal_slots(
    be: Backend, options: Options, state: State, ids: Array, strategy: str, uniforms: Array
) -> Array:
    first, last = first_and_last(be, options, state, ids % options.slots)
    if strategy == "final":
        return last % options.slots
    earliest = ids if strategy == "future" else first
    later = (last - earliest) % options.id_period // options.envs
    offsets = be.xp.astype(uniforms * be.xp.astype(later + 1, uniforms.dtype), be.xp.int32)
    return (earliest + clamp(be, offsets, None, later) * options.envs) % options.slots


def relabel(
    be: Backend,
    options: Options,
    state: State,
    key: Array,
    batch: Batch,
    settings: Relabelling,
    n_step: int,
    gamma: Any,
) -> Relabelled:
    xp, (ratio, strategy, goal_key, achieved_key) = be.xp, settings
    count, tables = batch.ids.shape[0], state.steps.next_obs[achieved_key]

    def achieved_after(slots: Array) -> Any:
        return observed(be, options, stacking_of(options, achieved_key), tables, slots, 0)

    firsts = be.full((1,), _FIRST_COUNTER, xp.int32)
    uniforms = draw(be, key, firsts, shape=(count + 1,), form=UNIFORM)
    # Evenly spaced rows from a random start: the share is exact, and each row's chance is `ratio`.
    chosen = (be.arange(count, xp.float32) * ratio % 1 + uniforms[-1:]) % 1 < ratio
    reached = achieved_after(_goal_slots(be, options, state, batch.ids, strategy, uniforms[:-1]))

    def with_goal(obs: dict[Any, Any]) -> dict[Any, Any]:
        def choose(old: Array, new: Array) -> Array:
            return xp.where(along(be, chosen, old), cast_to(be, new, old.dtype), old)

        return {**obs, goal_key: trees.map(choose, obs[goal_key], reached)}

    obs, next_obs = with_goal(batch.obs), with_goal(batch.next_obs)
    batch = Batch(obs, batch.action, batch.reward, next_obs, *batch[4:])
    if n_step == 1:
        return Relabelled(
            batch, chosen, (next_obs[achieved_key], obs[goal_key], batch.extras), None
        )
    window = in_ring_order(be, options, state, batch.ids, 0, n_step)
    slots, valid = within_episode(be, options, state, window, 0)
    slots = be.reshape(xp.where(valid, slots, slots[:1, :]), (-1,))  # the function sees real steps
    goals = trees.map(lambda x: xp.concat([x] * n_step), obs[goal_key])
    arguments = achieved_after(slots), goals, take(be, slots, state.steps.extras)[0]
    powers = gamma ** be.arange(n_step, batch.reward.dtype)
    return Relabelled(batch, chosen, arguments, xp.where(valid, powers[:, None], 0.0))


@fused
def with_rewards(be: Backend, old: Array, new: Array, chosen: Array, factors: Array) -> Array:
    """Return a batch's rewards, given the `new` ones of the rows of `Relabelled.arguments`."""
    if factors is not None:
        new = be.reshape(new, (factors.shape[0], *old.shape))
        new = be.xp.sum(weighted(be, along(be, factors, new), new), axis=0)
    return be.xp.where(along(be, chosen, old), new, old)
