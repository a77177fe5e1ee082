"""Random changes to trees of parameters.

A tree is made of dicts, lists, tuples and anything registered with JAX, such as a Torch
`state_dict`, Flax parameters or an Equinox module. Integer leaves, non-arrays and skipped paths
pass through: the result shares them, and any other leaf that cannot be mutated, with the input.
Mutated leaves keep their dtype and carry no gradient.

`skip` is a predicate on a leaf's dotted path, or path prefixes, each of which must match something.
By default it skips paths that contain "LayerNorm", "running_mean", "running_var" or "batch_stats".

A population is a tree whose leaves have a leading member axis. Every function here takes one in
place of a single tree if `rng` is a batch of keys, one per member.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, adapter_of
from rlcore_kernels.shared import NORMAL, WORDS

from . import _checks
from ._array_ops import ArrayLike, cast_to, widened
from ._compile import fused
from ._keys import draw
from ._parameters import Parameters, Skip, TreeT, is_under, read_prefixes
from ._primitives.perturb import MAX_SIZE, SETTINGS, perturb

__all__ = ["ERLMutation", "erl_mutate", "gaussian_mutate", "skip_normalization"]

_ONE = 1 + 1e-6  # what two float32 probabilities that make 1 may sum to


def _entries(fraction: float, size: int) -> int:
    return max(round(fraction * size), int(fraction > 0))


@fused
def _perturbed(
    be: Backend,
    keys: Array,
    leaves: list[Array],
    settings: list[Array],
    *,
    streams: tuple[int, ...],
    counts: tuple[int, ...],
    dense: bool,
) -> list[Array]:
    xp, members, results = be.xp, keys.shape[0], []
    keys = draw(be, keys, shape=(max(streams) + 1,), form=WORDS)
    for leaf, row, stream, count in zip(leaves, settings, streams, counts, strict=True):
        rows, dtype = xp.reshape(be.stop_gradient(leaf), (members, -1)), widened(be, leaf.dtype)
        row = cast_to(be, be.stop_gradient(row), dtype)
        if dense:  # in order, which is much faster than visiting every entry at random
            noise = draw(be, keys[:, stream, :], shape=rows.shape[1:], form=NORMAL)
            rows = cast_to(
                be, rows + cast_to(be, noise, dtype) * row[SETTINGS.index("flat_scale")], leaf.dtype
            )
        else:
            largest = float(xp.finfo(leaf.dtype).max)  # a limit beyond it would round to infinity
            row = xp.where((row > largest) & (row < math.inf), largest, row)
            row = xp.broadcast_to(row, (members, len(SETTINGS)))
            (rows,) = perturb(be, rows, keys[:, stream, :], row, count=count)
        results.append(xp.reshape(rows, leaf.shape))
    return results


def _mutate(
    be: Backend,
    tree: Parameters,
    keys: Array,
    lead: int,
    plan: dict[int, tuple[int, Array]],
    fraction: float,
    dense: bool = False,
) -> Any:
    """Perturb the leaves in `plan`, which gives each one's stream and settings."""
    sizes = {i: math.prod(tree.leaves[i].shape[lead:]) for i in plan}
    for i, size in sizes.items():
        if size > MAX_SIZE:
            raise ValueError(
                f"{tree.describe(i)} must have at most 2**30 entries per member; split it"
            )
    if not plan:
        return tree.replace({})
    leaves, settings = [be.asarray(tree.leaves[i]) for i in plan], [row for _, row in plan.values()]
    streams = tuple(stream for stream, _ in plan.values())
    # The counts are compiled in, not the fraction, so annealing it compiles only when one changes.
    counts = tuple(_entries(fraction, size) for size in sizes.values())
    changed = _perturbed(be, keys, leaves, settings, streams=streams, counts=counts, dense=dense)
    return tree.replace(dict(zip(plan, changed, strict=True)))


@fused
def _settings(be: Backend, columns: dict[str, Array]) -> Array:
    """Return a row of `SETTINGS`. If it is bad and could not be checked, one that writes NaN."""
    xp, zero = be.xp, be.xp.zeros_like(columns["gate"])
    row = xp.stack([columns.get(name, zero) for name in SETTINGS])
    branches = row[SETTINGS.index("rare_prob")] + row[SETTINGS.index("reset_prob")]
    poison = xp.where(
        be.arange(len(SETTINGS)) == SETTINGS.index("gate"), xp.ones_like(row), math.nan
    )
    return xp.where(xp.any(xp.isnan(row)) | (branches > _ONE), poison, row)


