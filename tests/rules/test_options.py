"""Every flag and option of every public function is checked, and none is taken for its truth."""

import functools
import inspect
import re

import jax
import numpy as np
import pytest
import torch

import public
import rlcore
from support import assert_equal
from table import ROWS

PAIR, KEY = [0.25, 0.75], np.uint32([0, 1])
LATTICE = {"logits": np.zeros((1, 2, 2, 3)), "targets": [[1]]}
TRANSDUCER = {
    "predictor": lambda labels, state: (np.zeros((len(labels), 2)), state),
    "joiner": np.add,
    "encoded": [[PAIR]],
    "frames_lengths": [1],
    "state": None,
}
#: Sound arguments of the callables that no row of the table calls directly.
BESIDE_THE_TABLE = {
    "asarray": {"x": PAIR},
    "compat.torchaudio.rnnt_loss": {**LATTICE, "logit_lengths": [2], "target_lengths": [1]},
    "decoding.beam_search": TRANSDUCER,
    "decoding.greedy": TRANSDUCER,
    "distributions.Bernoulli": {"logits": PAIR},
    "distributions.Beta": {"alpha": PAIR, "beta": 1.0},
    "distributions.Discrete": {"logits": PAIR},
    "distributions.Joint": {"parts": [rlcore.distributions.Bernoulli([PAIR])]},
    "distributions.OneHotCategorical": {"logits": PAIR},
    "distributions.TruncatedGaussian": {"mean": PAIR, "std": 1.0},
    "distributions.Categorical": {"logits": PAIR},
    "distributions.EpsilonGreedy": {"preferences": PAIR, "epsilon": 0.1},
    "distributions.EpsilonSoftmax": {"logits": PAIR, "epsilon": 0.1},
    "distributions.Greedy": {"preferences": PAIR},
    "distributions.MultiCategorical": {"logits": PAIR, "sizes": [2]},
    "distributions.SquashedGaussian": {"mean": PAIR, "std": 1.0},
    "evolution.CEM": {"population_size": 4},
    "evolution.CMAES": {},
    "evolution.OpenES": {"population_size": 4},
    "evolution.SNES": {"population_size": 4},
    "losses.MultiBlank": {"durations": [2]},
    "losses.TDT": {"durations": [0, 1]},
    "mutation.ERLMutation": {},
    "normalizers.PercentileScale.init": {},
    "normalizers.PopArt.init": {},
    "normalizers.ReturnScale.init": {"num_envs": 2},
    "replay.Hindsight": {"compute_reward": max},
    "replay.PrioritizedReplayBuffer": {"capacity": 8},
    "replay.ReplayBuffer": {"capacity": 8},
    "replay.SumTree": {"capacity": 8},
    "replay.pure.make": {"capacity": 8, "prioritized": True},
    "trees.concatenate": {"trees": [np.array(PAIR)]},
    "trees.stack": {"trees": PAIR},
}
DIRECT = {row.public: row for row in ROWS[::-1] if row.call is None or "simple" in row.name}
GOOD = {name: row.arguments() | row.options for name, row in DIRECT.items()} | BESIDE_THE_TABLE
#: These need a file or Ray, or only hand their arguments on to a distribution.
ELSEWHERE = (
    "distributed.",
    "replay.load",
    "replay.ReplayBuffer.load",
    "replay.PrioritizedReplayBuffer.load",
    "use_backend",
    "compat.rlax.",
)


def find(name):
    return functools.reduce(getattr, name.split("."), rlcore)


def defaults(name):
    parameters = inspect.signature(find(name)).parameters.values()
    return {x.name: x.default for x in parameters if x.default is not x.empty}


def options(condition):
    pairs = [(name, x) for name in GOOD for x, value in defaults(name).items() if condition(value)]
    return pytest.mark.parametrize(("name", "option"), pairs)


def call(name, option, value):
    return find(name)(**{**GOOD[name], option: value})


def test_every_callable_with_an_option_is_listed():
    names = re.findall(r"^rlcore\.([\w.]+)\((?!self).*=", public.api(), re.MULTILINE)
    assert {name for name in names if not name.startswith(ELSEWHERE)} <= set(GOOD)


