"""CMA-ES, with the updates and the default rates of Hansen's tutorial (2016, revised 2023).

The tutorial updates the covariance `C`, and decomposes it to sample. Here the state is a square
root of it, ``C = root @ root.T``. In units of the noise the same update reads
``C' = root @ change @ root.T``, where `change` is a multiple of the identity plus a matrix of low
rank. So ``root' = root @ sqrt(change)`` needs no decomposition larger than the population. And as
`root` has the square root of the condition number of `C`, float32 is enough.

The step size's path is whitened by this root instead of the symmetric one, as in Cholesky-CMA-ES
(Suttorp et al. 2009).
"""

import dataclasses
import math
from typing import Any, NamedTuple

from rlcore_backends import Array, Backend, DType

from .. import _checks
from .._array_ops import ArrayLike, cast_to, clamp
from .._compile import fused
from .._parameters import Skip
from ._noise import draws_of, noise, noise_sums, perturbed
from ._parts import Generation, StateParts
from ._ranks import weights_by_rank
from ._states import CMAESState
from ._steps import Leaf, add_step
from ._strategy import Strategy, check_population_size, initial_stds

_MAX_WEIGHTS = 1 << 14  # for a full covariance, whose root then takes 1 GiB in float32
_HEADROOM = 1e8  # the step size stays this factor away from underflow and overflow
_MIN_VARIANCE_FACTOR = 1e-6  # for one generation; rounding could otherwise make a variance negative


class _Covariance(NamedTuple):
    """The fields of `CMAESState` that hold the covariance and adapt it."""

    std: Array
    root: Array
    std_path: Array
    covariance_path: Array


class _Rates(NamedTuple):
    """The constants of Hansen's tutorial, under its names.

    The ranks' positive weights times `positive_scale` sum to 1. Their negative weights times
    `negative_scale` sum to ``-negative_total``.
    """

    c_sigma: float
    d_sigma: float
    c_c: float
    c_1: float
    c_mu: float
    positive_scale: float
    negative_scale: float
    negative_total: float


def _effective_size(weights: list[float]) -> float:
    """Return the effective number of members that these weights select: Hansen's `mu_eff`."""
    return sum(weights) ** 2 / sum([w * w for w in weights])


