"""What distributions over vectors of real actions share."""

import math
from typing import Any, ClassVar

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from ._base import Distribution, OverridableProperty


def rounded_inside(be: Backend, x: Array, low: Array, high: Array, dtype_name: str) -> Array:
    """Return actions in the named dtype. Rounding to half precision must not cross a bound."""
    xp, dtype = be.xp, be.dtype(dtype_name)
    if x.dtype == dtype:
        return x
    rounded = xp.astype(xp.astype(x, dtype), x.dtype)
    step = xp.abs(x) * xp.finfo(dtype).eps
    return xp.astype(
        xp.where(rounded > high, x - step, xp.where(rounded < low, x + step, x)), dtype
    )


class Continuous(Distribution[ArrayT]):
    """The base of distributions over real vectors, whose parameters all have shape ``(..., D)``."""

    _calls_set_up = True
    #: The names of the parameters, each of which is stored with an underscore before it.
    _parameter_names: ClassVar[tuple[str, ...]]

    @property
    def _first_parameter(self) -> Array:
        """The first parameter, which sets the shape, the dtype and the device of the others."""
        return getattr(self, "_" + self._parameter_names[0])

    def _parameters(self, be: Backend) -> list[Array]:
        return [be.asarray(getattr(self, "_" + name)) for name in self._parameter_names]

    @OverridableProperty
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is that of one sample's `log_prob`."""
        return tuple(self._first_parameter.shape[:-1])

    def _sizes_shown(self) -> dict[str, Any]:
        return {"batch_shape": self.batch_shape, "dimensions": self._first_parameter.shape[-1]}

    def _per_dimension(self, be: Backend, name: str, x: Array) -> Array:
        """Broadcast a scalar, a single row, or an array of the same rank to the action's shape."""
        shape = self._first_parameter.shape
        if x.shape == shape:
            return x
        reason = f" like {self._parameter_names[0]}"
        if x.ndim == len(shape):
            return _checks.broadcast(be, name, x, shape, reason)
        if x.ndim:
            row = (*[1] * (min(x.ndim, len(shape)) - 1), shape[-1])
            is_one_row = x.ndim == 1 or x.shape == row
            _checks.has_shape(name, x, row if is_one_row else shape, reason)
        with be.scope():
            return be.xp.broadcast_to(x, shape)

    def _check_actions(self, be: Backend, x: ArrayLike, name: str = "x") -> Array:
        first, reason = be.asarray(self._first_parameter), f"like {self._parameter_names[0]}"
        x = _checks.array(be, name, x, first.dtype)
        if x.ndim == first.ndim:
            return _checks.broadcast(be, name, x, first.shape, " " + reason, exact=1)
        return _checks.ends_with(name, x, first.shape, reason)

    def sample(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> ArrayT:
        """Draw actions.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True the actions carry gradient to the parameters, as SAC needs. If False they are
            constants, so that the gradient of their log-probability is the one that REINFORCE
            needs.

        Returns
        -------
        actions : array (*shape, *batch_shape, D)
            Vectors of `D` dimensions, in the dtype of the parameters.
        """
        stop = not _checks.switch("reparameterize", reparameterize)
        x = self._draw(rng, shape)
        return resolve(x).stop_gradient(x) if stop else x

    def _draw(self, rng: Any, shape: int | Shape) -> ArrayT:
        return self.sample_and_log_prob(rng, shape)[0]

    def _both_parameters(
        self, other: Any, family: "type[Continuous[Any]]"
    ) -> tuple[Backend, list[Array]]:
        """Return both distributions' first two parameters (not their bounds) in one shape."""
        if not isinstance(other, family):
            raise TypeError(
                f"other must be a {family.__name__} for a closed form, got "
                f"{type(other).__name__}; average the difference of log_prob over samples instead"
            )
        be, name = resolve(self._first_parameter, other._first_parameter), self._parameter_names[0]
        own, others = (
            [getattr(x, "_" + n) for n in self._parameter_names[:2]] for x in (self, other)
        )
        arrays = _checks.floats(be, a=own[0], b=own[1], c=others[0], d=others[1])
        shape = _checks.both_ways(be, arrays[0], f"other's {name}", arrays[2])[0].shape
        return be, [_checks.broadcast(be, name, x, shape) for x in arrays]


class Bounded(Continuous[ArrayT]):
    """The base of continuous distributions whose actions lie in ``[low, high]``."""

    _low: Array
    _high: Array

    @OverridableProperty
    def low(self) -> ArrayT:
        """The lower bounds, of shape ``(..., D)``."""
        return self._low

    @OverridableProperty
    def high(self) -> ArrayT:
        """The upper bounds, of shape ``(..., D)``."""
        return self._high

    def _set_bounds(
        self, be: Backend, low: ArrayLike, high: ArrayLike, *, finite_width: bool = False
    ) -> None:
        xp, shape, dtype = be.xp, self._first_parameter.shape, self._first_parameter.dtype
        if type(low) is type(high) is float and -1e30 < low <= 0 and 1e-30 < high < 1e30:
            # A fast path for the usual bounds, which stay finite and distinct in float32.
            self._low, self._high = be.full(shape, low, dtype), be.full(shape, high, dtype)
            return
        low, high = _checks.array(be, "low", low, dtype), _checks.array(be, "high", high, dtype)
        self._low = self._per_dimension(be, "low", low)
        self._high = self._per_dimension(be, "high", high)
        known_low, known_high = be.known(low), be.known(high)
        if known_low is None or known_high is None:  # bad bounds cannot raise, so they give NaN
            with be.scope():
                good = xp.isfinite(self._low) & xp.isfinite(self._high) & (self._low < self._high)
                self._high = xp.where(good, self._high, math.nan)
        else:
            known_low, known_high = np.broadcast_arrays(known_low, known_high)
            _checks.require("low", known_low, np.isfinite(known_low), "finite")
            good = np.isfinite(known_high) & (known_high > known_low)
            _checks.require("high", known_high, good, "finite and above low")
            if finite_width:
                good = known_high / 2 - known_low / 2 < np.finfo(known_high.dtype).max / 2
                _checks.require("high", known_high, good, "near enough for high - low to be finite")

    def _within_same_bounds(self, be: Backend, other: "Bounded[Any]", divergence: Array) -> Array:
        """Return a KL that assumes equal bounds. Where they differ, raise or give NaN."""
        bounds = self._low, self._high, other._low, other._high
        low, high, other_low, other_high = [be.asarray(x, divergence.dtype) for x in bounds]
        with be.scope():
            same = (low == other_low) & (high == other_high)
            if (known := be.known(be.asarray(same))) is None:
                return be.xp.where(be.xp.all(same, axis=-1), divergence, math.nan)
        if not known.all():
            raise ValueError(
                "other must have the same low and high for a closed form; "
                "average the difference of log_prob over samples instead"
            )
        return divergence
