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


def _gradient_options(wanted: tuple[bool, ...]) -> dict[str, int]:
    """Return the options that tell a primitive which gradients to compute."""
    return dict(zip(("for_hidden", "for_weight", "for_bias"), map(int, wanted), strict=False))


def _forward(be: Backend, *inputs: Array, save: bool, entropy: bool, **tiling: int) -> Any:
    return rule_outputs(be, layer_statistics(be, *inputs, **tiling), save, entropy)


def _backward(
    be: Backend, cotangent: Array, *arrays: Array, wanted: Any, entropy: bool, **tiling: int
) -> Any:
    inputs, saved = arrays[:6], arrays[6:]  # hidden, weight, bias, classes, scale and softcap
    cotangents = both_cotangents(be, cotangent, entropy)
    return layer_gradients(be, *inputs, *cotangents, *saved, **tiling, **_gradient_options(wanted))


def _support_forward(be: Backend, *inputs: Array, save: bool, **tiling: int) -> Any:
    return support_logits(be, *inputs, **tiling)


def _support_backward(
    be: Backend, cotangent: Array, *inputs: Array, wanted: Any, **tiling: int
) -> Any:
    return support_gradients(be, *inputs, cotangent, **tiling, **_gradient_options(wanted))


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
    # The primitives take an empty array for a bias or a softcap that is not given.
    scale, empty = be.reshape(scale, (1,)), be.full((0,), 0, scale.dtype)
    softcap = empty if softcap is None else be.reshape(be.stop_gradient(softcap), (1,))
    if support is None:
        inputs = hidden, weight, empty if bias is None else bias, scoring.classes, scale, softcap
        return scoring.results(_scores(be, *inputs, entropy=entropy, **tiling), entropy)
    candidates = as_rows(be, scoring.candidates)
    logits = _candidate_logits(be, hidden, weight, scoring.classes, candidates, **tiling)
    logits = be.reshape(logits, support.shape)
    if bias is not None:
        logits = logits + be.take(bias, scoring.candidates)
    return scoring.among_candidates(capped_logits(be, logits, softcap), scale, entropy)


def _check_operand(be: Backend, name: str, x: ArrayLike, dtype: DType) -> Array:
    """Return `hidden` or `weight`. A float array of `be` is not cast, as that would copy it."""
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
    """Return the log-probability of each token from hidden states, without storing the logits.

    For each position::

        logits = hidden @ weight.T + bias
        log_prob = log_softmax(logits / temperature)[token]

    The logits are computed a tile at a time, and again in the backward pass. That takes four matrix
    products where plain code takes three, but the memory is only a few tiles and the gradients.

    Nothing is shifted: ``hidden[b, t]`` scores ``tokens[b, t]``. For a causal model, pass
    ``hidden[:, :-1]`` and ``tokens[:, 1:]``. NumPy, CuPy and Torch do not copy such a slice.

    Gradients: both results carry gradient to `hidden`, `weight` and `bias`, and not to
    `temperature` or `softcap`. A frozen `weight` saves one matrix product. Forward mode and second
    derivatives raise an error.

    Parameters
    ----------
    hidden : array (..., H)
        The `H` features that the model's output layer takes, after its last normalisation.
    weight : array (V, H)
        The output matrix, with a row for each of the `V` tokens of the vocabulary, as Torch stores
        it. Transpose a Flax kernel, and gather a sharded matrix first. Logits and sums are float32
        or wider, and autocast changes nothing. For a GPU's fastest products, pass both `hidden` and
        `weight` in bfloat16. The logits' gradient is then rounded to bfloat16 before its products.
    tokens : int array (...)
        A valid token must lie in ``[0, V)``. One that does not raises a ValueError, or gives NaN if
        it is traced or on a GPU. So a label such as -100 must be left out with `valid`.
    bias : array (V,), default None
        The output layer's bias, if it has one.
    valid : bool array (...), default None
        The tokens to score, or None for all. Elsewhere the token and its hidden state may be
        anything. NumPy, CuPy and Torch spend no work on those, under `torch.compile` too. On a GPU,
        counting them synchronises with the host once in each pass, and a CUDA graph scores them all
        instead. JAX skips whole tiles of them, except under `vmap`.
    temperature : float, default 1.0
        The one that the tokens were sampled at. It is positive, and may be traced.
    softcap : float, default None
        If given, the logits become ``softcap * tanh(logits / softcap)`` before they are divided by
        the temperature. It is positive, and may be traced.
    entropy : bool, default False
        Whether to return the entropy of each position's distribution too.
    support : int array (..., K), default None
        The `K` classes that a top-k or top-p sampler could choose from, in any order, padded with
        -1. Only their logits are computed, the softmax is over those alone, and a repeated one
        counts once. A token that is not among them gives -inf, so leave it out with `valid`. The
        gradient of `weight` is then summed in a whole float32 matrix, on a GPU with atomics, so its
        last bits can vary there.
    tile_size : int, default None
        A tile has at most this many tokens and this many classes. None means 512 on a CPU and 8,192
        elsewhere.

    Returns
    -------
    log_probs : array (...)
        0 where not valid. In float32, unless `hidden`, `weight` or `bias` is float64.
    entropies : array (...)
        In nats, and 0 where not valid. Only with ``entropy=True``, which makes the result a pair.

    Examples
    --------
    The last two tokens of each sequence are a completion, and the first two its prompt:

    >>> rng = np.random.default_rng(0)
    >>> hidden, weight = rng.normal(size=(2, 4, 8)), rng.normal(size=(100, 8))
    >>> tokens, valid = rng.integers(100, size=(2, 4)), np.array([[False, True, True]] * 2)
    >>> log_probs = rlcore.losses.linear_token_log_probs(
    ...     hidden[:, :-1], weight, tokens[:, 1:], valid=valid
    ... )
    >>> logits = hidden[:, :-1] @ weight.T
    >>> np.allclose(log_probs, rlcore.losses.token_log_probs(logits, tokens[:, 1:], valid=valid))
    True
    """
    be = resolve(hidden, weight, tokens, bias, valid, temperature, softcap, support)
    entropy = _checks.switch("entropy", entropy)
    if tile_size is None:
        tile_size = _TILE_ON_CPU if be.platform in ("cpu", None) else _TILE_ELSEWHERE
    tile_size = _checks.count("tile_size", tile_size)
    dtype = _checks.working_dtype(be, hidden, weight, bias)
    states = _checks.classes("hidden", _check_operand(be, "hidden", hidden, dtype))
    weight = _check_operand(be, "weight", weight, dtype)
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
