"""Token log-probabilities from hidden states, from slices, and within a support."""

import tracemalloc

import jax
import numpy as np
import pytest
import torch

from rlcore import losses
from rlcore_backends import resolve
from support import assert_close, assert_equal, dtype_name, host
from table.language_models import layer_statistics, token_statistics

differentiable = pytest.mark.only("torch", "jax")
linear = losses.linear_token_log_probs


def make_layer(batch=(3, 7), width=5, vocabulary=23):
    rng = np.random.default_rng(0)
    return {
        "hidden": rng.integers(-8, 8, (*batch, width)) / 8,
        "weight": rng.integers(-8, 8, (vocabulary, width)) / 8,
        "bias": rng.integers(-8, 8, vocabulary) / 8,
        "tokens": rng.integers(vocabulary, size=batch),
        "valid": rng.random(batch) < 0.6,
    }


def with_support(layer, size=4):
    shape, vocabulary = layer["tokens"].shape, len(layer["weight"])
    others = np.random.default_rng(1).integers(-1, vocabulary, (*shape, size - 1))
    return layer | {"support": np.concatenate([others, layer["tokens"][..., None]], -1)}


def plain_gradient(layer, name, upstream, softcap):
    """Return a gradient through Torch's own operations, in float64."""
    arrays = {key: torch.tensor(x) for key, x in layer.items()}
    logits = arrays["hidden"].requires_grad_() @ arrays["weight"].requires_grad_().T
    logits = softcap * ((logits + arrays["bias"].requires_grad_()) / softcap).tanh()
    if "support" in layer:
        is_listed = (arrays["support"][..., None] == torch.arange(logits.shape[-1])).any(-2)
        logits = logits.where(is_listed, -1e9)
    policy = torch.distributions.Categorical(logits=logits)
    results = torch.stack([policy.log_prob(arrays["tokens"]), policy.entropy()]) * arrays["valid"]
    return torch.autograd.grad(results, arrays[name], torch.tensor(upstream))[0]


@differentiable
def test_each_token_has_its_own_upstream_gradient(lib):
    hidden, upstream = lib(([[1.0, 0], [0, 2]], [0.0, 3]))
    gradient = lib.grad(lambda weight: linear(hidden, weight, [0, 1]) * upstream)
    assert_close(gradient(lib(np.zeros((2, 2)))), np.array([[0, -3], [0, 3]]))


@pytest.mark.parametrize("tile_size", [2, 7, 23, None])
@pytest.mark.parametrize("supported", [False, True])
def test_tiles_of_any_size_agree_with_the_whole_layer(lib, tile_size, supported):
    layer = with_support(make_layer()) if supported else make_layer()
    expected, native = layer_statistics(**layer, softcap=2.0), lib(layer)
    options = {"softcap": 2.0, "entropy": True, "tile_size": tile_size}
    assert_close(linear(**native, **options), expected)
    if not lib.differentiates or tile_size in (2, 23):
        return
    upstream = np.random.default_rng(2).normal(size=(2, 3, 7))
    for name in ("hidden", "weight", "bias"):

        def total(x, name=name):
            log_probs, entropies = linear(**native | {name: x}, **options)
            return log_probs * lib(upstream[0]) + entropies * lib(upstream[1])

        assert_close(lib.grad(total)(native[name]), plain_gradient(layer, name, upstream, 2.0))


def test_a_bias_of_minus_infinity_masks_whole_tiles(lib):
    layer = make_layer()
    layer["bias"][:9] = layer["bias"][16:] = -np.inf
    assert_close(linear(**lib(layer), entropy=True, tile_size=4), layer_statistics(**layer))
    if lib.differentiates:
        native = lib(layer)
        entropy = lib.grad(lambda x: linear(**native | {"weight": x}, entropy=True, tile_size=4)[1])
        gradient = host(entropy(native["weight"]))
        assert np.isfinite(gradient).all()
        assert_equal(gradient.any(1), layer["bias"] > -np.inf)


@differentiable
@pytest.mark.parametrize("supported", [False, True])
@pytest.mark.parametrize("none_valid", [False, True])
def test_nan_in_padding_reaches_no_parameter(lib, supported, none_valid):
    layer = with_support(make_layer()) if supported else make_layer()
    layer["valid"] &= not none_valid
    spoilt = lib(layer | {"hidden": np.where(layer["valid"][..., None], layer["hidden"], np.nan)})
    for name in ("weight", "bias"):
        score = lib.grad(lambda x, k=name: linear(**spoilt | {k: x}, softcap=2.0, tile_size=8))
        upstream = np.stack([np.ones((3, 7)), np.zeros((3, 7))])
        assert_close(score(spoilt[name]), plain_gradient(layer, name, upstream, 2.0))


