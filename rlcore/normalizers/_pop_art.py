"""Normalising value targets without changing what the network predicts."""

import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, widened
from .._compile import eager, fused
from .._primitives.moments import Moments, deviation, mixed, of_batch
from .._reduce import check_valid
from . import _samples


@fused
def _updated(
    be: Backend,
    targets: Array,
    valid: Array,
    weight: Array,
    bias: Array,
    rate: Array,
    *moments: Array,
    unit_axis: int,
) -> tuple[Array, ...]:
    """Return the rescaled weight and bias, and then the four fields of the new `Moments`."""
    old = Moments(*moments)
    batch, count = of_batch(be, targets, valid, old.mean)
    new = mixed(be, old, batch, be.xp.where(count > 0, rate, 0.0))
    new_std = deviation(be, new.var)
    ratio, shift = deviation(be, old.var) / new_std, (old.mean - new.mean) / new_std
    by_unit = (-1, *[1] * (weight.ndim - 1 - unit_axis))
    bias = bias * be.reshape(ratio, bias.shape) + be.reshape(shift, bias.shape)
    return weight * be.reshape(ratio, by_unit), bias, *new


def _layer_dtype(be: Backend, name: str, x: ArrayLike) -> DType:
    dtype = _checks.result_dtype(be, x)
    if dtype != widened(be, dtype):
        raise TypeError(
            f"{name} must be float32 or float64, got {be.dtype_name(dtype)}, whose rounding would "
            "drop the small rescalings and so change the predictions; keep this layer in float32"
        )
    return dtype


@eager
def _checked_update(
    be: Backend,
    targets: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike,
    valid: ArrayLike,
    *state: ArrayLike,
    unit_axis: int,
) -> tuple[Array, ...]:
    """Return the new weight and bias, and then the fields of the new state."""
    mean, var, rate, mean_residual, var_residual = _samples.as_constants(be, *state)
    targets = be.stop_gradient(_samples.check_samples(be, "targets", targets, mean))
    valid = check_valid(be, valid, targets.shape)
    weight_dtype, bias_dtype = _layer_dtype(be, "weight", weight), _layer_dtype(be, "bias", bias)
    weight, bias = _checks.floats(be, weight=weight, bias=bias)
    units, unit_axis = math.prod(mean.shape), _checks.axis("unit_axis", unit_axis, weight.ndim)
    if weight.shape[unit_axis] != units:
        raise ValueError(
            f"weight must have {units} output units along unit_axis {unit_axis}, "
            f"got shape {tuple(weight.shape)}"
        )
    if bias.ndim or units > 1:
        _checks.has_shape("bias", bias, (units,))
    moments = mean, var, mean_residual, var_residual
    weight, bias, mean, var, mean_residual, var_residual = _updated(
        be, targets, valid, weight, bias, rate, *moments, unit_axis=unit_axis
    )
    _samples.check_stayed_finite(be, "targets", targets, valid, var)
    layer = be.asarray(weight, weight_dtype), be.asarray(bias, bias_dtype)
    return *layer, mean, var, rate, mean_residual, var_residual


