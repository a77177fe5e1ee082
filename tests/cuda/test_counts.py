"""What decides speed on a GPU and can be counted without one, so that it cannot slide back."""

import re

from driver import Driver

DRIVER = Driver()

# ruff: noqa: E402
import numpy as np
import pytest
import sass

import cupy_stand_in
import rlcore
import rlcore_backends
import rlcore_kernels
from rlcore._primitives.cases import CASES
from rlcore_kernels.shared import PACK_BYTES

cupy = cupy_stand_in.install(DRIVER)

#: The primitives whose kernels pass over rows of logits, and how often.
PASSES = {
    "gather_scores": 1,
    "scatter_scores": 1,
    "token_statistics": 1,
    "token_gradient": 1,
    "logit_entropy": 1,
    "logit_entropy_gradient": 2,
    "log_softmax": 2,
    "log_softmax_gradient": 3,
    "entropy": 1,
    "entropy_gradient": 1,
}


def counted(function):
    """Return the launches of a second call, and its copies to or from the host."""
    function()
    DRIVER.launches.clear()
    cupy_stand_in.COUNTS.clear()
    function()
    return len(DRIVER.launches) + cupy_stand_in.COUNTS["launches"], cupy_stand_in.COUNTS["copies"]


def launch_on_rows(name, width):
    be = rlcore_backends.choose("cupy", None)
    inputs, options = CASES[name].arguments(be, 0, width, "float32")
    options |= {"normalize": 1} if "normalize" in options else {}
    outputs = CASES[name].primitive(be, *inputs, **options)
    return DRIVER.launches[-1], (*inputs, *outputs), options


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, x) for name in PASSES for x in ("float32", "bfloat16") if x in CASES[name].dtypes],
)
def test_a_pass_over_logits_takes_few_instructions_and_wide_loads(name, dtype):
    _, arrays, options = launch_on_rows(name, 500)
    stored = np.dtype("int16" if dtype == "bfloat16" else dtype)
    specs = [(x.shape, stored.name if x.shape == arrays[0].shape else x.dtype.name) for x in arrays]
    plan = rlcore_kernels.Plan(rlcore_kernels.find(name, "cuda"), specs, options)
    memory = [np.zeros(*spec) for spec in specs]
    rlcore_kernels.load(plan, 0)(0, [x.ctypes.data for x in memory])
    loops = sass.loops(DRIVER.libraries[DRIVER.launches[-1].name].get_cubin().code)
    main_loops = [opcodes for opcodes in loops if "LDG.E.128" in opcodes]
    assert len(main_loops) == PASSES[name]
    for opcodes in main_loops:
        assert {x for x in opcodes if re.match("LD[GLS]|ST[GLS]", x)} <= {"LDG.E.128", "STG.E.128"}
        # Each entry of an iteration has one exponential, or none in a plain sum over four packs.
        entries = opcodes.count("MUFU.EX2") // 16 * 16 or 4 * PACK_BYTES // stored.itemsize
        assert len(opcodes) <= 20 * entries


@pytest.mark.parametrize("name", PASSES)
def test_a_row_of_500_classes_needs_no_barrier(name):
    assert launch_on_rows(name, 500)[0].barriers == 0


def test_a_wide_row_needs_two_barriers_for_each_of_its_two_sums():
    assert launch_on_rows("gather_scores", 20_000)[0].barriers == 4


def transducer(frames=100, labels=20):
    scores = np.zeros((2, frames, labels + 1, 3), np.float32)
    return map(cupy.asarray, (scores, [[1] * labels] * 2, [frames] * 2, [labels] * 2))


def sweep_barriers():
    """Return the mean barriers of a block, in the last sweeps for the scores and for the flows."""
    return [x.barriers for x in DRIVER.launches if re.search(r"\d_(scores|flows)_", x.name)][-2:]


def test_alpha_and_beta_are_swept_at_the_same_time():
    rlcore.losses.rnnt_loss_and_grad(*transducer(), from_logits=True)
    assert sweep_barriers() == [(100 + 20) / 2 + 2, (100 + 20) / 2 + 1]


def test_a_transducer_loss_with_its_gradient_takes_few_launches():
    arrays = list(transducer())
    launches, _ = counted(lambda: rlcore.losses.rnnt_loss_and_grad(*arrays, from_logits=True))
    assert launches <= 21


def test_tdt_is_swept_from_both_ends_too_and_copies_nothing():
    scores = np.zeros((2, 100, 21, 3 + 5), np.float32)
    arrays = [cupy.asarray(x) for x in (scores, [[1] * 20] * 2, [100] * 2, [20] * 2)]
    options = {"topology": rlcore.losses.TDT(range(5), 0.05), "from_logits": True}
    launches, copies = counted(lambda: rlcore.losses.rnnt_loss_and_grad(*arrays, **options))
    assert launches <= 47
    assert copies == 0
    # The first block goes four steps beyond the middle, as far as its longest arc reaches.
    assert sweep_barriers() == [(100 + 20 + 4) / 2 + 2, (100 + 20 + 4) / 2 + 1]


def test_long_arcs_need_little_scratch_memory_under_loose_bounds():
    cells = 32 * 500 * 100
    arcs = [((3, cells), "float32"), ((1, cells), "float32")]
    options = {"ends_with_blank": 1, "best": 0, "flows": 1, "max_frames": cells, "max_width": cells}
    arrays = *arcs, ((32, 4), "int64"), ((32,), "float32"), *arcs
    options |= {"blank_0": 1, "blank_1": 2, "blank_2": 64, "label_0": 0}
    plan = rlcore_kernels.Plan(rlcore_kernels.find("lattice", "cuda"), arrays, options)
    assert sum(plan.scratch_bytes) <= 80 * cells


