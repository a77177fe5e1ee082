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
    _samples.refuse_overflow(be, "targets", targets, valid, var)
    layer = be.asarray(weight, weight_dtype), be.asarray(bias, bias_dtype)
    return *layer, mean, var, rate, mean_residual, var_residual


class PopArt(NamedTuple):
    """Moving statistics of value targets, for a network that predicts them normalised.

    When the statistics move, the network's last linear layer is rescaled, so that its unnormalised
    predictions stay as they were (van Hasselt et al. 2016). Start with `init`.

    Attributes
    ----------
    mean, var
        Exponential moving moments of each output unit's targets. They start at 0 and 1.
    rate
        The weight of each new batch.
    mean_residual, var_residual
        As for `RunningMoments`.

    Examples
    --------
    >>> state = rlcore.normalizers.PopArt.init(rate=0.5)
    >>> state, weight, bias = state.update([10.0, 30.0], [[2.0]], [1.0], unit_axis=0)
    >>> state.unnormalize(weight @ np.ones(1, "f") + bias).round(4)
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
        shape
            That of one target: ``()`` for a single value, or ``(K,)`` for `K` tasks or rewards.
        rate
            A scalar in ``(0, 1]``.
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

        Parameters
        ----------
        targets
            Unnormalised, of shape ``(..., *shape)``. All leading axes count as samples.
        weight, bias
            The last linear layer, with one output unit for each entry of `shape`. Half precision
            is refused, since it would round the rescaling away.
        unit_axis
            The axis of `weight` that runs over those units: 0 for Torch's and Equinox's `Linear`,
            and -1 for Flax's `Dense`.
        valid
            True for the targets that count, in their shape. If each sample belongs to one of `K`
            tasks, it is one-hot. A unit with no valid target stays as it is.

        Returns
        -------
        state, weight, bias
            New arrays without gradient, for you to copy into the network.
        """
        be = resolve(self.mean, targets, weight, bias, valid)
        weight, bias = (be.stop_gradient(x) if be.owns(x) else x for x in (weight, bias))
        weight, bias, *state = _checked_update(
            be, targets, weight, bias, valid, *self, unit_axis=unit_axis
        )
        return type(self)(*state), weight, bias

    def normalize(self, x: ArrayT) -> ArrayT:
        """Return ``(x - mean) / sqrt(var + 1e-8)``: targets, as the network should predict them."""
        return _samples.normalize("x", x, self.mean, self.var, None)

    def unnormalize(self, x: ArrayT) -> ArrayT:
        """Return ``x * sqrt(var + 1e-8) + mean``: the values that the network predicts."""
        return _samples.unnormalize(x, self.mean, self.var)
