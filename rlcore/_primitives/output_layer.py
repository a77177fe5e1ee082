"""A language model's output layer, a tile at a time, so that its logits are never all held.

These primitives have no kernels. They are loops around the library's matrix product and the kernels
of `tokens`. As primitives, they are single operations to `torch.compile`. It would otherwise unroll
the loops, and keep each tile for the backward pass.

`hidden` has shape `(..., H)`, `weight` `(V, H)`, and `classes` one int32 for each token, or
`SKIP_ROW`. `bias` has shape `(V,)` and `softcap` `(1,)`, and either may be empty instead. With
`skipping`, no work is spent on the tokens to be skipped. The options `for_hidden`, `for_weight` and
`for_bias` say which gradients to return.
"""

import math
from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, DType, Shape, primitive
from rlcore_kernels.shared import NO_CLASS, SKIP_ROW

from .._array_ops import cast_to, rows_in_place, widened
from .._reduce import zero_invalid
from .tokens import token_gradient, token_statistics


class _Tokens:
    """The tokens to be scored. Each is known by its place in the flattened batch."""

    def __init__(self, be: Backend, hidden: Array, classes: Array, skipping: int) -> None:
        self.be, self.classes = be, classes
        self.matrix, self.rows = rows_in_place(be, hidden)
        is_scored = classes != SKIP_ROW
        self.places: Array = be.true_places(is_scored) if skipping else be.arange(classes.shape[0])
        self.has_idle_tiles = self.places is None
        if self.has_idle_tiles:  # shapes are static, so the skipped tokens fill the last tiles
            self.places = be.xp.argsort(be.xp.astype(~is_scored, be.xp.int8), stable=True)

    def fold(self, step: Callable[..., Any], totals: tuple[Array, ...], size: int) -> Any:
        """Run ``totals = step(places, hidden, classes, *totals)`` for tiles of `size` tokens."""
        be = self.be

        def over_tile(totals: tuple[Array, ...], places: Array) -> Any:
            classes = be.take(self.classes, places)
            is_scored = classes != SKIP_ROW

            def score(*totals: Array) -> Any:
                rows = places if self.rows is None else be.take(self.rows, places)
                hidden = zero_invalid(be, is_scored, be.take(self.matrix, rows))
                return tuple(step(places, hidden, classes, *totals))

            if self.has_idle_tiles:
                return be.when(be.xp.any(is_scored), score, totals, totals), ()
            return score(*totals), ()

        if self.places.shape[0] == 0:
            return totals
        return be.scan_tiles(over_tile, totals, self.places, size=size)[0]


def capped_logits(be: Backend, logits: Array, softcap: Array) -> Array:
    return softcap * be.xp.tanh(logits / softcap) if softcap.shape[0] else logits


def _tile_logits(
    be: Backend, hidden: Array, weight: Array, bias: Array, softcap: Array, like: Array
) -> Array:
    logits = cast_to(be, be.layer_matmul(hidden, weight.T), like.dtype)
    return capped_logits(be, logits if bias is None else logits + bias, softcap)


def _classes_in_tile(be: Backend, classes: Array, tile_classes: Array) -> Array:
    """Count `classes` from the first of a tile. Those outside it become `NO_CLASS`."""
    is_inside = (classes >= tile_classes[0]) & (classes <= tile_classes[-1])
    outside = be.xp.where(classes == SKIP_ROW, classes, NO_CLASS)
    return be.xp.where(is_inside, classes - tile_classes[0], outside)


def _by_class(be: Backend, weight: Array, bias: Array) -> list[Array]:
    """Return what is cut into tiles of classes: their numbers, `weight`, and any bias."""
    return [be.arange(weight.shape[0], be.xp.int32), weight, *([bias] if bias.shape[0] else [])]


def _joined(be: Backend, earlier: Any, later: Any, is_in_later: Array, scale: Array) -> Any:
    """Return the `token_statistics` of two sets of classes together, given those of each."""
    xp = be.xp
    log_probs, entropies, peaks, masses = (xp.stack(x) for x in zip(earlier, later, strict=True))
    peak = xp.max(peaks, axis=0)
    drops = (peaks - xp.where(peak == -math.inf, 0.0, peak)) * scale
    weights = masses * xp.exp(drops)
    mass = xp.sum(weights, axis=0)
    mass = xp.where(mass == 0, 1.0, mass)
    log_shares = drops + xp.log(masses / mass)
    log_probs = log_probs + log_shares
    # The entropy is that of choosing a set, plus the mean entropy within the chosen one.
    terms = xp.where(weights == 0, 0.0, weights / mass * (entropies - log_shares))
    log_prob = xp.where(is_in_later, log_probs[1, :], log_probs[0, :])
    return log_prob, xp.sum(terms, axis=0), peak, mass