def test_a_band_is_widened_from_lengths_on_the_gpu():
    occupancy, *lengths = map(cupy.asarray, (np.ones((2, 3, 6), np.float32), [3, 2], [2, 5]))
    assert rlcore.losses.transducer_band(occupancy, *lengths, 2).shape == (2, 3, 4)


def test_a_loss_with_python_numbers_copies_nothing():
    arrays, q = list(transducer()), cupy.asarray(np.zeros((4, 3), np.float32))
    action, options = cupy.asarray([0, 1, 2, 0]), {"fastemit_lambda": 0.1, "delay_penalty": 0.1}
    assert counted(lambda: rlcore.losses.rnnt_loss_and_grad(*arrays, **options))[1] == 0
    assert counted(lambda: rlcore.losses.q_learning(q, action, 1.0, 0.99, q))[1] == 0
    assert counted(lambda: rlcore.losses.q_learning(q, [0, 1, 2, 0], 1.0, 0.99, q))[1] == 1


def five_fields(count):
    numbers = np.ones(count, np.float32)
    obs = np.ones((count, 17), np.float32)
    return [cupy.asarray(x) for x in (obs, obs[:, :6], numbers, obs, numbers < 0)]


@pytest.mark.parametrize("capacity", [16, 1 << 12, 1 << 22])
@pytest.mark.parametrize("batch_size", [32, 256, 1024])
def test_a_prioritized_cycle_takes_six_launches_and_no_copy(capacity, batch_size):
    buffer = rlcore.replay.PrioritizedReplayBuffer(capacity, beta_steps=100, backend="cupy")
    buffer.extend(*five_fields(16))

    def cycle():
        batch = buffer.sample(batch_size)
        buffer.update_priorities(batch.ids, batch.reward)

    assert counted(cycle) == (6, 0)


def test_so_does_a_pure_one():
    replay, fields = rlcore.replay.pure.make(1 << 12, prioritized=True), five_fields(16)
    state = replay.extend(replay.init({"obs": fields[0][0], "action": fields[1][0]}), *fields)
    key = cupy.asarray(rlcore.random.key(0))

    def cycle():
        batch = replay.sample(state, key, 256)
        replay.update_priorities(state, batch.ids, batch.reward)

    assert counted(cycle) == (6, 0)


def test_no_later_draw_copies_its_key():
    buffer = rlcore.replay.ReplayBuffer(16, backend="cupy")
    buffer.extend(*five_fields(16))
    assert counted(lambda: [buffer.sample(1) for _ in range(300)])[1] == 0


def test_statistics_take_few_launches():
    x, flags = cupy.asarray(np.ones((64, 5), np.float32)), cupy.asarray(np.zeros(64, bool))
    moments = rlcore.normalizers.RunningMoments.init(x[0])
    with rlcore.use_backend("cupy"):
        scale = rlcore.normalizers.ReturnScale.init(64)
    assert counted(lambda: moments.update(x)) == (2, 0)
    assert counted(lambda: moments.normalize(x)) == (1, 0)
    assert counted(lambda: scale.update(x[:, 0], flags, flags)) == (6, 0)
    assert counted(lambda: rlcore.losses.ratio_statistics(x, x)) == (3, 0)


def test_windows_write_back_and_hindsight_take_few_launches():
    buffer, steps = rlcore.replay.ReplayBuffer(100, backend="cupy"), cupy.asarray(np.arange(8.0))
    obs = {"achieved_goal": steps, "desired_goal": steps}
    buffer.extend(obs, steps, steps, obs, steps > 6)
    windows, hindsight = buffer.sample_sequences(8, 3), rlcore.replay.Hindsight(lambda a, *_: a)
    assert counted(lambda: buffer.sample_sequences(8, 3)) == (26, 0)
    assert counted(lambda: buffer.update_sequences(windows.ids, reward=windows.reward)) == (17, 0)
    assert counted(lambda: buffer.sample(8, hindsight=hindsight)) == (10, 0)


@pytest.mark.parametrize("members", [8, 512])
def test_open_es_launches_its_noise_once_for_each_leaf(members):
    es, weights = rlcore.evolution.OpenES(members), cupy.asarray(np.ones((4, 5), np.float32))
    state, fitness = es.init([weights] * 3, rlcore.random.key(0)), cupy.asarray(np.ones(members))
    for call, kernel in (
        (lambda: es.ask(state), "noisy_copies"),
        (lambda: es.tell(state, fitness), "weighted_noise"),
    ):
        launches, copies = counted(call)
        assert launches <= 30
        assert copies == 0
        assert sum(kernel in x.name for x in DRIVER.launches) == 3


def test_summing_noise_takes_few_instructions_and_stores_none_of_it():
    launch, _, _ = launch_on_rows("weighted_noise", 500)
    loops = sass.loops(DRIVER.libraries[launch.name].get_cubin().code)
    over_draws = min((x for x in loops if any("SHF" in op for op in x)), key=len)
    assert not [x for x in over_draws if x.startswith("ST")]
    assert len(over_draws) <= 2 * 160  # each turn gives two normals
