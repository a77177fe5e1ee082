"""Independent distributions over the parts of a structured action."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rlcore_backends import Array, Shape, adapter_of, resolve, tree_node, trees
from rlcore_kernels.shared import WORDS

from .. import _checks
from .._array_ops import ArrayLike, ArrayT
from .._keys import draw, single_key
from ._base import Distribution, OverridableProperty
from ._continuous import Continuous
from ._discrete import Discrete
from ._factored import Bernoulli
from ._gaussian import SquashedGaussian


def _is_part(node: Any) -> bool:
    return isinstance(node, Distribution)


def _knows_its_batch(part: Any) -> bool:
    """Say whether `batch_shape` is free to read. A user's class may draw a sample to find it."""
    return isinstance(part, Discrete | Continuous | Joint)


def _without_gradient(tree: Any) -> Any:
    return trees.map(lambda x: resolve(x).stop_gradient(x), tree)


def _each_with_a_key(
    rng: Any, paths: Sequence[Any], function: Callable[[int, Any], Any]
) -> list[Any]:
    """Return ``function(i, key)`` for each part. A key is split, and a generator is shared.

    Parts draw in the order of their sorted paths. So they draw the same after passing through JAX,
    which sorts the keys of a dict.
    """
    keys: Sequence[Any] = [rng] * len(paths)
    if adapter_of(rng) is not None:
        be = resolve(rng)
        keys = be.unstack(draw(be, single_key(be, rng), shape=(len(paths),), form=WORDS))
    order = sorted([([str(key) for key in path], i) for i, path in enumerate(paths)])
    results = {i: function(i, key) for (_, i), key in zip(order, keys, strict=True)}
    return [results[i] for i in range(len(paths))]


