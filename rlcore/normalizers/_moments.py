"""The mean and variance of everything seen so far."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, adapter_of, resolve, trees

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, optional_arg
from .._compile import eager, fused
from .._primitives.moments import Moments, added, pooled, updated_moments
from .._reduce import check_valid
from . import _samples


def _shaped_like(template: Any, leaves: Sequence[Array]) -> Any:
    remaining = iter(leaves)
    return trees.map(lambda _: next(remaining), template)


def _in_containers_of(x: Any, tree: Any) -> Any:
    """Move the leaves of a plain `tree` into the containers of `x`, such as a TensorDict."""
    if not isinstance(tree, dict | tuple) or (node := trees.open_node(x)) is None:
        return tree
    pairs = zip(node.children, trees.children_like(x, tree), strict=True)
    return node.rebuild([_in_containers_of(given, part) for given, part in pairs])


# Below, a *leaf's state* is the six fields of `RunningMoments` in order, for one array.


@fused
def updated(be: Backend, x: Array, valid: Array, *state: Array) -> tuple[Array, ...]:
    """Return a leaf's state after the `valid` samples of `x`."""
    mean, *others = updated_moments(be, x, *state, *optional_arg(valid))
    return be.asarray(mean), *others  # a NumPy scalar would miss the next call's quick checks


@eager
def _checked_update(be: Backend, x: ArrayLike, valid: ArrayLike, *state: ArrayLike) -> Any:
    mean, *others = _samples.as_constants(be, *state)
    x = be.stop_gradient(_samples.check_samples(be, "x", x, mean))
    valid = None if valid is None else check_valid(be, valid, x.shape[: x.ndim - mean.ndim])
    mean, var, *others = updated(be, x, valid, mean, *others)
    _samples.refuse_overflow(be, "x", x, valid, var)
    return mean, var, *others


def _split(*state: Array) -> tuple[Moments, Array, Array]:
    """Split a leaf's state into its moments, its count and the count's residual."""
    mean, var, count, mean_residual, var_residual, count_residual = state
    return Moments(mean, var, mean_residual, var_residual), count, count_residual


@fused
def _merged(be: Backend, own: Sequence[Array], others: Sequence[Array]) -> tuple[Array, ...]:
    a, count_a, residual_a = _split(*own)
    b, count_b, residual_b = _split(*others)
    larger, smaller = be.xp.maximum(count_a, count_b), be.xp.minimum(count_a, count_b)
    count, count_residual = added(larger, residual_a + residual_b, smaller)
    new = pooled(be, a, count_a, b, count_b)
    return new.mean, new.var, count, new.mean_residual, new.var_residual, count_residual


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
        if adapter_of(self.mean) is not None:  # an array, so that there is no tree to walk
            return type(self)(*_checked_update(resolve(self.count, x, valid), x, valid, *self))
        states = self._leaf_states("this state", self)
        leaves = [leaf for _, leaf in _checks.side_by_side("x", "the example", self.mean, x)]
        be, results, batch = resolve(self.count, valid, *leaves), [], None
        for leaf, state in zip(leaves, states, strict=True):
            results.append(_checked_update(be, leaf, valid, *state))
            leaf, sample = _checks.array_without_moving(be, "x", leaf)[1], results[-1][0]
            batch = tuple(leaf.shape[: leaf.ndim - sample.ndim]) if batch is None else batch
            _checks.has_shape("x", leaf, (*batch, *sample.shape), " like its first leaf")
        return self._from_leaf_states(results)

    def merge(self, other: "RunningMoments") -> "RunningMoments":
        """Return the state of this one's samples and those of `other` together.

        Samples that both have seen count twice. So each device should start a new state for its
        batch, and the shared state should merge those.
        """
        if not isinstance(other, RunningMoments):
            raise TypeError(f"other must be a RunningMoments, got {type(other).__name__}")
        be, results = resolve(self.count, other.count), []
        states = self._leaf_states("this state", self), self._leaf_states("other", other)
        for own, others in zip(*states, strict=True):
            arrays = _samples.as_constants(be, *own, *others)
            _checks.has_shape("other's mean", arrays[len(own)], arrays[0].shape)
            results.append(_merged(be, arrays[: len(own)], arrays[len(own) :]))
        return self._from_leaf_states(results)

    def normalize(self, x: ArrayT, *, clip: ArrayLike = None) -> ArrayT:
        """Return ``(x - mean) / sqrt(var + 1e-8)``.

        Parameters
        ----------
        x
            Like the example, with any leading axes. It carries gradient, and keeps its float dtype.
        clip
            If given, results are limited to plus or minus this positive scalar.
        """
        if adapter_of(self.mean) is not None:
            return _samples.normalize("x", x, self.mean, self.var, clip)
        columns = _checks.side_by_side("x", "the example", self.mean, self.var, x)
        results = [_samples.normalize("x", leaf, mean, var, clip) for mean, var, leaf in columns]
        return _in_containers_of(x, _shaped_like(self.mean, results))

    def unnormalize(self, x: ArrayT) -> ArrayT:
        """Return ``x * sqrt(var + 1e-8) + mean``, which undoes `normalize` without a clip."""
        columns = _checks.side_by_side("x", "the example", self.mean, self.var, x)
        results = [_samples.unnormalize(leaf, mean, var) for mean, var, leaf in columns]
        return _in_containers_of(x, _shaped_like(self.mean, results))

    def _leaf_states(self, name: str, moments: "RunningMoments") -> list[tuple[Any, ...]]:
        """Return the state of each leaf of `moments`, in this one's order. Errors say `name`."""
        parts = moments.mean, moments.var, moments.mean_residual, moments.var_residual
        columns = _checks.side_by_side(name, "this one", self.mean, *parts)
        count, count_residual = moments.count, moments.count_residual
        return [(mean, var, count, *rest, count_residual) for _, mean, var, *rest in columns]

    def _from_leaf_states(self, states: Sequence[Sequence[Array]]) -> "RunningMoments":
        means, variances, counts, *residuals, count_residuals = zip(*states, strict=True)
        mean, var, mean_residual, var_residual = [
            _shaped_like(self.mean, leaves) for leaves in (means, variances, *residuals)
        ]
        return type(self)(mean, var, counts[0], mean_residual, var_residual, count_residuals[0])
