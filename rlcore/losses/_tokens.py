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
from .._reduce import read_valid


def _forward(be: Backend, rows: Array, classes: Array, scale: Array, *, save: bool) -> Any:
    picked, _, shifts, masses = gather_scores(be, rows, classes, scale, column=0, normalize=1)
    return (picked, shifts, masses) if save else (picked,)


def _backward(
    be: Backend, cotangent: Array, rows: Array, classes: Array, scale: Array, *saved: Array
) -> Any:
    unused = be.xp.zeros_like(cotangent)
    return scatter_scores(
        be, rows, classes, scale, cotangent, unused, *saved, column=0, normalize=1
    )


_picked_log_probs = FirstOrder("token_log_probs", _forward, _backward)


def _read(
    be: Backend, logits: ArrayLike, valid: ArrayLike, temperature: ArrayLike
) -> tuple[Array, ...]:
    logits = _checks.classes("logits", _checks.stored_floats(be, "logits", logits))
    temperature = _checks.setting(
        be, "temperature", temperature, widened(be, logits.dtype), positive=True, allow_bool=False
    )
    with be.scope():  # an infinite scale would turn the peak's difference of 0 into NaN
        coldest = float(be.xp.finfo(temperature.dtype).smallest_normal)
        scale = 1 / clamp(be, be.stop_gradient(temperature), coldest)
    return logits, read_valid(be, valid, logits.shape[:-1]), scale


@fused
def _log_probs(be: Backend, logits: Array, tokens: Array, valid: Array, scale: Array) -> Array:
    xp = be.xp
    inside = (tokens >= 0) & (tokens < logits.shape[-1])
    classes = xp.astype(
        xp.where(inside if valid is None else inside & valid, tokens, SKIP_ROW), xp.int32
    )
    picked = _picked_log_probs(
        be, as_rows(be, logits), xp.reshape(classes, (-1,)), xp.reshape(scale, (1,))
    )
    return xp.where(
        inside if valid is None else inside | ~valid, xp.reshape(picked, tokens.shape), math.nan
    )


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

    Examples
    --------
    >>> rlcore.losses.token_log_probs(np.zeros((2, 4)), [3, -100], valid=[True, False]).round(3)
    array([-1.386,  0.   ])
    """
    be = resolve(logits, tokens, valid, temperature)
    scores, valid, scale = _read(be, logits, valid, temperature)
    tokens = _checks.has_shape("tokens", _checks.integers(be, "tokens", tokens), scores.shape[:-1])
    return _log_probs(
        be, scores, _checks.indices(be, "tokens", tokens, scores.shape[-1], valid), valid, scale
    )


@fused
def _entropy(be: Backend, logits: Array, valid: Array, scale: Array) -> Array:
    xp, shape = be.xp, logits.shape[:-1]
    scales = xp.broadcast_to(scale, shape) if valid is None else xp.where(valid, scale, 0.0)
    return xp.reshape(logit_entropy(be, as_rows(be, logits), xp.reshape(scales, (-1,)))[0], shape)


def token_entropy(
    logits: ArrayT, *, valid: ArrayLike = None, temperature: ArrayLike = 1.0
) -> ArrayT:
    """Return the entropy of ``softmax(logits / temperature)``, and 0 where not valid.

    Shapes are as for `token_log_probs`. Only `logits` carries gradient.

    Examples
    --------
    >>> rlcore.losses.token_entropy(np.zeros((2, 4)), valid=[True, False]).round(3)
    array([1.386, 0.   ])
    """
    be = resolve(logits, valid, temperature)
    return _entropy(be, *_read(be, logits, valid, temperature))
