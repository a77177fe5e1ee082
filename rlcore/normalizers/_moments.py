"""The mean and variance of everything seen so far."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, resolve, trees

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, optional_arg
from .._compile import fused
from .._primitives.moments import Moments, added, pooled, updated_moments
from .._reduce import check_valid
from . import _samples


def _shaped_like(template: Any, leaves: Sequence[Array]) -> Any:
    remaining = iter(leaves)
    return trees.map(lambda _: next(remaining), template)


@fused
def _updated(be: Backend, *arrays: Array) -> tuple[Array, ...]:
    return updated_moments(be, *arrays)


@fused
def _merged(be: Backend, own: Sequence[Array], others: Sequence[Array]) -> tuple[Array, ...]:
    *moments, count, count_residual = own
    *other_moments, other_count, other_count_residual = others
    larger, smaller = be.xp.maximum(count, other_count), be.xp.minimum(count, other_count)
    total = added(larger, count_residual + other_count_residual, smaller)
    return *pooled(be, Moments(*moments), count, Moments(*other_moments), other_count), *total


class RunningMoments(NamedTuple):
    """The mean and variance of all samples so far, such as observations. Start with `init`.

    Attributes
    ----------
    mean, var
        Trees like one sample. `var` is the population variance. Before any sample they are 0 and 1.
    count
        The number of samples, as a float.
    mean_residual, var_residual, count_residual
        What rounding has dropped from each. Later updates add it back, so that float32 stays
        accurate when one sample is too small a share to change it.

    Examples
    --------
    >>> moments = rlcore.normalizers.RunningMoments.init(0.0).update([1.0, 3.0])
    >>> moments.normalize([0.0, 2.0, 9.0], clip=5.0)
    array([-2.,  0.,  5.], dtype=float32)
    """

    mean: Any
    var: Any
    count: Any
    mean_residual: Any
    var_residual: Any
    count_residual: Any

    @classmethod
    def init(cls, example: Any) -> "RunningMoments":
        """Return the state before any sample.

        Parameters
        ----------
        example
            One sample, without a batch axis: an array or a tree of them. It sets the shapes, the
            library and the device. The state is float64 if the example is, and otherwise float32.
        """
        _, leaves, rebuild = trees.flatten(example, _checks.is_list_of_numbers, plain=True)
        if not leaves:
            raise ValueError(f"example must hold an array, got {example!r:.40}")
        be = resolve(*leaves)
        dtype = _checks.working_dtype(be, *leaves)
        shapes = [tuple(_checks.array_without_moving(be, "example", x)[1].shape) for x in leaves]

        def filled(value: float) -> Any:
            return rebuild([be.full(shape, value, dtype) for shape in shapes])

        return cls(
            filled(0), filled(1), be.full((), 0, dtype), filled(0), filled(0), be.full((), 0, dtype)
        )

    def update(self, x: Any, *, valid: ArrayLike = None) -> "RunningMoments":
        """Return the state after the samples in `x`.

        Parameters
        ----------
        x
            Like the example, with any leading axes, all of which count as samples. NaN or infinity
            is refused where values can be checked.
        valid
            True for the samples that count, in the shape of the leading axes.
        """
        columns = _checks.side_by_side(
            "x", "the example", self.mean, self.mean_residual, self.var, self.var_residual, x
        )
        be = resolve(self.count, valid, *[column[-1] for column in columns])
        dtype = _checks.working_dtype(be, self.count)
        results: list[tuple[Array, ...]] = []
        for *moments, leaf in columns:
            state = _samples.as_constants(be, dtype, *moments, self.count, self.count_residual)
            samples = be.stop_gradient(_samples.check_samples(be, "x", leaf, state[0]))
            if not results:
                batch = tuple(samples.shape[: samples.ndim - state[0].ndim])
                valid = check_valid(be, valid, batch)
            else:
                _checks.has_shape("x", samples, (*batch, *state[0].shape), " like its first leaf")
            results.append(_updated(be, samples, *state, *optional_arg(valid)))
            _samples.refuse_overflow(be, "x", samples, valid, results[-1][2])
        return _from_leaves(self, results)

    def merge(self, other: "RunningMoments") -> "RunningMoments":
        """Return the state of this one's samples and those of `other` together.

        Samples that both have seen count twice. So each device should start a new state for its
        batch, and the shared state should merge those.
        """
        if not isinstance(other, RunningMoments):
            raise TypeError(f"other must be a RunningMoments, got {type(other).__name__}")
        be = resolve(self.count, other.count)
        dtype, results = _checks.working_dtype(be, self.count), []
        parts = [(x.mean, x.mean_residual, x.var, x.var_residual) for x in (self, other)]
        for column in _checks.side_by_side("other", "this state", *parts[0], *parts[1]):
            own = _samples.as_constants(be, dtype, *column[:4], self.count, self.count_residual)
            others = _samples.as_constants(
                be, dtype, *column[4:], other.count, other.count_residual
            )
            _checks.has_shape("other's mean", others[0], own[0].shape)
            results.append(_merged(be, own, others))
        return _from_leaves(self, results)

    def normalize(self, x: ArrayT, *, clip: ArrayLike = None) -> ArrayT:
        """Return ``(x - mean) / sqrt(var + 1e-8)``.

        Parameters
        ----------
        x
            Like the example, with any leading axes. It carries gradient, and keeps its float dtype.
        clip
            If given, results are limited to plus or minus this positive scalar.
        """
        columns = _checks.side_by_side("x", "the example", self.mean, self.var, x)
        results = [_samples.normalize("x", leaf, mean, var, clip) for mean, var, leaf in columns]
        return _shaped_like(self.mean, results)

    def unnormalize(self, x: ArrayT) -> ArrayT:
        """Return ``x * sqrt(var + 1e-8) + mean``, which undoes `normalize` without a clip."""
        columns = _checks.side_by_side("x", "the example", self.mean, self.var, x)
        results = [_samples.unnormalize(leaf, mean, var) for mean, var, leaf in columns]
        return _shaped_like(self.mean, results)


def _from_leaves(old: RunningMoments, results: Sequence[Sequence[Array]]) -> RunningMoments:
    """Build a state like `old`, from the results of `updated_moments` for each leaf."""
    *moments, counts, count_residuals = zip(*results, strict=True)
    mean, mean_residual, var, var_residual = [_shaped_like(old.mean, x) for x in moments]
    return type(old)(mean, var, counts[0], mean_residual, var_residual, count_residuals[0])
