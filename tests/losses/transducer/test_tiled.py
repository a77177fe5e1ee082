import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import rlcore
from rlcore import losses
from support import assert_close, assert_equal, host
from tolerances import TOLERANCES

N, T, U, H, V = 3, 7, 4, 6, 5
FRAMES, LENGTHS = [7, 3, 5], [3, 0, 2]


def inputs(lib, rubbish=0.0):
    rng = np.random.default_rng(0)
    encoded, predicted = rng.normal(size=(N, T, H)), rng.normal(size=(N, U, H))
    for n in range(N):
        encoded[n, FRAMES[n] :] = predicted[n, LENGTHS[n] + 1 :] = rubbish
    return lib((encoded, predicted, rng.normal(size=(H, V))))


def targets(lib):
    return lib(([[1, 3, 2], [-1, -1, -1], [2, 2, 9]], FRAMES, LENGTHS))


def linear(weight):
    return lambda a, b: rlcore.namespace(a).tanh(a + b) @ weight


def value_and_gradients(lib, function, arrays):
    if lib.name == "jax":
        return jax.jit(jax.value_and_grad(function, (0, 1, 2)))(*arrays)
    arrays = [x.clone().requires_grad_() for x in arrays]
    value = function(*arrays)
    return value, torch.autograd.grad(value, arrays)


@pytest.mark.only("torch", "jax")
@pytest.mark.parametrize(
    ("topology", "tile_size"), [("rnnt", 1), ("rna", 3 * U), ("rnnt", 2 * T * U), ("rna", None)]
)
def test_equals_the_plain_loss_whatever_the_padding_holds(lib, topology, tile_size):
    options = {"reduction": "mean", "blank": -1, "delay_penalty": 0.2, "fastemit_lambda": 0.1}
    rest = targets(lib)

    def plain(encoded, predicted, weight):
        logits = linear(weight)(encoded[:, :, None], predicted[:, None])
        return getattr(losses, f"{topology}_loss")(logits, *rest, from_logits=True, **options)

    def tiled(encoded, predicted, weight):
        return losses.tiled_transducer_loss(
            linear(weight),
            encoded,
            predicted,
            *rest,
            topology=topology,
            tile_size=tile_size,
            **options,
        )

    expected = value_and_gradients(lib, plain, inputs(lib))
    assert_close(value_and_gradients(lib, tiled, inputs(lib, np.nan)), expected)


@pytest.mark.only("torch", kernels=True)
def test_padding_is_never_evaluated_and_no_tile_is_kept(lib):
    (encoded, predicted, weight), cells, saved = inputs(lib), [], []

    def joiner(a, b):
        cells.append(a.shape[0] * a.shape[1] * b.shape[2])
        return linear(weight.requires_grad_())(a, b)

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        costs = losses.tiled_transducer_loss(
            joiner, encoded, predicted, targets(lib)[0], FRAMES, LENGTHS, tile_size=U
        )
    assert sum(cells[1:]) == np.dot(FRAMES, np.add(LENGTHS, 1))  # the first call is a trial
    assert saved
    assert all(x.ndim < 4 and x.shape[-1:] != (V,) for x in saved)
    count = len(cells)
    costs.sum().backward()
    assert len(cells) == 2 * count - 1


@pytest.mark.on_host
@pytest.mark.only("jax", kernels=True)
def test_compiled_memory_grows_only_by_the_lattice_and_padding_is_skipped(lib):
    def scratch(frames):
        def loss(encoded, predicted, weight):
            rest = np.ones((2, 15), int), [frames] * 2, [15] * 2
            return losses.tiled_transducer_loss(
                linear(weight), encoded, predicted, *rest, tile_size=256, reduction="sum"
            )

        arrays = jnp.zeros((2, frames, 4)), jnp.zeros((2, 16, 4)), jnp.zeros((4, 1000))
        compiled = jax.jit(jax.grad(loss, (0, 1, 2))).lower(*arrays).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    floats_per_cell = (scratch(256) - scratch(64)) / (2 * 192 * 16 * 4)
    assert floats_per_cell < 16  # the logits alone would be 1000

    calls, (encoded, predicted, weight) = [], inputs(lib)

    def joiner(a, b):
        if a.shape[1] == 1:
            jax.debug.callback(lambda: calls.append(1))
        return linear(weight)(a, b)

    loss = lib.compile(lambda *x: losses.tiled_transducer_loss(joiner, *x, tile_size=U))
    loss(encoded, predicted, *targets(lib)).block_until_ready()
    jax.effects_barrier()
    assert len(calls) == sum(FRAMES)


