"""Log-probabilities and entropies from a language model's logits, without copying the logits."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, DType, FirstOrder, Shape, resolve
from rlcore_kernels.shared import NO_CLASS, SKIP_ROW

from .. import _checks
from .._array_ops import (
    ArrayLike,
    ArrayT,
    cast_to,
    clamp,
    optional_arg,
    rows_in_place,
    widened,
)
from .._compile import fused
from .._primitives.softmax import logit_entropy
from .._primitives.tokens import token_gradient, token_statistics
from .._reduce import check_valid, zero_invalid

_MAX_TEMPERATURE = 2.0**100  # any softmax is uniform by then, and the reciprocal is still above 0


def rule_outputs(be: Backend, statistics: Any, save: bool, entropy: bool) -> Any:
    """Return what the forward pass of a `FirstOrder` rule must, given the `token_statistics`.

    A rule has a single result, so with `entropy` the log-probabilities and entropies are stacked.
    With `save`, the statistics that the backward pass needs follow the result.
    """
    log_probs, *saved = statistics
    result = be.xp.stack([log_probs, saved[0]]) if entropy else log_probs
    return (result, *saved) if save else (result,)


def both_cotangents(be: Backend, cotangent: Array, entropy: bool) -> tuple[Array, ...]:
    """Split the cotangent of a rule's result into those of log-probabilities and entropies."""
    return be.unstack(cotangent) if entropy else (cotangent, be.xp.zeros_like(cotangent))


def _forward(
    be: Backend, logits: Array, classes: Array, scale: Array, *, save: bool, entropy: bool
) -> Any:
    matrix, rows = rows_in_place(be, logits)
    statistics = token_statistics(be, matrix, classes, scale, *optional_arg(rows))
    return rule_outputs(be, statistics, save, entropy)


def _backward(
    be: Backend,
    cotangent: Array,
    logits: Array,
    classes: Array,
    scale: Array,
    *saved: Array,
    entropy: bool,
) -> Any:
    matrix, rows = rows_in_place(be, logits)
    per_token = *both_cotangents(be, cotangent, entropy), *saved, *optional_arg(rows)
    (gradient,) = token_gradient(be, matrix, classes, scale, *per_token)
    return (be.reshape(gradient, logits.shape),)


_scores = FirstOrder("token_log_probs", _forward, _backward)


def check_temperature(be: Backend, temperature: ArrayLike, dtype: DType) -> Array:
    """Return the scale ``1 / temperature``."""
    temperature = _checks.setting(
        be, "temperature", temperature, dtype, positive=True, allow_bool=False
    )
    with be.scope():  # a scale of inf times a difference of 0 would be NaN, as would 0 times -inf
        lowest = float(be.xp.finfo(temperature.dtype).smallest_normal)
        return 1 / clamp(be, be.stop_gradient(temperature), lowest, _MAX_TEMPERATURE)


def _check_logits(
    be: Backend, logits: ArrayLike, valid: ArrayLike, temperature: ArrayLike
) -> tuple[Array, Array, Array]:
    """Return the logits in their own precision, `valid`, and the scale."""
    logits = _checks.classes("logits", _checks.stored_floats(be, "logits", logits))
    scale = check_temperature(be, temperature, widened(be, logits.dtype))
    return logits, check_valid(be, valid, logits.shape[:-1]), scale


def check_tokens(
    be: Backend, tokens: ArrayLike, support: ArrayLike, valid: Array, shape: Shape
) -> tuple[Array, Array]:
    """Return `tokens` and `support` as indices into logits of this `shape`."""
    *batch, vocabulary = shape
    tokens = _checks.broadcast(be, "tokens", _checks.integers(be, "tokens", tokens), tuple(batch))
    tokens = _checks.indices(be, "tokens", tokens, vocabulary, valid)
    if support is None:
        return tokens, None
    if _checks.kind(*_checks.array_without_moving(be, "support", support)) == "bool":
        raise TypeError("support must list the classes that were kept, got a boolean mask")
    support = _checks.classes("support", _checks.integers(be, "support", support))
    support = _checks.broadcast(be, "support", support, (*batch, support.shape[-1]))
    known, known_valid = be.known(support), True if valid is None else be.known(valid)
    if known is not None and known_valid is not None:
        good = (known < vocabulary) | ~np.asarray(known_valid)[..., None]
        _checks.require("support", known, good, f"below {vocabulary}, or -1 for padding")
    return tokens, be.asarray(support, be.index)