def _default_rates(n: int, size: int, diagonal: bool) -> _Rates:
    weights = [math.log((size + 1) / (2 * rank)) for rank in range(1, size + 1)]
    positive, negative = weights[: size // 2], weights[size // 2 :]
    mu_eff = _effective_size(positive)
    # A diagonal has fewer entries to learn, and may learn faster (Ros and Hansen 2008).
    speed = (n + 2) / 3 if diagonal else 1
    c_1 = speed * 2 / ((n + 1.3) ** 2 + mu_eff)
    c_mu = min(1 - c_1, speed * 2 * (mu_eff - 1.75 + 1 / mu_eff) / ((n + 2) ** 2 + mu_eff))
    c_sigma = (mu_eff + 2) / (n + mu_eff + 5)
    negative_total = min(
        1 + c_1 / c_mu,
        1 + 2 * _effective_size(negative) / (mu_eff + 2),
        0 if diagonal else max(0, 1 - c_1 - c_mu) / (n * c_mu),
    )
    return _Rates(
        c_sigma=c_sigma,
        d_sigma=1 + 2 * max(0, math.sqrt(max(0, mu_eff - 1) / (n + 1)) - 1) + c_sigma,
        c_c=(4 + mu_eff / n) / (n + 4 + 2 * mu_eff / n),
        c_1=c_1,
        c_mu=c_mu,
        positive_scale=1 / sum(positive),
        negative_scale=-negative_total / sum(negative),
        negative_total=negative_total,
    )


def _split_weights(generation: Generation, flat: Array) -> list[Array]:
    """Split the last axis of `flat` into the weights of each leaf."""
    pieces, start = [], 0
    for leaf in generation.leaves:
        stop = start + math.prod(leaf.mean.shape)
        pieces.append(flat[..., start:stop])
        start = stop
    return pieces


def _flat_noise(be: Backend, generation: Generation, size: int, dtype: DType) -> Array:
    """Return the noise of all members, with shape `(size, n)`."""
    draws, keyed_leaves = draws_of(be, None, size), generation.keyed_leaves(be)
    pieces = [noise(be, key, draws, (math.prod(x.mean.shape),), dtype) for x, key in keyed_leaves]
    return pieces[0] if len(pieces) == 1 else be.xp.concat(pieces, axis=1)


@fused
def _members(
    be: Backend, generation: Generation, index: Array, std: Array, root: Array, *, size: int
) -> list[Array]:
    draws = draws_of(be, index, size)
    if root.ndim == 1:
        pairs = zip(
            generation.keyed_leaves(be), _split_weights(generation, std * root), strict=True
        )
        return [perturbed(be, key, draws, leaf.mean, stds) for (leaf, key), stds in pairs]
    # Compute all members even for one index: a product of fewer rows might round differently.
    offsets = std * be.matmul(_flat_noise(be, generation, size, root.dtype), root.T)
    if index is not None:
        rows = be.take(offsets, cast_to(be, clamp(be, draws.numbers, 0, size - 1), be.index))
        offsets = rows * cast_to(be, draws.signs, root.dtype)
    members, pieces = [], _split_weights(generation, offsets)
    for (mean, *_), piece in zip(generation.leaves, pieces, strict=True):
        member = cast_to(be, mean, root.dtype) + be.reshape(piece, (*draws.batch, *mean.shape))
        members.append(cast_to(be, member, mean.dtype))
    return members


def _adapt_paths(
    be: Backend, cov: _Covariance, unit_step: Array, number: Array, rates: _Rates
) -> tuple[_Covariance, Array]:
    """Update the paths and the step size. Also return the share of `C` that stays as it is.

    `unit_step` is the mean's step in units of the noise: standard normal if selection is random.
    """
    xp, n, (c_sigma, d_sigma, c_c, c_1, c_mu, *_) = be.xp, unit_step.shape[0], rates
    std_path = (1 - c_sigma) * cov.std_path + math.sqrt(c_sigma * (2 - c_sigma)) * unit_step
    expected_length = math.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n**2))
    length = xp.sqrt(xp.sum(std_path * std_path)) / expected_length
    std = cov.std * xp.exp(c_sigma / d_sigma * (length - 1))

    # Hansen's h_sigma: while the step size is far too small, the covariance's path takes no step.
    warm_up = -xp.expm1(2 * math.log1p(-c_sigma) * (xp.astype(number, length.dtype) + 1))
    stall = xp.astype(length >= (1.4 + 2 / (n + 1)) * xp.sqrt(warm_up), length.dtype)
    path = (1 - c_c) * cov.covariance_path + (1 - stall) * math.sqrt(c_c * (2 - c_c)) * unit_step
    kept = max(0, 1 - c_1 - c_mu * (1 - rates.negative_total)) + stall * (c_1 * c_c * (2 - c_c))
    return _Covariance(std, cov.root, std_path, path), kept


def _adapt_root(
    be: Backend, cov: _Covariance, kept: Array, rows: Array, weights: Array
) -> _Covariance:
    """Multiply the root by the square root of ``kept * identity + rows.T @ diag(weights) @ rows``.

    `kept` is the share of the old covariance that stays. The covariance's path must be among the
    `rows`. It is rescaled so that ``root @ covariance_path`` keeps its value.
    """
    xp = be.xp
    if rows.shape[0] >= rows.shape[1]:
        values, axes = xp.linalg.eigh(be.matmul(rows.T * weights, rows))
    else:  # only the space that the rows span is stretched
        basis, coordinates = xp.linalg.qr(rows.T)
        values, vectors = xp.linalg.eigh(be.matmul(coordinates * weights, coordinates.T))
        axes = be.matmul(basis, vectors)
    along_axes, across_axes = xp.sqrt(clamp(be, kept + values, _MIN_VARIANCE_FACTOR)), xp.sqrt(kept)
    correction = be.matmul(be.matmul(cov.root, axes) * (along_axes - across_axes), axes.T)
    path = be.matmul(axes, be.matmul(cov.covariance_path, axes) / along_axes)
    return _Covariance(cov.std, across_axes * cov.root + correction, cov.std_path, path)


