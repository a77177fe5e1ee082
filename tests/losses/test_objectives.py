"""What the objectives of language models do at the edges, and over micro-batches."""

import jax
import numpy as np
import pytest

import rlcore
from rlcore import losses, returns
from support import assert_close, assert_equal, host

NAN, INF = np.nan, np.inf
differentiable = pytest.mark.only("torch", "jax")


def test_gspo_takes_one_ratio_from_each_sequence(lib):
    log_probs, valid = lib([[0.1, NAN, NAN], [0.5, -0.5, 0]]), [[1, 0, 0], [1, 1, 1]]

    def loss(x):
        old = np.zeros((2, 3), np.float32)
        return losses.grpo_loss(x, old, [1, -1], valid, normalize="sequence", ratio="sequence")

    assert_close(loss(log_probs), np.array(-0.052585))
    if lib.differentiates:
        assert_close(lib.grad(loss)(log_probs), np.array([[-np.exp(0.1) / 2, 0, 0], [1 / 6] * 3]))


def test_cispo_keeps_the_gradient_of_clipped_tokens(lib):
    log_probs, old = lib([[-1.0, -2, -3, NAN]]), [[-100.0, -2.1, -1, NAN]]
    options = {"normalize": "none", "objective": "cispo", "clip": (0.5, 3.0)}

    def loss(x):
        return losses.grpo_loss(x, old, [2.0], [[1, 1, 1, 0]], **options)

    slopes = -2 * np.array([[4, np.exp(0.1), 0.5, 0]])
    assert_close(loss(log_probs), slopes * [-1, -2, -3, 0])
    if lib.differentiates:
        assert_close(lib.grad(loss)(log_probs), slopes)


@pytest.mark.parametrize("objective", ["clip", "cispo"])
def test_a_weight_of_zero_removes_the_policy_term_but_not_the_kl(lib, objective):
    options = {"ref_log_probs": [[-2.0]], "kl_coef": 0.5, "weights": [0.0], "objective": objective}

    def loss(x):
        return losses.grpo_loss(x, [[-300.0]], [-1e30], [[1]], normalize="token", **options)

    assert_close(loss(lib([[-1.0]])), np.array(0.5 / np.e))
    if lib.differentiates:
        assert_close(lib.grad(loss)(lib([[-1.0]])), np.array([[0.5 - 0.5 / np.e]]))


@pytest.mark.parametrize("objective", ["clip", "cispo"])
def test_a_token_of_weight_zero_may_be_impossible(lib, objective):
    options = {"normalize": "token", "weights": [[0.0, 1]], "objective": objective}

    def loss(x):
        return losses.grpo_loss(x, [[-INF, -1]], [1.0], [[1, 1]], **options)

    assert_close(loss(lib([[-INF, -1]])), np.array(-0.5 if objective == "clip" else 0.5))
    if lib.differentiates:
        assert_close(lib.grad(loss)(lib([[-INF, -1]])), np.array([[0, -0.5]]))


@pytest.mark.parametrize(("normalize", "expected"), [("sequence", 1), ("token", 1), ("fixed", 0.5)])
def test_the_loss_exports_for_any_batch_size(normalize, expected):
    loss = jax.jit(lambda x: losses.grpo_loss(x, x, x[:, 0], x < 0, normalize=normalize))
    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), "float32")
    with rlcore.use_kernels(False):
        exported = jax.export.export(loss)(any_size)
    assert exported.call(np.tile(np.float32([-1, 0]), (4, 1))) == expected


@differentiable
@pytest.mark.parametrize("normalize", ["sequence", "token", "fixed"])
@pytest.mark.parametrize("method", [{}, {"ratio": "sequence"}, {"objective": "cispo"}])
def test_micro_batches_add_up_to_the_whole_batch(lib, normalize, method):
    rng = np.random.default_rng(0)
    hidden, weight, tokens = (
        rng.normal(size=(6, 5, 3)),
        rng.normal(size=(9, 3)),
        np.ones((6, 5), int),
    )
    valid = np.arange(5) < np.array([5, 1, 0, 0, 2, 4])[:, None]
    old, advantages, weights = -rng.random((6, 5)) - 2, rng.normal(size=6), rng.random((6, 5))

    def gradient(rows, denominator=None):
        def loss(weight):
            arrays = lib(hidden[rows]), weight, tokens[rows]
            log_probs = losses.linear_token_log_probs(*arrays, valid=valid[rows])
            return losses.grpo_loss(
                *(log_probs, old[rows], advantages[rows], valid[rows]),
                normalize=normalize,
                denominator=denominator,
                weights=weights[rows],
                ref_log_probs=old[rows],
                kl_coef=0.1,
                **method,
            )

        return host(lib.grad(loss)(lib(weight)))

    count = {"sequence": valid.any(1).sum(), "token": valid.sum(), "fixed": valid.size}[normalize]
    assert_close(sum(gradient(slice(i, i + 2), count) for i in (0, 2, 4)), gradient(slice(None)))