@tree_node
class Joint(Distribution[ArrayT]):
    """Independent distributions for the parts of an action, as for Gymnasium's `Dict` and `Tuple`.

    Actions are trees with the structure of `parts`. Log-probabilities, entropy and KL add up::

        log_prob(x) = sum(part.log_prob(x[name]) for name, part in parts.items())

    Gradients: whatever carries gradient in the `parts` does so here.

    Parameters
    ----------
    parts : tree of Distribution
        Any nesting of dicts, tuples and lists of distributions with one `batch_shape`. Only a
        `Bernoulli` may have further axes, as for `MultiBinary`, and those are summed.
    batch_ndim : int, default None
        The number of batch axes. It is needed only if all parts are `Bernoulli` and all have
        further axes, since no part then shows where the batch ends.

    Examples
    --------
    >>> D = rlcore.distributions
    >>> policy = D.Joint({"gear": D.Categorical([0.0, 9.0]), "steer": D.DiagonalGaussian([0.5], 1)})
    >>> policy.mode()
    {'gear': array(1), 'steer': array([0.5], dtype=float32)}
    """

    _child_names = ("parts",)
    # The last axes that `batch_ndim` leaves out of the batch. They are counted from the end, since
    # stacking, indexing and `vmap` add and remove axes at the front.
    _summed_axes = 0

    def __init__(self, parts: Any, *, batch_ndim: int | None = None) -> None:
        self.parts = parts
        paths, found, _ = trees.flatten(parts, _is_part)
        if not found:
            raise ValueError(f"parts must hold a distribution, got {parts!r:.40}")
        for path, part in zip(paths, found, strict=True):
            if not _is_part(part):
                raise TypeError(
                    f"parts must be distributions, got {type(part).__name__} at {list(path)}"
                )
        if batch_ndim is not None:
            most = len(self.batch_shape)
            self._summed_axes = most - _checks.count("batch_ndim", batch_ndim, 0)
            if self._summed_axes < 0:
                raise ValueError(f"batch_ndim must be at most {most}, got {batch_ndim}")
        known = [(path, x) for path, x in zip(paths, found, strict=True) if _knows_its_batch(x)]
        batch = self.batch_shape if known else ()
        for path, part in known:
            shape = tuple(part.batch_shape)
            if (shape[: len(batch)] if isinstance(part, Bernoulli) else shape) != batch:
                raise ValueError(
                    f"parts must have one batch_shape, got {batch}, and {shape} at {list(path)}; "
                    "a Joint of Bernoulli parts alone needs batch_ndim to sum their last axes"
                )

    @OverridableProperty
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is that of one sample's `log_prob`."""
        parts = trees.leaves(self.parts, _is_part)
        others = [part for part in parts if not isinstance(part, Bernoulli)]
        if others:
            shape = ([part for part in others if _knows_its_batch(part)] or others)[0].batch_shape
        else:
            shape = min([part.batch_shape for part in parts], key=len)
        return tuple(shape[: len(shape) - self._summed_axes])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts!r})"

    def _sum(self, parts: Sequence[Any], terms: Sequence[Array]) -> ArrayT:
        """Add up one term for each part, after summing a `Bernoulli`'s axes beyond the batch."""
        be = resolve(*terms)
        dtype = _checks.working_dtype(be, *terms)
        with be.scope():
            totals: list[Array] = []
            for part, term in zip(parts, terms, strict=True):
                term = be.asarray(term, dtype)
                if isinstance(part, Bernoulli):
                    for _ in range(len(part.batch_shape) - len(self.batch_shape)):
                        term = be.sum_last(term)
                if totals and term.shape != totals[0].shape:
                    shapes = f"{tuple(totals[0].shape)} and {tuple(term.shape)}"
                    raise ValueError(f"all parts must give results of one shape, got {shapes}")
                totals.append(term)
            return functools.reduce(operator.add, totals)

    def sample(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> Any:
        """Draw a tree of actions. Each part gets its own random numbers.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True, continuous and one-hot actions carry gradient to their parameters. If False,
            all actions are constants, as REINFORCE needs.

        Returns
        -------
        actions : tree of arrays
            The structure of `parts`, with each part's sample in its place.
        """
        paths, parts, rebuild = trees.flatten(self.parts, _is_part)
        shape = _checks.dimensions("shape", shape)
        x = rebuild(_each_with_a_key(rng, paths, lambda i, key: parts[i].sample(key, shape)))
        return x if _checks.switch("reparameterize", reparameterize) else _without_gradient(x)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[Any, ArrayT]:
        """Draw a tree of actions as `sample` does, and return its log-probability too.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True, continuous and one-hot actions carry gradient to their parameters. If False,
            all actions are constants, as REINFORCE needs.

        Returns
        -------
        actions : tree of arrays
            The structure of `parts`, with each part's sample in its place.
        log_probs : array (*shape, *batch_shape)
            The sum over the parts.
        """
        paths, parts, rebuild = trees.flatten(self.parts, _is_part)
        shape = _checks.dimensions("shape", shape)
        reparameterize = _checks.switch("reparameterize", reparameterize)

        def draw_part(i: int, key: Any) -> tuple[Any, Array]:
            if reparameterize:
                return parts[i].sample_and_log_prob(key, shape)
            # `log_prob` of a squashed action would be inexact at a bound.
            if isinstance(parts[i], SquashedGaussian | Joint):
                return parts[i].sample_and_log_prob(key, shape, reparameterize=False)
            x = _without_gradient(parts[i].sample(key, shape))
            return x, parts[i].log_prob(x)

        actions, log_probs = zip(*_each_with_a_key(rng, paths, draw_part), strict=True)
        return rebuild(actions), self._sum(parts, log_probs)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability of a tree of actions.

        Parameters
        ----------
        x : tree of arrays
            The structure of `parts`, with each part's actions in its place. All may have the same
            extra leading axes.

        Returns
        -------
        log_probs : array (..., *batch_shape)
            The sum over the parts.
        """
        parts, actions = self._pair_with_parts("x", x)
        return self._sum(parts, [p.log_prob(a) for p, a in zip(parts, actions, strict=True)])

    def entropy(self) -> ArrayT:
        """Return the sum of the parts' entropies. It raises if one is a `SquashedGaussian`.

        Returns
        -------
        entropy : array (*batch_shape)
            In nats.
        """
        parts = trees.leaves(self.parts, _is_part)
        return self._sum(parts, [part.entropy() for part in parts])

    def kl(self, other: "Joint[Any]") -> ArrayT:
        """Return ``KL(self || other)``, which is the sum of the parts' divergences.

        Parameters
        ----------
        other : Joint
            Its parts must have the same structure, and each must suit its counterpart's `kl`.

        Returns
        -------
        kl : array (*batch_shape)
            In nats.
        """
        if not isinstance(other, Joint):
            raise TypeError(f"other must be a Joint, got {type(other).__name__}")
        parts, others = self._pair_with_parts("other's parts", other.parts)
        return self._sum(parts, [p.kl(q) for p, q in zip(parts, others, strict=True)])

    def mode(self) -> Any:
        """Return each part's `mode`.

        Returns
        -------
        actions : tree of arrays
            The structure of `parts`, with each part's mode in its place.
        """
        _, parts, rebuild = trees.flatten(self.parts, _is_part)
        return rebuild([part.mode() for part in parts])

    def _pair_with_parts(self, name: str, tree: Any) -> tuple[list[Any], list[Any]]:
        """Return the parts, and what `tree` holds in the place of each."""
        _, parts, rebuild = trees.flatten(self.parts, _is_part)
        columns = _checks.side_by_side(name, "the parts", rebuild([0] * len(parts)), tree)
        return parts, [found for _, found in columns]
