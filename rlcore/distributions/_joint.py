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
from ._base import Distribution, Readable
from ._continuous import Continuous
from ._discrete import Discrete
from ._factored import Bernoulli
from ._gaussian import SquashedGaussian


def _is_part(node: Any) -> bool:
    return isinstance(node, Distribution)


def _knows_its_batch(part: Any) -> bool:
    """Another class may have to draw a sample to find its `batch_shape`."""
    return isinstance(part, Discrete | Continuous | Joint)


def _without_gradient(tree: Any) -> Any:
    return trees.map(lambda x: resolve(x).stop_gradient(x), tree)


def _each_with_a_key(
    rng: Any, paths: Sequence[Any], function: Callable[[int, Any], Any]
) -> list[Any]:
    """Return ``function(i, key)`` for each part. A generator serves as every part's key.

    Parts take their turns in the order of their paths, since JAX sorts the keys of a dict.
    """
    keys: Sequence[Any] = [rng] * len(paths)
    if adapter_of(rng) is not None:
        be = resolve(rng)
        keys = be.unstack(draw(be, single_key(be, rng), shape=(len(paths),), form=WORDS))
    turns = sorted([([str(key) for key in path], i) for i, path in enumerate(paths)])
    results = {i: function(i, key) for (_, i), key in zip(turns, keys, strict=True)}
    return [results[i] for i in range(len(paths))]


@tree_node
class Joint(Distribution[ArrayT]):
    """Independent distributions for the parts of an action, as for Gymnasium's `Dict` and `Tuple`.

    Actions are trees like `parts`. Log-probabilities, entropy and KL are the sums of the parts'.

    Parameters
    ----------
    parts
        Any nesting of dicts and tuples of distributions, with one `batch_shape`. Only a `Bernoulli`
        may have further axes, as for `MultiBinary`, which are summed.
    batch_ndim
        The number of batch axes. It is needed only if all parts are `Bernoulli`, and all have
        further axes.

    Examples
    --------
    >>> D = rlcore.distributions
    >>> policy = D.Joint({"gear": D.Categorical([0.0, 9.0]), "steer": D.DiagonalGaussian([0.5], 1)})
    >>> policy.mode()
    {'gear': array(1), 'steer': array([0.5], dtype=float32)}
    """

    _child_names = ("parts",)

    def __init__(self, parts: Any, *, batch_ndim: int | None = None) -> None:
        self.parts = parts
        self._batch_ndim = (
            None if batch_ndim is None else _checks.count("batch_ndim", batch_ndim, 0)
        )
        paths, found, _ = trees.flatten(parts, _is_part)
        if not found:
            raise ValueError(f"parts must hold a distribution, got {parts!r:.40}")
        for path, part in zip(paths, found, strict=True):
            if not _is_part(part):
                raise TypeError(
                    f"parts must be distributions, got {type(part).__name__} at {list(path)}"
                )
        known = [(path, x) for path, x in zip(paths, found, strict=True) if _knows_its_batch(x)]
        batch = self.batch_shape if known else ()
        for path, part in known:
            shape = tuple(part.batch_shape)
            if (shape[: len(batch)] if isinstance(part, Bernoulli) else shape) != batch:
                raise ValueError(
                    f"parts must have one batch_shape, got {batch}, and {shape} at {list(path)}; "
                    "a Joint of Bernoulli parts alone needs batch_ndim to sum their last axes"
                )

    @Readable
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is that of one sample's `log_prob`."""
        parts = trees.leaves(self.parts, _is_part)
        others = [part for part in parts if not isinstance(part, Bernoulli)]
        if others:
            shape = ([part for part in others if _knows_its_batch(part)] or others)[0].batch_shape
        else:
            shape = min([part.batch_shape for part in parts], key=len)
        if self._batch_ndim is not None and self._batch_ndim > len(shape):
            raise ValueError(f"batch_ndim must be at most {len(shape)}, got {self._batch_ndim}")
        return tuple(shape[: self._batch_ndim])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.parts!r})"

    def _sum(self, parts: Sequence[Any], terms: Sequence[Array]) -> ArrayT:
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
        """Draw a tree of actions. With ``reparameterize=False``, none of them carries gradient."""
        paths, parts, rebuild = trees.flatten(self.parts, _is_part)
        shape = _checks.dimensions("shape", shape)
        x = rebuild(_each_with_a_key(rng, paths, lambda i, key: parts[i].sample(key, shape)))
        return x if _checks.switch("reparameterize", reparameterize) else _without_gradient(x)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[Any, ArrayT]:
        """Draw a tree of actions as `sample` does, and return its log-probability too."""
        paths, parts, rebuild = trees.flatten(self.parts, _is_part)
        shape = _checks.dimensions("shape", shape)
        reparameterize = _checks.switch("reparameterize", reparameterize)

        def draw_part(i: int, key: Any) -> tuple[Any, Array]:
            if reparameterize:
                return parts[i].sample_and_log_prob(key, shape)
            # Scoring a squashed action afresh would be inexact at a bound.
            if isinstance(parts[i], SquashedGaussian | Joint):
                return parts[i].sample_and_log_prob(key, shape, reparameterize=False)
            x = _without_gradient(parts[i].sample(key, shape))
            return x, parts[i].log_prob(x)

        actions, log_probs = zip(*_each_with_a_key(rng, paths, draw_part), strict=True)
        return rebuild(actions), self._sum(parts, log_probs)

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability of a tree of actions, which may have extra leading axes."""
        parts, actions = self._beside("x", x)
        return self._sum(parts, [p.log_prob(a) for p, a in zip(parts, actions, strict=True)])

    def entropy(self) -> ArrayT:
        """Return the sum of the parts' entropies."""
        parts = trees.leaves(self.parts, _is_part)
        return self._sum(parts, [part.entropy() for part in parts])

    def kl(self, other: "Joint[Any]") -> ArrayT:
        """Return ``KL(self || other)``, for a `Joint` with matching parts."""
        if not isinstance(other, Joint):
            raise TypeError(f"other must be a Joint, got {type(other).__name__}")
        parts, others = self._beside("other's parts", other.parts)
        return self._sum(parts, [p.kl(q) for p, q in zip(parts, others, strict=True)])

    def mode(self) -> Any:
        """Return the tree of the parts' modes."""
        _, parts, rebuild = trees.flatten(self.parts, _is_part)
        return rebuild([part.mode() for part in parts])

    def _beside(self, name: str, tree: Any) -> tuple[list[Any], list[Any]]:
        """Return the parts, and what `tree` holds in the place of each."""
        _, parts, rebuild = trees.flatten(self.parts, _is_part)
        columns = _checks.side_by_side(name, "the parts", rebuild([0] * len(parts)), tree)
        return parts, [found for _, found in columns]