@pytest.mark.parametrize("batch", [(), (0,), (2, 0)])
def test_one_token_or_none(lib, batch):
    layer = make_layer(batch) | {"valid": np.ones(batch, bool)}
    for arguments in (layer, with_support(layer)):
        assert_close(linear(**lib(arguments), entropy=True), layer_statistics(**arguments))


@differentiable
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("support", [None, [[0, 1]]])
def test_half_precision_gradients_add_up_in_float32(lib, half, support):
    """Each token adds 2**-13 to a sum that reaches 1/2. Half precision would stall far below."""
    hidden, tokens = lib(np.full((4096, 1), 2.0**-12), half), np.zeros(4096, int)
    score = lib.grad(lambda x: linear(hidden, x, tokens, support=support, tile_size=12))
    gradient = score(lib(np.zeros((2, 1)), half))
    assert dtype_name(gradient) == half
    assert_equal(gradient, np.array([[0.5], [-0.5]]))


@pytest.mark.only("numpy", "torch", "jax")
def test_logits_are_not_rounded_to_half_precision(lib):
    for half in lib.halves:
        hidden, weight = lib(([[64.0, 1]], [[64.0, 0], [64, 1]]), half)
        assert_close(linear(hidden, weight, [0]), -np.log([1 + np.e]))
        assert_close(linear(hidden, lib(host(weight)), [0]), -np.log([1 + np.e]))


@pytest.mark.only("torch")
def test_autocast_changes_no_gradient(lib):
    layer = lib(make_layer())
    gradient = lib.grad(lambda x: linear(**layer | {"weight": x}, tile_size=8))
    with torch.autocast(lib.device or "cpu", torch.bfloat16):
        within = gradient(layer["weight"])
    assert_equal(within, gradient(layer["weight"]))


@pytest.mark.only("torch", kernels=False)
def test_an_accelerator_multiplies_bfloat16_without_widening_it(lib):
    hidden, weight = (torch.empty(n, 4, dtype=torch.bfloat16, device="meta") for n in (6, 9))
    factors = []

    class Products(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator.overloadpacket is torch.ops.aten.mm:
                factors.append((args[0].dtype, args[1].dtype, result.dtype))
            return result

    with Products():
        linear(hidden.requires_grad_(), weight.requires_grad_(), [0] * 6).sum().backward()
    assert factors == [(torch.bfloat16, torch.bfloat16, torch.float32)] * 4


@pytest.mark.only("torch", "jax", kernels=True)
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("trained", "products"), [("hidden", 3), ("weight", 3), ("bias", 2)])
@pytest.mark.costly
def test_no_product_is_spent_on_what_is_frozen_or_not_valid(
    lib, monkeypatch, trained, products, compiled
):
    layer = make_layer(width=6, vocabulary=29)
    native, sizes = lib(layer), []
    adapter = type(resolve(native["hidden"]))
    multiply = adapter.layer_matmul

    def counted(be, a, b):
        sizes.append(a.shape[0] * a.shape[1] * b.shape[1])
        return multiply(be, a, b)

    def score(x):
        return linear(**native | {trained: x})

    monkeypatch.setattr(adapter, "layer_matmul", counted)
    jax.clear_caches()
    lib.grad(lib.compile(score) if compiled else score)(native[trained])
    if lib.name == "torch":
        assert sizes == [layer["valid"].sum() * 6 * 29] * products
    else:  # JAX also traces the forward pass that needs no gradient
        assert len(sizes) == products + 1


@pytest.mark.only("jax", kernels=True)
@pytest.mark.on_host
def test_a_compiled_gradient_holds_only_tiles(lib):
    def temporaries(tokens):
        shapes = [jax.ShapeDtypeStruct((n, 64), "float32") for n in (tokens, 50_000)]
        total = jax.grad(lambda *x: linear(*x, np.zeros(tokens, int)).sum(), (0, 1))
        return jax.jit(total).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(8192) < 8 * 512 * 512 * 4


def peak_bytes(function):
    function()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.only("numpy", kernels=True)