@pytest.mark.parametrize("name", GOOD)
def test_nonsense_is_refused_by_name(name):
    find(name)(**GOOD[name])
    for option in {*defaults(name), *(DIRECT[name].options if name in DIRECT else ())}:
        takes_any_text = option in ("directory", "skip", "goal", "achieved")
        for value in (object(), 1j) + (() if takes_any_text else ("nonsense",)):
            with pytest.raises((TypeError, ValueError), match=option):
                call(name, option, value)


@options(lambda default: isinstance(default, bool))
def test_a_flag_takes_only_what_plainly_means_on_or_off(name, option):
    for value in ("false", "False", "0", "", 2, -1, 0.5, np.nan, [], [False], np.zeros(2)):
        with pytest.raises((TypeError, ValueError), match=option):
            call(name, option, value)


@options(lambda default: isinstance(default, bool))
def test_a_flag_may_come_from_a_table_or_a_tensor(name, option):
    value = GOOD[name].get(option, defaults(name)[option])
    expected = call(name, option, value)
    for spelling in (int(value), np.bool_(value), np.array(value), torch.tensor(value)):
        result = call(name, option, spelling)
        if name.startswith("replay."):
            assert type(result) is type(expected)
        else:
            assert_equal(result, expected)


def test_true_is_a_probability_but_no_amount():
    assert_equal(rlcore.distributions.EpsilonGreedy(PAIR, True).probs, np.array([0.5, 0.5]))
    for value in (True, np.True_):
        with pytest.raises(TypeError, match="fastemit_lambda must be a number, got True"):
            call("losses.rnnt_loss", "fastemit_lambda", value)


@pytest.mark.parametrize("value", [False, np.False_, torch.tensor(True)], ids=repr)
def test_false_is_not_taken_for_the_tightest_limit(value):
    limits = re.compile("clip|delta|denominator|temperature|max_magnitude")
    pairs = [(name, x) for name in GOOD for x in defaults(name) if limits.search(x)]
    pairs += [(f"losses.clipped_{x}_loss", "epsilon") for x in ("surrogate_pg", "value")]
    for name, option in pairs:
        with pytest.raises(TypeError, match=f"{option} must be a number"):
            call(name, option, value)
    with pytest.raises(TypeError, match="clip must be a number"):
        rlcore.distributions.Categorical(PAIR).entropy(clip=value)


def test_a_flag_may_be_a_tensor_under_the_compiler_but_not_traced_by_jax():
    def advantages(x, scale):
        return rlcore.losses.group_advantages(x, scale=scale)

    compiled = torch.compile(advantages, backend="eager")
    assert_equal(compiled(torch.tensor(PAIR), torch.tensor(False)), np.array([-0.25, 0.25]))
    with pytest.raises(TypeError, match="scale must be a constant"):
        jax.jit(advantages)(np.array(PAIR), False)


def test_gather_changes_nothing_and_so_may_be_traced():
    arguments = np.zeros((1, 2, 2, 3), "f"), np.array([[1]]), np.array([2]), np.array([1])
    loss = jax.jit(rlcore.losses.rnnt_loss)
    assert_equal(loss(*arguments, gather=True), loss(*arguments))


@pytest.mark.parametrize("off", [False, 0, np.False_], ids=repr)
def test_a_tree_of_flags_is_not_taken_for_the_paths_to_skip(off):
    with pytest.raises(TypeError, match="skip must"):
        rlcore.mutation.gaussian_mutate({"bias": np.ones(2)}, KEY, skip={"bias": off})


@options(lambda default: type(default) in (int, float))
def test_a_number_is_neither_text_nor_nan(name, option):
    for value in (str(defaults(name)[option]),) + (() if option == "w_t" else (np.nan,)):  # data
        with pytest.raises((TypeError, ValueError), match=option):
            call(name, option, value)


@options(lambda default: isinstance(default, str))
def test_a_choice_is_no_flag(name, option):
    for value in (True, False, 1, [defaults(name)[option]]):
        with pytest.raises((TypeError, ValueError), match=option):
            call(name, option, value)