_PROBABILITIES = ("super_mut_prob", "reset_prob", "vec_relative_prob", "matrix_prob")
_MAGNITUDES = ("weight_max_magnitude", "mut_strength", "super_mut_strength")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ERLMutation:
    """`erl_mutate` for populations, with the same options. Call it as ``(population, rng)``.

    Member `i` of `P` gets ``erl_mutate(member, split(key, P)[i])``. `rng` may also be those keys.

    Examples
    --------
    >>> population = {"w": np.ones((3, 10, 10), np.float32)}
    >>> mutation = rlcore.mutation.ERLMutation(matrix_prob=1.0)
    >>> (mutation(population, rlcore.random.key(0))["w"] != 1).sum(axis=(1, 2))
    array([10, 10, 10])
    """

    weight_max_magnitude: ArrayLike = 1e6
    mut_strength: ArrayLike = 0.1
    num_mutation_frac: float = 0.1
    super_mut_strength: ArrayLike = 10.0
    super_mut_prob: ArrayLike = 0.05
    reset_prob: ArrayLike = 0.05
    vec_relative_prob: ArrayLike = 0.0
    matrix_prob: ArrayLike = 0.75
    skip: Skip = None

    def __post_init__(self) -> None:
        _checks.number("num_mutation_frac", self.num_mutation_frac, 0, 1)
        _checks.refuse_bool("weight_max_magnitude", self.weight_max_magnitude)
        for name in _PROBABILITIES + _MAGNITUDES:
            if adapter_of(value := getattr(self, name)) is None:  # a call checks arrays
                _checks.number(name, value, 0, 1 if name in _PROBABILITIES else math.inf)
        if isinstance(self.super_mut_prob, int | float) and isinstance(
            self.reset_prob, int | float
        ):
            _check_branches(self.super_mut_prob + self.reset_prob)
        if self.skip is not None and not callable(self.skip):
            object.__setattr__(self, "skip", read_prefixes(self.skip))

    def __call__(self, population: TreeT, rng: Any) -> TreeT:
        return self._apply(Parameters("population", population), rng, population=True)

    def _apply(self, tree: Parameters, rng: Any, population: bool) -> Any:
        given = {name: getattr(self, name) for name in _PROBABILITIES + _MAGNITUDES}
        be = tree.backend(rng, *given.values())
        dtype = _checks.working_dtype(be, *tree.leaves)
        values = {
            name: _checks.setting(
                be, name, value, dtype, 0, 1 if name in _PROBABILITIES else math.inf
            )
            for name, value in given.items()
        }
        rare, reset = be.known(values["super_mut_prob"]), be.known(values["reset_prob"])
        if rare is not None and reset is not None:
            _check_branches(float(rare) + float(reset))
        columns = {
            "limit": values["weight_max_magnitude"],
            "rare_prob": values["super_mut_prob"],
            "reset_prob": values["reset_prob"],
            "rare_scale": values["super_mut_strength"],
            "scale": values["mut_strength"],
        }
        rows = {
            name: _settings(be, {"gate": values[name], **columns})
            for name in ("vec_relative_prob", "matrix_prob")
            if not (isinstance(given[name], int | float) and given[name] == 0)
        }
        keys, lead = tree.member_keys(be, rng, population)
        plan = {}
        for i, stream in tree.changeable(self.skip, lead).items():
            gate = "matrix_prob" if tree.leaves[i].ndim - lead >= 2 else "vec_relative_prob"
            if gate in rows:
                plan[i] = stream, rows[gate]
        tree.warn_of_ties(plan, stacklevel=4)
        return _mutate(be, tree, keys, lead, plan, fraction=float(self.num_mutation_frac))


def _check_branches(total: float) -> None:
    if total > _ONE:
        raise ValueError(f"super_mut_prob and reset_prob must sum to at most 1, got {total:g}")