def _normalized(be: Backend, cov: _Covariance) -> _Covariance:
    """Move the scale of the root into `std`. Left alone, they drift apart until one overflows."""
    xp, root, limits = be.xp, cov.root, be.xp.finfo(cov.root.dtype)
    scale = xp.sqrt(xp.sum(root * root) / root.shape[0])
    lowest, highest = float(limits.smallest_normal) * _HEADROOM, float(limits.max) / _HEADROOM
    std = clamp(be, cov.std * scale, lowest, highest)
    return _Covariance(std, root / scale, cov.std_path, cov.covariance_path)


@fused
def _update(
    be: Backend, generation: Generation, old: _Covariance, fitness: Array, *, rates: _Rates
) -> tuple[list[Leaf], _Covariance]:
    xp, size, n, dtype = be.xp, fitness.shape[0], old.root.shape[0], old.root.dtype
    raw_weights = xp.log((size + 1) / (2 + 2 * be.arange(size, dtype)))
    good = rates.positive_scale * clamp(be, raw_weights, low=0.0)
    bad = rates.negative_scale * clamp(be, raw_weights, high=0.0)
    shares = weights_by_rank(be, fitness, be.stack([good, bad], 0).T)
    positive, negative = shares[:, 0], shares[:, 1]
    # This is the tutorial's 1 / sqrt(mu_eff), computed after ties have shared their weights.
    # Otherwise `std` would shrink on a plateau.
    step_std = xp.sqrt(xp.sum(positive * positive))

    if old.root.ndim == 1:
        sums = [
            noise_sums(be, key, positive, (math.prod(leaf.mean.shape),), squares=True)
            for leaf, key in generation.keyed_leaves(be)
        ]
        mean_noise, mean_square = [xp.concat(column) for column in zip(*sums, strict=True)]
        step = old.std * old.root * mean_noise
        new, kept = _adapt_paths(be, old, mean_noise / step_std, generation.number, rates)
        path = new.covariance_path
        stretch = xp.sqrt(kept + rates.c_1 * path * path + rates.c_mu * mean_square)
        new = _Covariance(new.std, new.root * stretch, new.std_path, path / stretch)
    else:
        z = _flat_noise(be, generation, size, dtype)
        mean_noise = be.matmul(positive, z)
        step = old.std * be.matmul(old.root, mean_noise)
        new, kept = _adapt_paths(be, old, mean_noise / step_std, generation.number, rates)
        # Negative weights are divided by the squared length of the noise, so that a distant member
        # cannot make a variance negative.
        weights = rates.c_mu * (positive + negative * n / xp.sum(z * z, axis=1))
        weights = xp.concat([be.full((1,), rates.c_1, dtype), weights])
        new = _adapt_root(be, new, kept, xp.concat([new.covariance_path[None, :], z]), weights)

    pairs = zip(generation.leaves, _split_weights(generation, step), strict=True)
    return [add_step(be, leaf, piece) for leaf, piece in pairs], _normalized(be, new)