@pytest.mark.only("torch", "jax", kernels=True)
def test_dropout_repeats_its_mask_in_the_backward_pass(lib):
    """The gradient is that of the very function that was evaluated."""
    with lib.with_float64():
        encoded, predicted, weight = lib(host(inputs(lib)), "float64")
        key = jax.random.key(0) if lib.name == "jax" else None

        def joiner(a, b, key=None):
            if key is None:
                return torch.nn.functional.dropout(a + b) @ weight
            return ((a + b) * jax.random.bernoulli(key, 0.5, (a + b).shape)) @ weight

        def loss(x):
            torch.manual_seed(0)
            rest = predicted, *targets(lib)
            return losses.tiled_transducer_loss(joiner, x, *rest, tile_size=8, rng=key).sum()

        gradient = lib.grad(loss)(encoded)
        loss = jax.jit(loss) if lib.name == "jax" else loss
        slope = (loss(encoded * (1 + 1e-6)) - loss(encoded * (1 - 1e-6))) / 2e-6
        assert_close((gradient * encoded).sum(), slope, 1e-6)


@pytest.mark.only("numpy", kernels=True)
def test_each_tile_gets_a_key_of_its_own(lib):
    keys, (encoded, predicted, _) = [], inputs(lib)

    def joiner(a, b, key):
        keys.append(tuple(key.tolist()))
        return a + b

    rng = rlcore.random.Generator(0)
    losses.tiled_transducer_loss(joiner, encoded, predicted, *targets(lib), tile_size=U, rng=rng)
    assert len(set(keys)) == len(keys) > N + 1


@pytest.mark.only("torch", kernels=True)
@pytest.mark.parametrize("compiled", [False, True])
def test_a_module_under_autocast_over_many_tiles(lib, compiled):
    torch.manual_seed(0)
    frames, device = 4 if compiled else 300, lib.device or "cpu"
    module = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(H, V)).to(device)
    encoded, predicted = (torch.randn(1, n, H, device=device).bfloat16() for n in (frames, U))
    rest = lib(([[1, 2, 3]], [frames], [3]))

    def plain(a, b):
        return losses.rnnt_loss(module(a[:, :, None] + b[:, None]), *rest, from_logits=True)

    def tiled(a, b):
        return losses.tiled_transducer_loss(lambda a, b: module(a + b), a, b, *rest, tile_size=8)

    results = []
    for function in (plain, lib.compile(tiled) if compiled else tiled):
        variables = encoded.requires_grad_(), predicted.requires_grad_(), *module.parameters()
        with torch.autocast(device, torch.bfloat16):
            loss = function(encoded, predicted)
        results.append((loss, *torch.autograd.grad(loss, variables)))
    for actual, expected in zip(*results[::-1], strict=True):
        scale = expected.abs().max()
        assert actual.dtype == expected.dtype
        assert_close(actual / scale, expected / scale, TOLERANCES["bfloat16"] / 2)


@pytest.mark.only(kernels=True)
def test_empty_transcripts_and_an_empty_batch(lib):
    encoded, predicted, labels = lib(
        (np.zeros((2, 3, 4)), np.zeros((2, 1, 4)), np.ones((2, 0), int))
    )
    arrays = encoded, predicted, labels, *lib(([3, 1], [0, 0]))
    costs = losses.tiled_transducer_loss(lambda a, b: a + b, *arrays)
    assert_close(costs, np.log(4) * np.array([3, 1]))
    none = losses.tiled_transducer_loss(lambda a, b: a + b, *(x[:0, ...] for x in arrays))
    assert_equal(none, np.zeros(0))


@pytest.mark.only("numpy", "torch")
def test_integer_logits_count_as_floats(lib):
    def joiner(a, b):
        xp = rlcore.namespace(a)
        return xp.astype(a + b, xp.int32)

    zeros = lib(np.zeros((1, 3, 4)))
    costs = losses.tiled_transducer_loss(joiner, zeros, zeros, [[1, 2]], [3], [2])
    assert_close(costs, np.array([5 * np.log(4) - np.log(6)]))  # 6 paths of 5 arcs


@pytest.mark.parametrize(
    ("joiner", "options", "message"),
    [
        (lambda a, b: a, {}, r"joiner must map .* got \(1, 2, 1, 6\)"),
        (lambda a, b: (a + b,), {}, "joiner must map .* got a tuple"),
        ("joiner", {}, "joiner must be a function or module"),
        (np.add, {"tile_size": 0}, "tile_size must be at least 1"),
        (np.add, {"blank": H}, "blank must be below the 6 classes"),
        (lambda a, b: (a + b)[..., :3], {}, r"labels must be in \[0, 3\)"),
    ],
)
def test_errors(joiner, options, message):
    arrays = *inputs(lambda x: x)[:2], *targets(lambda x: x)
    with pytest.raises((TypeError, ValueError), match=message):
        losses.tiled_transducer_loss(joiner, *arrays, **options)