@pytest.mark.on_host
def test_slices_are_not_copied(lib):
    x, tokens = np.zeros((4, 65, 4096), np.float32)[:, :-1], np.zeros((4, 64), int)
    for call in (
        lambda: losses.token_log_probs(x, tokens),
        lambda: losses.token_entropy(x),
        lambda: linear(x, x[0, :2], tokens, tile_size=8),
    ):
        assert peak_bytes(call) < x.nbytes / 8


@pytest.mark.only("torch", kernels=True)
@pytest.mark.on_host
def test_a_slice_of_a_tensor_costs_only_its_gradient(lib):
    logits = torch.zeros(4, 65, 4096, requires_grad=True)[:, 32:-1]
    gradient = lib.grad(lambda x: losses.token_log_probs(x, np.zeros((4, 32), int)))
    assert 1 < peak_bytes(lambda: gradient(logits)) / logits.nbytes < 1.1


SLICES = {
    "shifted": lambda x: x[:, :-1, :],
    "inner": lambda x: x[1:, 2:5, :],
    "last": lambda x: x[:, -1, :],
    "stepped": lambda x: x[::2, ::3, :],
    "time first": lambda x: x.swapaxes(0, 1),
    "fewer classes": lambda x: x[:, :, :-1],
}


@pytest.mark.only("numpy", "torch", kernels=True)
@pytest.mark.parametrize("sliced", SLICES.values(), ids=SLICES)
def test_slices_give_what_their_copies_give(lib, sliced):
    rng = np.random.default_rng(0)
    whole = rng.integers(-16, 16, (3, 7, 21)) / 8
    shape = sliced(whole).shape
    tokens, valid = rng.integers(9, size=shape[:-1]), rng.random(shape[:-1]) < 0.7
    weight = rng.normal(size=(9, shape[-1]))
    for dtype in ("float32", lib.halves[-1]):
        view, copy = sliced(lib(whole, dtype)), lib(sliced(whole).copy(), dtype)
        for function in (
            lambda x: losses.token_log_probs(x, tokens, valid=valid),
            lambda x: losses.token_entropy(x, valid=valid),
            lambda x: linear(x, lib(weight), tokens, valid=valid, tile_size=4),
        ):
            assert_close(function(view), function(copy))
            if lib.differentiates:
                assert_close(lib.grad(function)(view), lib.grad(function)(copy))


def test_a_token_outside_its_support_is_impossible(lib):
    logits, support = lib(np.log([[1.0, 2, 3, 4]] * 3)), [[3, 0, 3], [1, 2, -1], [-1, -100, -1]]

    def score(x):
        return losses.token_log_probs(x, [0, 0, 0], support=support)

    assert_close(score(logits), np.array([np.log(0.2), -np.inf, -np.inf]))
    if lib.differentiates:
        assert_close(lib.grad(score)(logits), np.array([[0.8, 0, 0, -0.8], [0] * 4, [0] * 4]))


def test_logits_outside_the_support_may_hold_anything(lib):
    logits, tokens, support = np.array([[np.nan, 1, 2, np.inf]]), np.array([2]), [[-1, 2, 1]]
    expected, _ = token_statistics(logits, tokens, True, np.array(support))
    assert_close(losses.token_log_probs(lib(logits), tokens, support=support), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.zeros((5, 23))}, r"weight must have shape \(V, 5\)"),
        ({"weight": np.zeros((0, 5))}, "weight must have shape"),
        ({"bias": np.zeros(22)}, r"bias must have shape \(23,\)"),
        ({"tokens": np.zeros((3, 8), int)}, r"tokens must have shape \(3, 7\)"),
        ({"support": np.ones((3, 7, 2), bool)}, "support must list the classes"),
        ({"support": np.zeros((3, 7, 0), int)}, "support must have a last axis"),
        ({"softcap": np.inf}, "softcap must be"),
        ({"tile_size": 0}, "tile_size must be at least 1"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        linear(**make_layer() | change)


@pytest.mark.only("torch", kernels=True)
def test_a_gradient_large_enough_to_come_already_cleared(lib):
    logits, valid = lib(np.zeros((3, 1 << 22))), [True, False, True]
    gradient = host(lib.grad(lambda x: losses.token_log_probs(x, [5, 5, 5], valid=valid))(logits))
    assert_equal(gradient[:, 6] * 2**22, np.array([-1, 0, -1]))