def _statistics_per_token(be: Backend, *inputs: Array, **options: int) -> Any:
    *_, classes, scale, _ = inputs
    return [(classes.shape, scale.dtype)] * 4


@primitive(_statistics_per_token)
def layer_statistics(
    be: Backend,
    hidden: Array,
    weight: Array,
    bias: Array,
    classes: Array,
    scale: Array,
    softcap: Array,
    *,
    tile_size: int,
    skipping: int,
) -> tuple[Array, ...]:
    """Return the `token_statistics` of the layer's logits."""

    def filled(count: int, *values: float) -> tuple[Array, ...]:
        return tuple(be.full((count,), value, scale.dtype) for value in values)

    def over_tokens(places: Array, hidden: Array, classes: Array, *results: Array) -> Any:
        def over_classes(so_far: Any, numbers: Array, weight: Array, bias: Array = None) -> Any:
            logits = _tile_logits(be, hidden, weight, bias, softcap, scale)
            own = token_statistics(be, logits, _classes_in_tile(be, classes, numbers), scale)
            return _joined(be, so_far, own, classes >= numbers[0], scale), ()

        of_no_class = filled(places.shape[0], 0, 0, -math.inf, 1)
        tiled = _by_class(be, weight, bias)
        statistics, _ = be.scan_tiles(over_classes, of_no_class, *tiled, size=tile_size)
        statistics = [zero_invalid(be, classes != SKIP_ROW, x) for x in statistics]
        return [be.put(x, places, y) for x, y in zip(results, statistics, strict=True)]

    tokens = _Tokens(be, hidden, classes, skipping)
    return tokens.fold(over_tokens, filled(classes.shape[0], 0, 0, 0, 0), tile_size)


def _like_variables(be: Backend, *inputs: Array, **options: int) -> Any:
    wanted = [options.get(name) for name in ("for_hidden", "for_weight", "for_bias")]
    return [(x.shape, x.dtype) for x, is_wanted in zip(inputs, wanted, strict=False) if is_wanted]


def _zeros_if(be: Backend, is_wanted: int, shape: Shape, dtype: DType) -> Array:
    """Return an array in which to sum a gradient. It is empty unless that is wanted."""
    return be.full(tuple(shape) if is_wanted else (0,), 0, dtype)


@primitive(_like_variables)
def layer_gradients(
    be: Backend,
    hidden: Array,
    weight: Array,
    bias: Array,
    classes: Array,
    scale: Array,
    softcap: Array,
    *per_token: Array,
    tile_size: int,
    skipping: int,
    for_hidden: int,
    for_weight: int,
    for_bias: int,
) -> tuple[Array, ...]:
    """Return the layer's gradients. `per_token` are the five vectors that `token_gradient` takes.

    Classes are the outer loop. So a tile of the weight's gradient is complete before it is rounded
    to the weight's precision, and the whole of it is never held in float32.
    """
    xp, dtype, tokens = be.xp, scale.dtype, _Tokens(be, hidden, classes, skipping)
    # An accelerator is at its fastest only if both factors have half precision. float16 will not
    # do, as the gradients of unlikely classes would underflow.
    is_bfloat16 = be.dtype_name(hidden.dtype) == be.dtype_name(weight.dtype) == "bfloat16"
    factor_dtype = weight.dtype if is_bfloat16 and be.platform != "cpu" else dtype

    def over_classes(d_hidden: Array, numbers: Array, weight: Array, bias: Array = None) -> Any:
        def over_tokens(places: Array, hidden: Array, classes: Array, *sums: Array) -> Any:
            d_hidden, d_weight, d_bias = sums
            logits = _tile_logits(be, hidden, weight, bias, softcap, scale)
            own_classes = _classes_in_tile(be, classes, numbers)
            vectors = [be.take(x, places) for x in per_token]
            (d_logits,) = token_gradient(be, logits, own_classes, scale, *vectors)
            if softcap.shape[0]:
                d_logits = d_logits * (1 - (logits / softcap) ** 2)
            if for_bias:
                d_bias = d_bias + xp.sum(d_logits, axis=0)
            d_logits = cast_to(be, d_logits, factor_dtype)
            if for_hidden:
                so_far = be.take(d_hidden, places)
                d_hidden = be.put(d_hidden, places, so_far + be.layer_matmul(d_logits, weight))
            if for_weight:
                d_weight = d_weight + be.layer_matmul(d_logits.T, hidden)
            return d_hidden, d_weight, d_bias

        sums = (
            d_hidden,
            _zeros_if(be, for_weight, weight.shape, dtype),
            _zeros_if(be, for_bias, numbers.shape, dtype),
        )
        d_hidden, d_weight, d_bias = tokens.fold(over_tokens, sums, tile_size)
        return d_hidden, (cast_to(be, d_weight, weight.dtype),) * for_weight + (d_bias,) * for_bias

    d_hidden, others = be.scan_tiles(
        over_classes,
        _zeros_if(be, for_hidden, (classes.shape[0], hidden.shape[-1]), dtype),
        *_by_class(be, weight, bias),
        size=tile_size,
    )
    return (*_as_hidden(be, for_hidden, d_hidden, hidden), *others)