def test_rollout_weights_at_their_extremes(lib):
    old, rollout = lib(([[0.0, -500, -1, -1]], [[-500.0, 0, NAN, -INF]]))
    valid, open_ended = [[1, 1, 1, 1]], {"bounds": (None, None)}
    assert_equal(losses.rollout_weights(old, rollout, valid), np.array([[2, 0, 1, 2]]))
    assert_equal(losses.rollout_weights(old, rollout, valid, mode="mask"), np.array([[0, 0, 1, 0]]))
    assert np.isfinite(host(losses.rollout_weights(old, rollout, valid, **open_ended))).all()
    by_sequence = losses.rollout_weights(old, rollout, [[1, 1, 1, 0]], level="sequence")
    assert_equal(by_sequence, np.array([[1, 1, 1, 0]]))


@pytest.mark.parametrize("mode", ["truncate", "mask"])
def test_traced_bounds_in_the_wrong_order_give_nan(mode):
    def weights(log_probs, low):
        return losses.rollout_weights(log_probs, np.zeros(3), [1] * 3, bounds=(low, 1), mode=mode)

    assert np.isnan(jax.jit(weights)(np.float32([-1, 0.5, 1]), 2.0)).all()


def test_token_gae_steps_over_tool_output(lib):
    rng = np.random.default_rng(0)
    valid = rng.random(3000) < 0.5
    valid[-5:], valid[1000:2200] = False, False
    rewards, values = np.where(valid, rng.normal(size=(2, 3000)), NAN)
    kept, is_last = values[valid], np.arange(valid.sum()) == valid.sum() - 1
    expected = returns.gae(rewards[valid], kept, np.roll(kept, -1), is_last, gamma=0.9, lam=0.8)
    results = host(losses.token_gae(*lib((rewards, values, valid)), gamma=0.9, lam=0.8))
    assert_close(tuple(x[valid] for x in results), expected)
    assert not any(x[~valid].any() for x in results)


def test_leave_one_out_ignores_unscored_completions(lib):
    rewards, valid = lib([[1.0, NAN, 4, 7], [NAN, 3, NAN, NAN]]), [[1, 0, 1, 1], [0, 1, 0, 0]]
    expected = np.array([[-4.5, 0, 0, 4.5], [0, 0, 0, 0]])
    for scale, std in (("none", 1), ("group", 3), ("batch", 2.5)):
        options = {"scale": scale, "baseline": "leave_one_out", "eps": 0}
        assert_close(losses.group_advantages(rewards, valid=valid, **options), expected / std)
    assert_equal(losses.group_advantages(lib([[5.0]]), baseline="leave_one_out"), np.zeros((1, 1)))


def test_dpo_at_the_reference_and_far_from_it(lib):
    def loss(x):
        return losses.dpo_loss(x, *np.zeros((3, 3)), beta=0.5)

    assert_close(loss(lib([0.0, 1e4, -1e4])), np.array([np.log(2), 0, 5e3]))
    if lib.differentiates:
        assert_close(lib.grad(loss)(lib([0.0, 1e4, -1e4])), np.array([-0.25, 0, -0.5]))


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"normalize": "none", "denominator": 3}, "denominator must be None"),
        ({"objective": "cispo", "dual_clip": 3.0}, "dual_clip must be None"),
        ({"weights": np.ones(3)}, r"weights must have shape \(2,\), or have one entry for each"),
        ({"weights": np.ones((1, 2))}, r"\(2, 3\), or have one entry for each sequence"),
    ],
)
def test_options_that_do_not_go_together(options, message):
    with pytest.raises(ValueError, match=message):
        losses.grpo_loss(ONES, ONES, ONES, ONES, **{"normalize": "token"} | options)


@pytest.mark.parametrize("bounds", [2.0, (2, 1), (-1, 1), (0, 1, 2), (0, False)])
def test_bad_bounds(bounds):
    with pytest.raises((TypeError, ValueError), match="bounds must be"):
        losses.rollout_weights(ONES, ONES, ONES, bounds=bounds)
