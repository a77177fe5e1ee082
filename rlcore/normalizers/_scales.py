"""Divisors for rewards and advantages, from the spread of returns."""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, count_true, shaped
from .._compile import eager, fused
from .._primitives.recurrence import discounted_sums
from .._reduce import check_valid, zero_invalid
from . import _samples
from ._moments import RunningMoments, updated_leaf


@fused
def _running_returns(
    be: Backend,
    returns: Array,
    gamma: Array,
    rewards: Array,
    terminated: Array,
    truncated: Array,
    valid: Array,
) -> tuple[Array, Array]:
    """Return each step's discounted sum of its episode so far, and the next call's `returns`."""
    xp, done = be.xp, terminated | truncated
    if valid is not None:
        rewards, gamma = xp.where(valid, rewards, 0.0), xp.where(valid, gamma, 1.0)
        done = done & valid
    if rewards.ndim == returns.ndim:  # one step, not a rollout
        sums = rewards + gamma * returns
        return sums, xp.where(done, 0.0, sums)
    steps, envs = rewards.shape[0], math.prod(returns.shape)

    def latest_first(*parts: Array) -> Array:
        """Join `parts` and reverse time, because `discounted_sums` runs from last to first."""
        return xp.flip(be.reshape(xp.concat(parts), (steps + 1, envs)), axis=0)

    # The incoming `returns` act as the reward of an extra step before the rollout.
    earlier, never = returns[None, ...], be.full((1, *returns.shape), False, xp.bool)
    factors = latest_first(xp.zeros_like(earlier), xp.broadcast_to(gamma, rewards.shape))
    # An episode starts one step after a `done`. The last row is the next rollout's first step.
    starts = xp.concat([never, never, done])
    sums = discounted_sums(
        be, latest_first(earlier, rewards), factors, latest_first(starts[:-1, ...])
    )
    sums = shaped(be, xp.flip(sums, axis=0), (steps + 1, *returns.shape))
    return sums[1:, ...], xp.where(starts[-1, ...], 0.0, sums[-1, ...])


@eager
def _checked_return_update(
    be: Backend,
    rewards: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    valid: ArrayLike,
    *state: ArrayLike,
) -> tuple[Array, ...]:
    """Return the new `state`: the running sums, `gamma`, and then the fields of the moments."""
    returns, gamma, *moments = _samples.as_constants(be, *state)
    rewards = be.stop_gradient(_checks.array(be, "rewards", rewards, returns.dtype))
    if returns.shape not in (rewards.shape, rewards.shape[1:]):
        raise ValueError(
            f"rewards must have shape {tuple(returns.shape)}, or that after an axis of time, "
            f"got {tuple(rewards.shape)}; the shape of one step is num_envs, which may be ()"
        )
    valid = check_valid(be, valid, rewards.shape)
    terminated = _checks.flags(be, "terminated", terminated, valid)
    truncated = (
        terminated if truncated is None else _checks.flags(be, "truncated", truncated, valid)
    )
    _, terminated, truncated = _checks.like_first(
        be, rewards=rewards, terminated=terminated, truncated=truncated
    )
    sums, returns = _running_returns(be, returns, gamma, rewards, terminated, truncated, valid)
    mean, var, *others = updated_leaf(be, be.asarray(sums), valid, *moments)
    _samples.check_stayed_finite(be, "rewards", rewards, valid, var)
    return returns, gamma, mean, var, *others


