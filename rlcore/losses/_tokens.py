"""Statistics of a language model's logits, with no temporary of their size."""

import math
from typing import Any

from rlcore_backends import Array, Backend, FirstOrder, resolve
from rlcore_kernels.shared import SKIP_ROW

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, as_rows, clamp, widened
from .._compile import fused
from .._primitives.scores import gather_scores, scatter_scores
from .._primitives.softmax import logit_entropy
from .._reduce import check_valid

_HOTTEST = 2.0**100  # a temperature that is as good as infinite

# The score primitives also handle one fixed column, which is a transducer's blank. Tokens have no
# use for it, so its score is dropped and its cotangent is 0.


def _forward(be: Backend, logits: Array, tokens: Array, scale: Array, *, save: bool) -> Any:
    log_probs, _, _, peaks, masses = gather_scores(
        be, logits, tokens, scale, column=0, columns=1, tail=0, normalize=1
    )
    return (log_probs, peaks, masses) if save else (log_probs,)


def _backward(
    be: Backend,
    cotangent: Array,
    logits: Array,
    tokens: Array,
    scale: Array,
    peaks: Array,
    masses: Array,
) -> Any:
    d_column = be.xp.zeros_like(cotangent)[None, :]
    cotangents = cotangent, d_column, d_column[:0, :]
    return scatter_scores(
        be, logits, tokens, scale, *cotangents, peaks, masses, column=0, normalize=1
    )


_picked_log_probs = FirstOrder("token_log_probs", _forward, _backward)


def _check_logits(
    be: Backend, logits: ArrayLike, valid: ArrayLike, temperature: ArrayLike
) -> tuple[Array, Array, Array]:
    """Return the logits in their own precision, `valid`, and the scale ``1 / temperature``."""
    logits = _checks.classes("logits", _checks.stored_floats(be, "logits", logits))
    temperature = _checks.setting(
        be, "temperature", temperature, widened(be, logits.dtype), positive=True, allow_bool=False
    )
    with be.scope():  # a scale of inf times a difference of 0 would be NaN, as would 0 times -inf
        coldest = float(be.xp.finfo(temperature.dtype).smallest_normal)
        scale = 1 / clamp(be, be.stop_gradient(temperature), coldest, _HOTTEST)
    return logits, check_valid(be, valid, logits.shape[:-1]), scale


@fused
def _log_probs(be: Backend, logits: Array, tokens: Array, valid: Array, scale: Array) -> Array:
    xp = be.xp
    in_range = (tokens >= 0) & (tokens < logits.shape[-1])
    scored = in_range if valid is None else in_range & valid
    classes = xp.astype(xp.where(scored, tokens, SKIP_ROW), xp.int32)
    log_probs = _picked_log_probs(
        be, as_rows(be, logits), xp.reshape(classes, (-1,)), xp.reshape(scale, (1,))
    )
    # A traced token cannot be checked, so a valid one that is out of range gives NaN.
    acceptable = in_range if valid is None else in_range | ~valid
    return xp.where(acceptable, xp.reshape(log_probs, tokens.shape), math.nan)


def token_log_probs(
    logits: ArrayT, tokens: ArrayLike, *, valid: ArrayLike = None, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Return ``log_softmax(logits / temperature)[tokens]``, and 0 for tokens that are not valid.

    Nothing is shifted: ``logits[b, t]`` scores ``tokens[b, t]``. Shift the tokens rather than
    slicing the logits, which would have to be copied. Only `logits` carries gradient, and only a
    first derivative in reverse mode.

    Parameters
    ----------
    logits
        Shape ``(..., V)``, in any float precision.
    tokens, valid
        Shape ``(...)``. Where `valid` is False, the token and its logits may be anything.

    Returns
    -------
    log_probs
        Shape ``(...)``, in float32 unless the logits are float64.

    Examples
    --------
    >>> rlcore.losses.token_log_probs(np.zeros((2, 4)), [3, -100], valid=[True, False]).round(3)
    array([-1.386,  0.   ])
    """
    be = resolve(logits, tokens, valid, temperature)
    scores, valid, scale = _check_logits(be, logits, valid, temperature)
    tokens = _checks.broadcast(
        be, "tokens", _checks.integers(be, "tokens", tokens), scores.shape[:-1]
    )
    tokens = _checks.indices(be, "tokens", tokens, scores.shape[-1], valid)
    return _log_probs(be, scores, tokens, valid, scale)


@fused
def _entropy(be: Backend, logits: Array, valid: Array, scale: Array) -> Array:
    xp = be.xp
    batch = logits.shape[:-1]
    # A scale of 0 tells the primitive to skip the row.
    scales = xp.broadcast_to(scale, batch) if valid is None else xp.where(valid, scale, 0.0)
    (entropies,) = logit_entropy(be, as_rows(be, logits), xp.reshape(scales, (-1,)))
    return xp.reshape(entropies, batch)


def token_entropy(
    logits: ArrayT, *, valid: ArrayLike = None, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Return the entropy of ``softmax(logits / temperature)``, and 0 where not valid.

    Parameters
    ----------
    logits
        Shape ``(..., V)``, in any float precision. Only they carry gradient.
    valid
        Shape ``(...)``. Where it is False, the logits may be anything.
    temperature
        A positive scalar, which may be traced.

    Returns
    -------
    entropy
        Shape ``(...)``, in nats.

    Examples
    --------
    >>> rlcore.losses.token_entropy(np.zeros((2, 4)), valid=[True, False]).round(3)
    array([1.386, 0.   ])
    """
    be = resolve(logits, valid, temperature)
    logits, valid, scale = _check_logits(be, logits, valid, temperature)
    return _entropy(be, logits, valid, scale)