class Scoring:
    """Flattens the tokens for the kernels, and gives the kernels' results the tokens' shape again.

    Attributes
    ----------
    is_scored
        True for the tokens that are valid and in the vocabulary.
    classes
        The flattened tokens as int32, with `SKIP_ROW` for those that are not scored.
    candidates, is_candidate
        Only with a support, and of its shape ``(..., K)``: the sorted classes whose logits are
        needed, and flags that are False for padding and duplicates, whose class is set to 0.
    """

    def __init__(
        self, be: Backend, tokens: Array, support: Array, valid: Array, vocabulary: int
    ) -> None:
        xp, self.be, self.tokens = be.xp, be, tokens
        in_range = (tokens >= 0) & (tokens < vocabulary)
        if support is not None:
            in_range = in_range & xp.all(support < vocabulary, axis=-1)
            # Samplers often list the chosen token twice. Sorting puts duplicates side by side.
            support = xp.sort(support, axis=-1)
            before = xp.concat([xp.full_like(support[..., :1], -1), support[..., :-1]], axis=-1)
            self.is_candidate = (support >= 0) & (support < vocabulary) & (support != before)
            self.candidates = xp.where(self.is_candidate, support, 0)
        self.is_scored = in_range if valid is None else in_range & valid
        self.in_range_or_ignored = in_range if valid is None else in_range | ~valid
        self.classes = self._as_classes(tokens)

    def _as_classes(self, columns: Array) -> Array:
        xp = self.be.xp
        return xp.reshape(xp.astype(xp.where(self.is_scored, columns, SKIP_ROW), xp.int32), (-1,))

    def results(self, scores: Array, entropy: bool) -> tuple[Array, ...]:
        """Return the log-probabilities, and with `entropy` the entropies, in the tokens' shape."""
        xp, parts = self.be.xp, self.be.unstack(scores) if entropy else (scores,)
        # Traced tokens cannot be checked, so a valid one that is out of range gives NaN.
        shaped = [xp.reshape(x, self.tokens.shape) for x in parts]
        return tuple(xp.where(self.in_range_or_ignored, x, math.nan) for x in shaped)

    def among_candidates(self, logits: Array, scale: Array, entropy: bool) -> tuple[Array, ...]:
        """Return the `results`, given the logits of the `candidates`."""
        be, xp = self.be, self.be.xp
        is_token = self.is_candidate & (self.candidates == self.tokens[..., None])
        is_listed = xp.any(is_token, axis=-1)
        columns = xp.where(is_listed, xp.argmax(xp.astype(is_token, xp.int8), axis=-1), NO_CLASS)
        logits = xp.where(self.is_candidate, cast_to(be, logits, scale.dtype), -math.inf)
        scores = _scores(be, logits, self._as_classes(columns), scale, entropy=entropy)
        log_probs, *entropies = self.results(scores, entropy)
        return xp.where(self.is_scored & ~is_listed, -math.inf, log_probs), *entropies


@fused
def _log_probs(
    be: Backend, logits: Array, tokens: Array, support: Array, valid: Array, scale: Array
) -> Array:
    scoring = Scoring(be, tokens, support, valid, logits.shape[-1])
    scale = be.reshape(scale, (1,))
    if support is not None:
        logits = be.take_along(logits, scoring.candidates, -1)
        return scoring.among_candidates(logits, scale, False)[0]
    return scoring.results(_scores(be, logits, scoring.classes, scale, entropy=False), False)[0]