class ReturnScale(NamedTuple):
    """Scales rewards by the spread of their discounted sums, as PPO does. Start with `init`.

    Each environment keeps a sum, from 0 at the start of an episode (Engstrom et al. 2020)::

        returns = gamma * returns + reward
        scaled_reward = reward / sqrt(variance of all returns so far + 1e-8)

    Rewards are never shifted, since that would change the best policy. The variance is 0 while all
    sums so far are equal, as after a first step with equal rewards, so give `normalize` a `clip`.

    The state is a named tuple of arrays, so it passes through `jit` and `scan`, and can be pickled.

    Gradients: the statistics are constants. In `normalize`, `rewards` carry gradient.

    Attributes
    ----------
    moments : RunningMoments
        The mean and variance of all sums so far, of all environments together.
    returns : array (num_envs,)
        Each environment's current sum.
    gamma : array ()
        The discount.

    Examples
    --------
    >>> scale = rlcore.normalizers.ReturnScale.init(num_envs=2)
    >>> scale = scale.update([0.0, 4.0], terminated=[0, 0], truncated=[0, 0])
    >>> scale.normalize([0.0, 4.0], clip=10.0)
    array([0., 2.], dtype=float32)
    """

    moments: RunningMoments
    returns: Any
    gamma: Any

    @classmethod
    def init(cls, num_envs: int | Shape, *, gamma: ArrayLike = 0.99) -> "ReturnScale":
        """Return the state before any step.

        Parameters
        ----------
        num_envs : int or tuple of int
            The number of environments, or the shape of one step's rewards: ``()`` for a scalar.
        gamma : float, default 0.99
            The discount, in ``[0, 1]``.

        Returns
        -------
        state : ReturnScale
            In float32, with sums of 0 and a variance of 1.
        """
        be = resolve(gamma)
        shape, dtype = _checks.dimensions("num_envs", num_envs), be.dtype("float32")
        gamma = _checks.setting(be, "gamma", gamma, dtype, 0, 1)
        return cls(RunningMoments.init(gamma), be.full(shape, 0, dtype), gamma)

    def update(
        self,
        rewards: ArrayLike,
        terminated: ArrayLike,
        truncated: ArrayLike,
        *,
        valid: ArrayLike = None,
    ) -> "ReturnScale":
        """Return the state after one step of each environment, or after a rollout of `T` steps.

        A valid sample that is NaN or infinite would spoil the state for good, so it raises a
        ValueError. Where values cannot be checked (traced, or on a GPU), it makes the statistics
        NaN.

        Parameters
        ----------
        rewards : array (num_envs,) or (T, num_envs)
            As the environments gave them, not scaled.
        terminated, truncated : bool array, shaped like rewards
            After either, that environment's sum starts again from 0. `truncated` may be None.
        valid : bool array, shaped like rewards, default None
            True for the steps that count. The others may hold anything, and change nothing.

        Returns
        -------
        state : ReturnScale
            A new state. This one stays as it was.
        """
        be = resolve(self.returns, rewards, terminated, truncated, valid)
        returns, gamma, *moments = _checked_return_update(
            be, rewards, terminated, truncated, valid, self.returns, self.gamma, *self.moments
        )
        return type(self)(RunningMoments(*moments), returns, gamma)

    def normalize(self, rewards: ArrayT, *, clip: ArrayLike = None) -> ArrayT:
        """Return ``rewards / sqrt(moments.var + 1e-8)``.

        Gradients: `rewards` and `clip` carry gradient. The statistics do not.

        Parameters
        ----------
        rewards : array (...)
            Of any shape.
        clip : float, default None
            If given, results are limited to plus or minus this positive number.

        Returns
        -------
        scaled : array (...)
            In the float dtype of `rewards`.
        """
        be = resolve(rewards, var := self.moments.var)
        zero = be.full((), 0, _checks.working_dtype(be, var))
        return _samples.normalize("rewards", rewards, zero, var, clip)


@fused
def _updated_percentiles(
    be: Backend, x: Array, valid: Array, percentiles: Array, levels: Array, rate: Array
) -> Array:
    """Move `percentiles` towards those of the valid entries of `x`, which must be finite."""
    xp, size = be.xp, math.prod(x.shape)
    if size == 0:
        return percentiles
    all_finite = xp.all(xp.isfinite(zero_invalid(be, valid, x)))
    count = be.full((), size, be.index)
    if valid is not None:
        x = xp.where(valid, x, math.inf)  # which sorts last
        count = xp.astype(be.asarray(count_true(be, valid)), be.index)
    ordered, last = xp.sort(be.reshape(x, (size,)), stable=False), clamp(be, count - 1, 0)
    positions = levels / 100 * xp.astype(last, x.dtype)
    lower = xp.minimum(xp.astype(positions, be.index), last)
    below, above = be.take(ordered, lower), be.take(ordered, xp.minimum(lower + 1, last))
    batch_percentiles = below + (positions - xp.astype(lower, x.dtype)) * (above - below)
    step = xp.where(count > 0, rate * (batch_percentiles - percentiles), 0.0)
    return xp.where(all_finite, percentiles + step, math.nan)


