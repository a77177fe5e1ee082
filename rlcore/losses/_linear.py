"""Token log-probabilities from a language model's hidden states, without its logits."""

from typing import Any

from rlcore_backends import Array, Backend, DType, FirstOrder, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, as_rows
from .._compile import fused
from .._primitives.output_layer import (
    capped_logits,
    layer_gradients,
    layer_statistics,
    support_gradients,
    support_logits,
)
from .._reduce import check_valid
from ._tokens import Scoring, both_cotangents, check_temperature, check_tokens, rule_outputs

# A CPU is quickest while a tile stays in its cache. A GPU needs enough work for each launch.
_TILE_ON_CPU, _TILE_ELSEWHERE = 512, 8192
_LARGEST_CAP = 1e30  # an infinite one would give inf * tanh(0)


def _flags(wanted: tuple[bool, ...]) -> dict[str, int]:
    return dict(zip(("for_hidden", "for_weight", "for_bias"), map(int, wanted), strict=False))


def _forward(be: Backend, *inputs: Array, save: bool, entropy: bool, **tiling: int) -> Any:
    return rule_outputs(be, layer_statistics(be, *inputs, **tiling), save, entropy)


def _backward(
    be: Backend, cotangent: Array, *arrays: Array, wanted: Any, entropy: bool, **tiling: int
) -> Any:
    inputs, saved = arrays[:6], arrays[6:]
    cotangents = both_cotangents(be, cotangent, entropy)
    return layer_gradients(be, *inputs, *cotangents, *saved, **tiling, **_flags(wanted))


def _support_forward(be: Backend, *inputs: Array, save: bool, **tiling: int) -> Any:
    return support_logits(be, *inputs, **tiling)


def _support_backward(
    be: Backend, cotangent: Array, *inputs: Array, wanted: Any, **tiling: int
) -> Any:
    return support_gradients(be, *inputs, cotangent, **tiling, **_flags(wanted))


_scores = FirstOrder(
    "linear_token_log_probs", _forward, _backward, 3, selective=True, kernel_bound=False
)
_candidate_logits = FirstOrder(
    "linear_token_log_probs with support",
    _support_forward,
    _support_backward,
    2,
    selective=True,
    kernel_bound=False,
)


@fused
def _log_probs(
    be: Backend,
    hidden: Array,
    weight: Array,
    bias: Array,
    tokens: Array,
    support: Array,
    valid: Array,
    scale: Array,
    softcap: Array,
    *,
    entropy: bool,
    tile_size: int,
) -> tuple[Array, ...]:
    scoring = Scoring(be, tokens, support, valid, weight.shape[0])
    tiling = {"tile_size": tile_size, "skipping": int(valid is not None)}
    scale, absent = be.reshape(scale, (1,)), be.full((0,), 0, scale.dtype)
    softcap = absent if softcap is None else be.reshape(be.stop_gradient(softcap), (1,))
    if support is None:
        inputs = hidden, weight, absent if bias is None else bias, scoring.classes, scale, softcap
        return scoring.results(_scores(be, *inputs, entropy=entropy, **tiling), entropy)
    candidates = as_rows(be, scoring.candidates)
    logits = _candidate_logits(be, hidden, weight, scoring.classes, candidates, **tiling)
    logits = be.reshape(logits, support.shape)
    if bias is not None:
        logits = logits + be.take(bias, scoring.candidates)
    return scoring.among_candidates(capped_logits(be, logits, softcap), scale, entropy)


def _check_factor(be: Backend, name: str, x: ArrayLike, dtype: DType) -> Array:
    """Return a float array of `be` in its own precision, and anything else in `dtype`."""
    if be.owns(x) and _checks.kind(be, x) == "float":
        return _checks.stored_floats(be, name, x)
    return _checks.array(be, name, x, dtype)


def linear_token_log_probs(
    hidden: ArrayT,
    weight: ArrayLike,
    tokens: ArrayLike,
    *,
    bias: ArrayLike = None,
    valid: ArrayLike = None,
    temperature: ArrayLike = 1.0,
    softcap: ArrayLike = None,
    entropy: bool = False,
    support: ArrayLike = None,
    tile_size: int | None = None,
) -> Any:
    """Return `token_log_probs` of ``hidden @ weight.T + bias``, without storing those logits.

    They are computed a tile at a time, and again in the backward pass. Nothing is shifted:
    ``hidden[b, t]`` scores ``tokens[b, t]``. Both results carry a first derivative in reverse mode
    to `hidden`, `weight` and `bias`. None is computed for an argument that is frozen.

    Parameters
    ----------
    hidden
        Shape ``(..., H)``. In NumPy, CuPy and Torch, a slice such as ``hidden[:, :-1]`` is not
        copied.
    weight, bias
        Shapes ``(V, H)`` and ``(V,)``. Sums are taken in float32 whatever the precision of
        `hidden` and `weight`, and autocast does not lower that precision.
    tokens, valid
        Shape ``(...)``. Where `valid` is False, the token and its hidden state may be anything, the
        results are 0, and the work is skipped.
    temperature, softcap
        Positive scalars, which may be traced. With a `softcap`, the logits become
        ``softcap * tanh(logits / softcap)`` before they are divided by the temperature.
    entropy
        Whether to return the entropy of each token's distribution too.
    support
        Shape ``(..., K)``, as for `token_log_probs`. Only the logits of those classes are computed.
    tile_size
        A tile has at most this many tokens and this many classes. By default 512 on a CPU and
        8,192 elsewhere.

    Returns
    -------
    log_probs
        Shape ``(...)``, in float32 unless an argument is float64.
    entropies
        Of the same shape, in nats. Only with ``entropy=True``.

    Examples
    --------
    >>> hidden, weight = np.ones((2, 3)), np.zeros((4, 3))
    >>> rlcore.losses.linear_token_log_probs(hidden, weight, [3, -100], valid=[1, 0]).round(3)
    array([-1.386,  0.   ])
    """
    be = resolve(hidden, weight, tokens, bias, valid, temperature, softcap, support)
    entropy = _checks.switch("entropy", entropy)
    if tile_size is None:
        tile_size = _TILE_ON_CPU if be.platform in ("cpu", None) else _TILE_ELSEWHERE
    tile_size = _checks.count("tile_size", tile_size)
    dtype = _checks.working_dtype(be, hidden, weight, bias)
    states = _checks.classes("hidden", _check_factor(be, "hidden", hidden, dtype))
    weight = _check_factor(be, "weight", weight, dtype)
    if weight.ndim != 2 or weight.shape[1] != states.shape[-1] or weight.shape[0] == 0:
        raise ValueError(
            f"weight must have shape (V, {states.shape[-1]}), with a row for each class as long as "
            f"the last axis of hidden, got {tuple(weight.shape)}"
        )
    if bias is not None:
        bias = _checks.array(be, "bias", bias, dtype)
        _checks.has_shape("bias", bias, weight.shape[:1], ", one for each row of weight")
    if softcap is not None:
        softcap = _checks.setting(
            be, "softcap", softcap, dtype, 0, _LARGEST_CAP, positive=True, allow_bool=False
        )
    scale = check_temperature(be, temperature, dtype)
    valid = check_valid(be, valid, states.shape[:-1])
    tokens, support = check_tokens(
        be, tokens, support, valid, (*states.shape[:-1], weight.shape[0])
    )
    arrays = states, weight, bias, tokens, support, valid, scale, softcap
    results = _log_probs(be, *arrays, entropy=entropy, tile_size=tile_size)
    return results if entropy else results[0]