class PopArt(NamedTuple):
    """Moving statistics of value targets, for a network that predicts them normalised.

    When the statistics move, the network's last linear layer is rescaled, so that its unnormalised
    predictions stay as they were (van Hasselt et al. 2016). With ``std = sqrt(var + 1e-8)``::

        shift = mean(targets) - mean
        new_mean = mean + rate * shift
        new_var = (1 - rate) * var + rate * var(targets) + rate * (1 - rate) * shift**2
        new_weight = weight * std / new_std
        new_bias = (bias * std + mean - new_mean) / new_std

    Start with `init`. The state is a named tuple of arrays, so it passes through `jit` and `scan`,
    and can be pickled.

    Gradients: the statistics are constants. In `normalize` and `unnormalize`, `x` carries gradient.

    Attributes
    ----------
    mean : array (*shape)
        The exponential moving mean of each output unit's targets, where `shape` is that of one
        target. It starts at 0.
    var : array (*shape)
        Their exponential moving variance. It starts at 1.
    rate : array ()
        The weight of each new batch.
    mean_residual : array (*shape)
        What rounding has dropped from `mean`. Later updates add it back, so that steps too small
        for float32 still add up.
    var_residual : array (*shape)
        The same for `var`.

    Examples
    --------
    For a feature of 1 the layer predicts 2 + 1 = 3, before the update and after it:

    >>> state = rlcore.normalizers.PopArt.init(rate=0.5)
    >>> state, weight, bias = state.update([10.0, 30.0], [[2.0]], [1.0], unit_axis=0)
    >>> state.unnormalize(weight[:, 0] + bias).round(4)
    array([3.], dtype=float32)
    """

    mean: Any
    var: Any
    rate: Any
    mean_residual: Any
    var_residual: Any

    @classmethod
    def init(cls, shape: int | Shape = (), *, rate: ArrayLike = 3e-4) -> "PopArt":
        """Return the state before any target.

        Parameters
        ----------
        shape : int or tuple of int, default ()
            The shape of one target: ``()`` for a single value, or `K` for that many tasks or
            rewards.
        rate : float, default 3e-4
            The weight of each new batch in the moving moments, in ``(0, 1]``.

        Returns
        -------
        state : PopArt
            In float32, with a mean of 0 and a variance of 1.
        """
        be = resolve(rate)
        shape, dtype = _checks.dimensions("shape", shape), be.dtype("float32")
        rate = _checks.setting(be, "rate", rate, dtype, 0, 1, positive=True)
        mean, mean_residual, var_residual = [be.full(shape, 0, dtype) for _ in range(3)]
        return cls(mean, be.full(shape, 1, dtype), rate, mean_residual, var_residual)

    def update(
        self,
        targets: ArrayLike,
        weight: ArrayT,
        bias: ArrayT,
        *,
        unit_axis: int,
        valid: ArrayLike = None,
    ) -> "tuple[PopArt, ArrayT, ArrayT]":
        """Move the statistics towards those of `targets`, and rescale the last layer to match.

        A valid sample that is NaN or infinite would spoil the state for good, so it raises a
        ValueError. Where values cannot be checked (traced, or on a GPU), it makes the statistics
        NaN.

        Gradients: no result carries gradient.

        Parameters
        ----------
        targets : array (..., *shape)
            Unnormalised. All leading axes count as samples.
        weight : array
            The last linear layer's weight, with `K` output units: one for each entry of `shape`.
            Half precision raises a TypeError, since it would round the rescaling away.
        bias : array (K,)
            That layer's bias, in float32 or float64. For one unit it may be a scalar.
        unit_axis : int
            The axis of `weight` that runs over the output units: 0 for Torch's and Equinox's
            `Linear`, and -1 for Flax's `Dense`.
        valid : bool array (..., *shape), default None
            True for the targets that count. If each sample belongs to one of `K` tasks, it is
            one-hot. A unit with no valid target stays as it is.

        Returns
        -------
        state : PopArt
            A new state. This one stays as it was.
        weight : array
            The rescaled weight, for you to copy into the network.
        bias : array (K,)
            The rescaled bias, likewise.
        """
        be = resolve(self.mean, targets, weight, bias, valid)
        weight, bias = (be.stop_gradient(x) if be.owns(x) else x for x in (weight, bias))
        weight, bias, *state = _checked_update(
            be, targets, weight, bias, valid, *self, unit_axis=unit_axis
        )
        return type(self)(*state), weight, bias

    def normalize(self, x: ArrayT) -> ArrayT:
        """Return ``(x - mean) / sqrt(var + 1e-8)``: targets, as the network should predict them.

        Gradients: `x` carries gradient. The statistics do not.

        Parameters
        ----------
        x : array (..., *shape)
            Targets on the scale of the rewards.

        Returns
        -------
        normalized : array (..., *shape)
            In the float dtype of `x`.
        """
        return _samples.normalize("x", x, self.mean, self.var, None)

    def unnormalize(self, x: ArrayT) -> ArrayT:
        """Return ``x * sqrt(var + 1e-8) + mean``: the values that the network predicts.

        Gradients: `x` carries gradient. The statistics do not.

        Parameters
        ----------
        x : array (..., *shape)
            The network's outputs.

        Returns
        -------
        values : array (..., *shape)
            In the float dtype of `x`, except that half precision gives float32.
        """
        return _samples.unnormalize(x, self.mean, self.var)