@eager
def _checked_percentile_update(
    be: Backend, x: ArrayLike, valid: ArrayLike, percentiles: Array, levels: Array, rate: Array
) -> Array:
    x = be.stop_gradient(_checks.array(be, "x", x, percentiles.dtype))
    valid = check_valid(be, valid, x.shape)
    percentiles = _updated_percentiles(be, x, valid, percentiles, levels, rate)
    _samples.check_stayed_finite(be, "x", x, valid, percentiles)
    return percentiles


class PercentileScale(NamedTuple):
    """The range of returns by which Dreamer divides its advantages (Hafner et al. 2023).

    Start with `init`, `update` with each batch of returns, and divide the advantages by `scale`::

        percentiles += rate * (percentile(batch, [low, high]) - percentiles)
        scale = max(percentiles[1] - percentiles[0], floor)

    The state is a named tuple of arrays, so it passes through `jit` and `scan`, and can be pickled.

    Gradients: none reaches the statistics, and `scale` carries none.

    Attributes
    ----------
    percentiles : array (2,)
        Moving averages of the low and the high percentile of each batch. They start at 0.
    levels : array (2,)
        Which percentiles those are: `low` and `high` of `init`.
    rate : array ()
        The weight of each new batch.
    floor : array ()
        The least `scale`.

    Examples
    --------
    The 5th and 95th percentiles are 90 apart, and the averages move half of the way to them:

    >>> state = rlcore.normalizers.PercentileScale.init(rate=0.5).update(np.arange(101))
    >>> float(state.scale)
    45.0
    """

    percentiles: Any
    levels: Any
    rate: Any
    floor: Any

    @classmethod
    def init(
        cls, *, low: float = 5, high: float = 95, rate: ArrayLike = 0.01, floor: ArrayLike = 1.0
    ) -> "PercentileScale":
        """Return the state before any batch.

        Parameters
        ----------
        low : float, default 5
            The low percentile, a Python number from 0 to 100.
        high : float, default 95
            The high percentile, a Python number above `low` and up to 100.
        rate : float, default 0.01
            The weight of each new batch in the moving averages, in ``(0, 1]``.
        floor : float, default 1.0
            The least `scale`, so that the noise in sparse rewards is not magnified.

        Returns
        -------
        state : PercentileScale
            In float32, with a `scale` of `floor`.
        """
        be = resolve(rate, floor)
        dtype = be.dtype("float32")
        low, high = _checks.number("low", low, 0, 100), _checks.number("high", high, 0, 100)
        if low >= high:
            raise ValueError(f"high must be above low, got {high:g} and {low:g}")
        rate = _checks.setting(be, "rate", rate, dtype, 0, 1, positive=True)
        floor = _checks.setting(be, "floor", floor, dtype)
        with be.scope():
            levels = be.xp.stack([be.full((), low, dtype), be.full((), high, dtype)])
        return cls(be.full((2,), 0, dtype), levels, rate, floor)

    def update(self, x: ArrayLike, *, valid: ArrayLike = None) -> "PercentileScale":
        """Return the state after a batch of returns.

        Percentiles interpolate linearly, as NumPy's and Torch's do. A valid sample that is NaN or
        infinite would spoil the state for good, so it raises a ValueError. Where values cannot be
        checked (traced, or on a GPU), it makes the statistics NaN.

        Parameters
        ----------
        x : array (...)
            Returns, of any shape.
        valid : bool array (...), default None
            True for the returns that count. The others may hold anything. If none counts, the
            percentiles do not move.

        Returns
        -------
        state : PercentileScale
            A new state. This one stays as it was.
        """
        be = resolve(self.percentiles, x, valid)
        percentiles, levels, rate, floor = _samples.as_constants(be, *self)
        percentiles = _checked_percentile_update(be, x, valid, percentiles, levels, rate)
        return type(self)(percentiles, levels, rate, floor)

    @property
    def scale(self) -> Any:
        """The scalar to divide by: the gap between the `percentiles`, but at least `floor`."""
        be = resolve(self.percentiles, self.floor)
        return _percentile_range(be, *_samples.as_constants(be, self.percentiles, self.floor))


@fused
def _percentile_range(be: Backend, percentiles: Array, floor: Array) -> Array:
    return be.xp.maximum(percentiles[1] - percentiles[0], floor)
