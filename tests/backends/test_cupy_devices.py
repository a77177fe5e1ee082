"""CuPy arrays on a GPU that is not the current one, with a stand-in for CuPy."""

import numpy as np

import cupy_stand_in
import rlcore
from support import assert_close, run_python, tree_leaves, tree_map
from table import ROWS
from tiers import sampled


def on_second_gpu(cupy, tree):
    with cupy.cuda.Device(1):
        return tree_map(lambda x: cupy.asarray(x.astype("f") if x.dtype == float else x), tree)


def fetched(cupy, tree):
    assert {x.device.id for x in tree_leaves(tree)} == {1}
    return tree_map(cupy.asnumpy, tree)


def replay_cycle(x, **place):
    buffer = rlcore.replay.PrioritizedReplayBuffer(32, n_step=2, dedup=True, rng=0, **place)
    buffer.add_episode(x, x[1:], 1.0, terminated=True)
    buffer.extend(x[:-1], x[1:], x[1:], x[1:], False, td_error=x[1:])
    buffer.end_episode()
    buffer.add(x[0], x[0], 0.0, x[1], True)
    buffer.add(0.0, 0.0, 0.0, 1.0, True)
    buffer.update_priorities(buffer.sample(6).ids, x)
    tree = rlcore.replay.SumTree(4, **place)
    tree.set([1, 2], x[1:3])
    assert (len(buffer), buffer.rejected) == (12, 0)
    return buffer.sample(4), buffer.sample_sequences(2, 3), tree.find(x[:3]), tree.total


def beyond_the_table(x, scores, key):
    """Options that take paths of their own."""
    losses, D = rlcore.losses, rlcore.distributions
    batch, options = ([[1]], [3], [1]), {"from_logits": True, "delay_penalty": 0.1}
    squashed = D.SquashedGaussian(x, 1.0, low=x[0], high=x[1])
    return (
        losses.rnnt_loss_and_grad(
            scores[0, :, 0], [], [3], [0], True, "mean", compact=True, **options
        ),
        losses.rna_loss_and_grad(scores, *batch, zero_infinity=True, **options),
        rlcore.compat.torchaudio.rnnt_loss(scores, *batch, clamp=0.1),
        D.Categorical(x, temperature=0).entropy(clip=0.5),
        D.Bernoulli(probs=x[:2]).sample_and_log_prob(key, 2),
        D.DiagonalGaussian(x, 1.0).sample_and_log_prob(key, 2),
        squashed.kl(squashed),
        rlcore.random.uniform(key, 6, x, 9.0),
        rlcore.random.randint(key, 6, 0, [9] * 6),
        rlcore.returns.valid_steps(x[:2], None, True),
    )


def check(driver=None):
    cupy = cupy_stand_in.install(driver)
    for row in sampled(ROWS, lambda row: row.name):
        arguments = row.arguments()
        results = fetched(cupy, row(on_second_gpu(cupy, arguments)))
        assert_close(results, row.expected(arguments))
    x = np.arange(6, dtype="f")
    arrays = x, np.arange(24, dtype="f").reshape(1, 3, 2, 4) % 5, np.uint32([0, 1])
    results = beyond_the_table(*on_second_gpu(cupy, arrays))
    assert_close(fetched(cupy, results), beyond_the_table(*arrays))
    results = replay_cycle(on_second_gpu(cupy, x), backend="cupy", device="cuda:1")
    assert_close(fetched(cupy, results), replay_cycle(x))


def test_everything_is_computed_and_returned_on_the_arrays_gpu():
    run_python("import test_cupy_devices; test_cupy_devices.check()", RLCORE_KERNELS="0")