def erl_mutate(
    x: TreeT,
    rng: Any,
    *,
    weight_max_magnitude: ArrayLike = 1e6,
    mut_strength: ArrayLike = 0.1,
    num_mutation_frac: float = 0.1,
    super_mut_strength: ArrayLike = 10.0,
    super_mut_prob: ArrayLike = 0.05,
    reset_prob: ArrayLike = 0.05,
    vec_relative_prob: ArrayLike = 0.0,
    matrix_prob: ArrayLike = 0.75,
    skip: Skip = None,
) -> TreeT:
    """Mutate a tree as evolutionary RL does (Khadka and Tumer 2018).

    A float leaf of rank 2 or more is mutated with probability `matrix_prob`, and one of lower rank
    with `vec_relative_prob`. In a mutated leaf, ``round(num_mutation_frac * size)`` distinct
    entries change, and at least one if the fraction is positive. With `z` standard normal, `w`
    becomes::

        w + z * abs(w) * super_mut_strength    with probability super_mut_prob
        z                                      with probability reset_prob
        w + z * abs(w) * mut_strength          otherwise

    Every leaf that could be mutated is then clipped to ``±weight_max_magnitude``. All options but
    `num_mutation_frac` and `skip` may be traced.

    Examples
    --------
    >>> layer = {"weight": np.ones((4, 5)), "bias": np.ones(4)}
    >>> child = rlcore.mutation.erl_mutate(layer, rlcore.random.key(0), matrix_prob=1.0)
    >>> int((child["weight"] != 1).sum()), int((child["bias"] != 1).sum())
    (2, 0)
    """
    mutation = ERLMutation(
        weight_max_magnitude=weight_max_magnitude,
        mut_strength=mut_strength,
        num_mutation_frac=num_mutation_frac,
        super_mut_strength=super_mut_strength,
        super_mut_prob=super_mut_prob,
        reset_prob=reset_prob,
        vec_relative_prob=vec_relative_prob,
        matrix_prob=matrix_prob,
        skip=skip,
    )
    return mutation._apply(Parameters("x", x), rng, population=False)


def gaussian_mutate(
    x: TreeT, rng: Any, *, std: ArrayLike = 0.1, num_mutation_frac: float = 1.0, skip: Skip = None
) -> TreeT:
    """Add normal noise of deviation `std`, which may be traced, to every float leaf.

    In each, ``round(num_mutation_frac * size)`` distinct entries change, and at least one if the
    fraction is positive.

    Examples
    --------
    >>> key = rlcore.random.key(0)
    >>> child = rlcore.mutation.gaussian_mutate(np.zeros(8), key, num_mutation_frac=0.5)
    >>> int((child != 0).sum())
    4
    """
    tree, fraction = (
        Parameters("x", x),
        _checks.number("num_mutation_frac", num_mutation_frac, 0, 1),
    )
    be = tree.backend(rng, std)
    dtype = _checks.working_dtype(be, *tree.leaves)
    always, unbounded = be.full((), 1, dtype), be.full((), math.inf, dtype)
    std = _checks.setting(be, "std", std, dtype)
    row = _settings(be, {"gate": always, "limit": unbounded, "flat_scale": std})
    keys, lead = tree.member_keys(be, rng)
    plan = {i: (stream, row) for i, stream in tree.changeable(skip, lead).items()}
    tree.warn_of_ties(plan)
    return _mutate(be, tree, keys, lead, plan, fraction=fraction, dense=fraction == 1)


def skip_normalization(module: Any) -> Callable[[str], bool]:
    """Return a `skip` for a Torch module's normalisation layers and all of its buffers.

    Paths show neither. The layers are the submodules with "Norm" in the name of their class or of
    one of its bases, and no submodules of their own. Buffers, such as a causal mask or a table of
    positions, are in a `state_dict` but are not learned.
    """
    if not hasattr(module, "named_modules"):
        raise TypeError(f"module must be a torch.nn.Module, got {type(module).__name__}")
    prefixes = [
        name
        for name, layer in module.named_modules(remove_duplicate=False)
        if any("Norm" in cls.__name__ for cls in type(layer).__mro__) and not list(layer.children())
    ]
    prefixes += [name for name, _ in module.named_buffers(remove_duplicate=False)]
    return functools.partial(_is_under_any, prefixes)  # unlike a lambda, this can be pickled


def _is_under_any(prefixes: list[str], path: str) -> bool:
    return any(not prefix or is_under(path, prefix) for prefix in prefixes)