@dataclasses.dataclass(frozen=True)
class CMAES(Strategy[CMAESState]):
    """Covariance matrix adaptation (Hansen 2016), for up to a few thousand weights.

    With `z` standard normal over all `n` weights::

        member[i] = mean + std * root @ z[i]

    The mean moves to a weighted mean of the better half. The covariance ``root @ root.T`` grows
    along their steps and shrinks along those of the worse half, and `std` grows while successive
    steps point the same way. All rates are the defaults of Hansen's tutorial. If all members tie,
    the mean takes a random step.

    Gradients: nothing carries gradient.

    Parameters
    ----------
    population_size : int, default None
        At least 2. None means ``4 + floor(3 * log(n))``, which `num_members` gives.
    std : float or tree, default 1.0
        The first standard deviations: one number, or a tree like the parameters that has a number
        or an array for each leaf. They are positive, and may be traced. The optimum should lie
        within about three times this of the first mean.
    diagonal : bool, default False
        Whether to learn only each weight's variance (Ros and Hansen 2008). Time and memory then
        grow with `n` instead of its square. Only the better half of the population moves these
        variances. Without it, `n` may be at most 16,384, and a CUDA graph cannot capture `tell`.
    skip : callable, str or iterable of str, default None
        The leaves to leave unchanged: a predicate on dotted paths such as "encoder.0.bias", or path
        prefixes, each of which must match a leaf. None skips the paths that contain "LayerNorm",
        "running_mean", "running_var" or "batch_stats", which misses Torch's LayerNorm: for a Torch
        module, pass ``rlcore.mutation.skip_normalization(module)``.

    Examples
    --------
    Rosenbrock's function has its optimum at the end of a curved valley:

    >>> es = rlcore.evolution.CMAES()
    >>> state = es.init(np.zeros(2), rlcore.random.key(0))
    >>> for _ in range(200):
    ...     x, y = es.ask(state).T
    ...     state = es.tell(state, -100 * (y - x**2) ** 2 - (1 - x) ** 2)
    >>> state.mean.round(6)
    array([1., 1.])
    """

    _state_type = CMAESState

    population_size: int | None = None
    _: dataclasses.KW_ONLY
    std: ArrayLike = 1.0
    diagonal: bool = False
    skip: Skip = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.population_size is not None:
            check_population_size(self.population_size)
        object.__setattr__(self, "diagonal", _checks.switch("diagonal", self.diagonal))

    def _num_members(self, parts: StateParts) -> int:
        return int(self.population_size or 4 + math.floor(3 * math.log(parts.num_weights)))

    def _initial_state(self, parts: StateParts) -> CMAESState:
        be, n, dtype = parts.be, parts.num_weights, parts.dtype
        if n > _MAX_WEIGHTS and not self.diagonal:
            raise ValueError(
                f"params must have at most {_MAX_WEIGHTS} weights for a full covariance, got {n}; "
                "pass diagonal=True"
            )
        stds = initial_stds(parts, self.std)
        with be.scope():
            stds = be.xp.concat([cast_to(be, be.reshape(x, (-1,)), dtype) for x in stds])
            largest, zeros = be.xp.max(stds), [be.full((n,), 0, dtype) for _ in range(2)]
            std, root, *paths = _normalized(be, _Covariance(largest, stds / largest, *zeros))
            if not self.diagonal:
                root = root * be.xp.eye(n, dtype=dtype, device=be.device)
        cov = _Covariance(be.asarray(std), root, *paths)
        return CMAESState(**parts.state._asdict(), **cov._asdict())

    def _covariance(self, parts: StateParts) -> _Covariance:
        be, n, dtype = parts.be, parts.num_weights, parts.dtype
        reason = f" for {n} weights and diagonal={self.diagonal}"

        def field(name: str, *shape: int) -> Any:
            x = _checks.array(be, f"state.{name}", getattr(parts.state, name), dtype)
            return be.stop_gradient(_checks.has_shape(f"state.{name}", x, shape, reason))

        root = field("root", n) if self.diagonal else field("root", n, n)
        return _Covariance(field("std"), root, field("std_path", n), field("covariance_path", n))

    def _members(self, parts: StateParts, index: Array) -> list[Array]:
        std, root, *_ = self._covariance(parts)
        return _members(parts.be, parts.generation, index, std, root, size=self._num_members(parts))

    def _next_state(self, parts: StateParts, fitness: Array) -> CMAESState:
        be = parts.be
        if not self.diagonal and not be.is_tracing() and be.is_capturing():
            raise ValueError(
                "a CUDA graph cannot capture tell with a full covariance, whose eigendecomposition "
                "waits for the GPU; call it outside the graph, or pass diagonal=True"
            )
        rates = _default_rates(parts.num_weights, self._num_members(parts), self.diagonal)
        old = self._covariance(parts)
        # A user may have replaced the step size. A negative one would silently end the search.
        old = old._replace(std=_checks.in_range(be, "state.std", old.std, 0, math.inf))
        leaves, cov = _update(be, parts.generation, old, fitness, rates=rates)
        return parts.next_state(leaves, **(cov._asdict() | {"std": be.asarray(cov.std)}))