def _as_hidden(be: Backend, is_wanted: int, d_hidden: Array, hidden: Array) -> list[Array]:
    return [be.reshape(cast_to(be, d_hidden, hidden.dtype), hidden.shape)] if is_wanted else []


def _like_support(be: Backend, hidden: Array, weight: Array, *others: Array, **options: int) -> Any:
    return [(others[-1].shape, _sum_dtype(be, hidden, weight))]


def _sum_dtype(be: Backend, hidden: Array, weight: Array) -> DType:
    return weight.dtype if be.dtype_name(weight.dtype) == "float64" else widened(be, hidden.dtype)


@primitive(_like_support)
def support_logits(
    be: Backend,
    hidden: Array,
    weight: Array,
    classes: Array,
    support: Array,
    *,
    tile_size: int,
    skipping: int,
) -> tuple[Array]:
    """Return the products of each token with its own rows of `weight`, of shape `(tokens, K)`.

    `support` names those rows. A tile gathers about `tile_size` of them.
    """
    dtype = _sum_dtype(be, hidden, weight)

    def over_tokens(places: Array, hidden: Array, _: Array, logits: Array) -> Any:
        rows = cast_to(be, be.take(weight, be.take(support, places)), dtype)
        products = be.sum_last(rows * cast_to(be, hidden, dtype)[:, None, :])
        return [be.put(logits, places, products)]

    size, logits = max(1, tile_size // support.shape[1]), be.full(support.shape, 0, dtype)
    return _Tokens(be, hidden, classes, skipping).fold(over_tokens, (logits,), size)


@primitive(_like_variables)
def support_gradients(
    be: Backend,
    hidden: Array,
    weight: Array,
    classes: Array,
    support: Array,
    d_logits: Array,
    *,
    tile_size: int,
    skipping: int,
    for_hidden: int,
    for_weight: int,
) -> tuple[Array, ...]:
    """Return the gradients of `support_logits`."""
    xp, dtype = be.xp, d_logits.dtype

    def over_tokens(
        places: Array, hidden: Array, _: Array, d_hidden: Array, d_weight: Array
    ) -> Any:
        numbers, cotangents = be.take(support, places), be.take(d_logits, places)[..., None]
        if for_hidden:
            terms = cotangents * cast_to(be, be.take(weight, numbers), dtype)
            d_hidden = be.put(d_hidden, places, xp.sum(terms, axis=1))
        if for_weight:
            terms = cotangents * cast_to(be, hidden, dtype)[:, None, :]
            rows = be.reshape(numbers, (-1,))
            d_weight = be.add_rows(d_weight, rows, be.reshape(terms, (-1, weight.shape[1])))
        return d_hidden, d_weight

    sums = (
        _zeros_if(be, for_hidden, (classes.shape[0], hidden.shape[-1]), dtype),
        _zeros_if(be, for_weight, weight.shape, dtype),
    )
    size = max(1, tile_size // support.shape[1])
    d_hidden, d_weight = _Tokens(be, hidden, classes, skipping).fold(over_tokens, sums, size)
    d_weights = (cast_to(be, d_weight, weight.dtype),) * for_weight
    return (*_as_hidden(be, for_hidden, d_hidden, hidden), *d_weights)
