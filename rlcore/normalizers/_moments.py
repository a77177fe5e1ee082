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


def _unflatten_like(template: Any, leaves: Sequence[Array]) -> Any:
    remaining = iter(leaves)
    return trees.map(lambda _: next(remaining), template)


def _in_containers_of(x: Any, tree: Any) -> Any:
    """Move the leaves of a plain `tree` into the containers of `x`, such as a TensorDict."""
    if not isinstance(tree, dict | tuple) or (node := trees.open_node(x)) is None:
        return tree
    pairs = zip(node.children, trees.children_like(x, tree), strict=True)
    return node.rebuild([_in_containers_of(given, part) for given, part in pairs])


# A sample may be a tree of arrays. Below, a *leaf's state* is the six fields of `RunningMoments`,
# in order, for one of those arrays.


@fused
def updated_leaf(be: Backend, x: Array, valid: Array, *state: Array) -> tuple[Array, ...]:
    """Return a leaf's state after the `valid` samples of `x`."""
    mean, *others = updated_moments(be, x, *state, *optional_arg(valid))
    return be.asarray(mean), *others  # a NumPy scalar would miss the next call's fast path


@eager
def _checked_update(be: Backend, x: ArrayLike, valid: ArrayLike, *state: ArrayLike) -> Any:
    mean, *others = _samples.as_constants(be, *state)
    x = be.stop_gradient(_samples.check_samples(be, "x", x, mean))
    valid = None if valid is None else check_valid(be, valid, x.shape[: x.ndim - mean.ndim])
    mean, var, *others = updated_leaf(be, x, valid, mean, *others)
    _samples.check_stayed_finite(be, "x", x, valid, var)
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

    The state is a named tuple of arrays, so it passes through `jit` and `scan`, and can be pickled.
    `update` returns a new state, and a state that is not updated is frozen for evaluation. A state
    in NumPy serves any library, and `update` moves it to the device of its samples.

    There is no prior count: the first batch replaces the initial mean and variance. After one
    sample the variance is 0, and a feature may stay constant for long, so give `normalize` a
    `clip`.

    Gradients: the statistics are constants. In `normalize` and `unnormalize`, `x` carries gradient.

    Attributes
    ----------
    mean : array, or tree of arrays
        Shaped like one sample. Before any sample it is 0.
    var : array, or tree of arrays
        The population variance, shaped like one sample. Before any sample it is 1.
    count : array ()
        The number of samples, as a float.
    mean_residual : array, or tree of arrays
        What rounding has dropped from `mean`. Later updates add it back (Kahan summation). Without
        it, a single sample would change nothing in float32 once ``2**24`` have been seen.
    var_residual : array, or tree of arrays
        The same for `var`.
    count_residual : array ()
        The same for `count`.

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
        example : array, or tree of arrays
            One sample, without a batch axis. It sets the shapes, the library and the device, and is
            not counted. The state is float64 if the example is, and otherwise float32.

        Returns
        -------
        state : RunningMoments
            With a mean of 0, a variance of 1 and a count of 0.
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
        """Return the state after the samples in `x`, whose moments join it as in `merge`.

        A valid sample that is NaN or infinite would spoil the state for good, so it raises a
        ValueError. Where values cannot be checked (traced, or on a GPU), it makes the statistics
        NaN.

        Parameters
        ----------
        x : array (..., *shape), or tree of arrays
            Like the example of `init`, whose shape is `shape`. All leading axes count as samples.
        valid : bool array (...), default None
            True for the samples that count. The others may hold anything.

        Returns
        -------
        state : RunningMoments
            A new state. This one stays as it was.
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
        """Return the moments of this state's samples and those of `other` (Chan et al. 1979).

        With ``w = other.count / (count + other.count)`` and ``shift = other.mean - mean``::

            new_mean = mean + w * shift
            new_var = (1 - w) * var + w * other.var + w * (1 - w) * shift**2

        Samples that both have seen count twice. So each device should start an empty state for its
        batch, and the shared state should merge those.

        Parameters
        ----------
        other : RunningMoments
            With the same tree and shapes.

        Returns
        -------
        state : RunningMoments
            A new state, as if it had been updated with both sets of samples.
        """
        if not isinstance(other, RunningMoments):
            raise TypeError(f"other must be a RunningMoments, got {type(other).__name__}")
        be, results = resolve(self.count, other.count), []
        states = self._leaf_states("this state", self), self._leaf_states("other", other)
        for own, others in zip(*states, strict=True):
            _checks.array_without_moving(be, "other's mean", others[0])  # it may be a subtree
            arrays = _samples.as_constants(be, *own, *others)
            _checks.has_shape("other's mean", arrays[len(own)], arrays[0].shape)
            results.append(_merged(be, arrays[: len(own)], arrays[len(own) :]))
        return self._from_leaf_states(results)

    def normalize(self, x: ArrayT, *, clip: ArrayLike = None) -> ArrayT:
        """Return ``(x - mean) / sqrt(var + 1e-8)``.

        Gradients: `x` and `clip` carry gradient. The statistics do not.

        Parameters
        ----------
        x : array (..., *shape), or tree of arrays
            Like the example of `init`, whose shape is `shape`, with any leading axes.
        clip : float, default None
            If given, results are limited to plus or minus this positive number.

        Returns
        -------
        normalized : array (..., *shape), or tree of arrays
            In the containers and the float dtype of `x`. Integers give floats.
        """
        if adapter_of(self.mean) is not None:
            return _samples.normalize("x", x, self.mean, self.var, clip)
        columns = _checks.side_by_side("x", "the example", self.mean, self.var, x)
        results = [_samples.normalize("x", leaf, mean, var, clip) for mean, var, leaf in columns]
        return _in_containers_of(x, _unflatten_like(self.mean, results))

    def unnormalize(self, x: ArrayT) -> ArrayT:
        """Return ``x * sqrt(var + 1e-8) + mean``, which undoes `normalize` without a clip.

        Gradients: `x` carries gradient. The statistics do not.

        Parameters
        ----------
        x : array (..., *shape), or tree of arrays
            Like the example of `init`, whose shape is `shape`, with any leading axes.

        Returns
        -------
        unnormalized : array (..., *shape), or tree of arrays
            In the containers and the float dtype of `x`, except that half precision gives float32.
        """
        columns = _checks.side_by_side("x", "the example", self.mean, self.var, x)
        results = [_samples.unnormalize(leaf, mean, var) for mean, var, leaf in columns]
        return _in_containers_of(x, _unflatten_like(self.mean, results))

    def _leaf_states(self, name: str, moments: "RunningMoments") -> list[tuple[Any, ...]]:
        """Return each leaf's state of `moments`, ordered like `self`. Errors call it `name`."""
        parts = moments.mean, moments.var, moments.mean_residual, moments.var_residual
        columns = _checks.side_by_side(name, "this one", self.mean, *parts)
        count, count_residual = moments.count, moments.count_residual
        return [(mean, var, count, *rest, count_residual) for _, mean, var, *rest in columns]

    def _from_leaf_states(self, states: Sequence[Sequence[Array]]) -> "RunningMoments":
        means, variances, counts, *residuals, count_residuals = zip(*states, strict=True)
        mean, var, mean_residual, var_residual = [
            _unflatten_like(self.mean, leaves) for leaves in (means, variances, *residuals)
        ]
        return type(self)(mean, var, counts[0], mean_residual, var_residual, count_residuals[0])
