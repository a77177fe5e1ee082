"""Replacing the goals of drawn steps with goals that their episodes reached.

Their rewards come from a user's function, which must see arrays of the user's library and cannot
be compiled. So `relabel` only gathers its arguments, and `with_rewards` takes its result.
"""

from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, trees
from rlcore_kernels.shared import EPISODE, FINAL, FUTURE

from ..._array_ops import along, cast_to, weighted
from ..._compile import fused
from ..._primitives.windows import draw_goals
from .episodes import build_index
from .frames import observed
from .options import Options
from .stacking import stacking_of
from .state import Batch, State, ids_at, take
from .windows import in_ring_order, within_episode

STRATEGIES = {"future": FUTURE, "final": FINAL, "episode": EPISODE}


class Relabelling(NamedTuple):
    """The settings of a `Hindsight` without `compute_reward`, to serve as a static argument."""

    ratio: float
    strategy: str
    goal: str
    achieved: str


class Relabelled(NamedTuple):
    """A batch whose `chosen` rows have new goals, but still their old rewards."""

    batch: Batch
    chosen: Array
    arguments: tuple[Any, Any, Any]  # of `compute_reward`, with a row for each step of each sum
    factors: Array  # each reward's discount in its n-step sum, time first; None if n_step is 1


def _draw_goals(
    be: Backend, options: Options, state: State, key: Array, ids: Array, settings: Relabelling
) -> tuple[Array, ...]:
    index = getattr(state, "episodes", None) or build_index(be, state, options=options)
    arrays = ids, key, state.ids, ids_at(be, options, state, options.history - options.length)
    strategy, ratio = STRATEGIES[settings.strategy], settings.ratio
    return draw_goals(be, *arrays, *index, strategy=strategy, ratio=ratio, period=options.id_period)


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
    """Give some rows of `batch` new goals, and gather the arguments for their new rewards."""
    xp, goal_key, achieved_key = be.xp, settings.goal, settings.achieved
    tables = state.steps.next_obs[achieved_key]

    def achieved_after(slots: Array) -> Any:
        return observed(be, options, stacking_of(options, achieved_key), tables, slots, 0)

    goal_slots, chosen = _draw_goals(be, options, state, key, batch.ids, settings)
    reached = achieved_after(goal_slots)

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
    slots, valid = within_episode(be, state, window, 0)
    slots = be.reshape(xp.where(valid, slots, slots[:1, :]), (-1,))  # padding repeats a real step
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