def token_log_probs(
    logits: ArrayT,
    tokens: ArrayLike,
    *,
    valid: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    support: ArrayLike = None,
) -> ArrayT:
    """Return the log-probability of each token, from a language model's logits.

    For each position::

        log_prob = log_softmax(logits / temperature)[token]

    Nothing is shifted: ``logits[b, t]`` scores ``tokens[b, t]``. For a causal model, pass
    ``logits[:, :-1]`` and ``tokens[:, 1:]``. Eager NumPy, CuPy and Torch do not copy such a slice.
    The only new array of the logits' size is their gradient. To do without the logits as well, use
    `linear_token_log_probs`.

    Gradients: only `logits` carries gradient, not `temperature`. Forward mode and second
    derivatives raise an error.

    Parameters
    ----------
    logits : array (..., V)
        In any float precision. `V` is the size of the vocabulary.
    tokens : int array (...)
        A valid token must lie in ``[0, V)``. One that does not raises a ValueError, or gives NaN if
        it is traced or on a GPU. So a label such as -100 must be left out with `valid`.
    valid : bool array (...), default None
        The tokens to score, or None for all. Elsewhere the token and its logits may be anything.
    temperature : float, default 1.0
        The one that the tokens were sampled at. It is positive, and may be traced.
    support : int array (..., K), default None
        The `K` classes that a top-k or top-p sampler could choose from, in any order, padded with
        -1. The softmax is over those alone, and a repeated one counts once. A token that is not
        among them gives -inf, so leave it out with `valid`.

    Returns
    -------
    log_probs : array (...)
        0 where not valid. In float32, unless the logits are float64.

    Examples
    --------
    Each position predicts the next token, and the last token is padding:

    >>> logits = np.log([[[0.2, 0.8], [0.6, 0.4], [0.5, 0.5], [0.5, 0.5]]])
    >>> tokens = np.array([[0, 1, 0, -100]])
    >>> valid = tokens[:, 1:] != -100
    >>> rlcore.losses.token_log_probs(logits[:, :-1], tokens[:, 1:], valid=valid).round(3)
    array([[-0.223, -0.511,  0.   ]])
    """
    be = resolve(logits, tokens, valid, temperature, support)
    scores, valid, scale = _check_logits(be, logits, valid, temperature)
    tokens, support = check_tokens(be, tokens, support, valid, scores.shape)
    return _log_probs(be, scores, tokens, support, valid, scale)


@fused
def _entropy(be: Backend, logits: Array, valid: Array, scale: Array) -> Array:
    xp = be.xp
    batch, (matrix, rows) = logits.shape[:-1], rows_in_place(be, logits)
    # A scale of 0 tells the primitive to skip the row.
    scales = xp.reshape(zero_invalid(be, valid, xp.broadcast_to(scale, batch)), (-1,))
    if rows is not None:
        scales = be.put(be.full(matrix.shape[:1], 0, scale.dtype), rows, scales)
    (entropies,) = logit_entropy(be, matrix, scales)
    return xp.reshape(entropies if rows is None else be.take(entropies, rows), batch)


def token_entropy(
    logits: ArrayT, *, valid: ArrayLike = None, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Return the entropy of each position's distribution, from a language model's logits.

    For each position::

        p = softmax(logits / temperature)
        entropy = -sum(p * log(p))

    Gradients: only `logits` carries gradient, not `temperature`. A slice such as ``logits[:, :-1]``
    is copied if it needs a gradient. Under JAX, `torch.func` or `torch.compile`, the backward pass
    makes temporary arrays of the logits' size, so that it can be differentiated again.
    `linear_token_log_probs` with ``entropy=True`` makes none.

    Parameters
    ----------
    logits : array (..., V)
        In any float precision. `V` is the size of the vocabulary. -inf rules a class out.
    valid : bool array (...), default None
        The positions that count, or None for all. Elsewhere the logits may be anything.
    temperature : float, default 1.0
        Positive. It may be traced.

    Returns
    -------
    entropy : array (...)
        In nats, and 0 where not valid. In float32, unless the logits are float64.

    Examples
    --------
    >>> logits = np.array([[0.0, 0.0, 0.0], [5.0, 0.0, -np.inf], [np.nan] * 3])
    >>> rlcore.losses.token_entropy(logits, valid=[True, True, False]).round(3)
    array([1.099, 0.04 , 0.   ])
    """
    be = resolve(logits, valid, temperature)
    logits, valid, scale = _check_logits(be, logits, valid, temperature)
    return _entropy(be, logits, valid, scale)
