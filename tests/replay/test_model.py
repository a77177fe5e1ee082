"""Random histories of calls, against the list model, over the options in combination."""

import copy

import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st
from model import Environments, Model, stack, truncated_where_cut

import rlcore
from rlcore import replay
from support import assert_close, assert_equal, host

GAMMA, ALPHA, BETA, DRAWS = 0.5, 0.5, 0.75, 48
ENDINGS = st.sampled_from([None, None, None, "terminated", "truncated"])
OPTIONS = st.fixed_dictionaries(
    {
        "capacity": st.sampled_from([14, 23, 40]),
        "n_step": st.sampled_from([1, 3]),
        "autoreset": st.sampled_from([None, "next_step", "same_step", "disabled"]),
        "sharing": st.sampled_from([{}, {"dedup": True}, {"frame_stack": 1}, {"frame_stack": 3}]),
        "priorities": st.sampled_from(
            [None, {"normalize": "batch"}, {"normalize": "buffer"}, {"priority": "lap"}]
        ),
    }
)


class Functional:
    """The pure functions behind the classes' interface."""

    def __init__(self, lib, example, capacity, **options):
        self.lib, self.functions = (
            lib,
            replay.pure.make(capacity, prioritized="alpha" in options, **options),
        )
        self.state, self.rng = self.functions.init(lib(example)), rlcore.random.Generator(0)

    def __len__(self):
        return int(self.functions.size(self.state))

    def __getattr__(self, name):
        function = getattr(self.functions, name)
        if name.startswith("sample"):
            return lambda *args, **kwargs: function(self.state, self.rng, *args, **kwargs)
        return lambda *args, **kwargs: setattr(self, "state", function(self.state, *args, **kwargs))


def machine(lib, pure, choices):
    class Replay(stateful.RuleBasedStateMachine):
        @stateful.initialize(options=choices)
        def start(self, options):
            self.options, sharing = options, options["sharing"]
            self.count = 1 if options["autoreset"] is None else 2
            self.envs = Environments(self.count, sharing.get("frame_stack"), options["autoreset"])
            self.model = Model(options["capacity"], self.count, sum(sharing.values()))
            keywords = {"n_step": options["n_step"], "gamma": GAMMA, **sharing}
            if options["autoreset"]:
                keywords |= {"num_envs": self.count, "autoreset": options["autoreset"]}
            if options["priorities"]:
                keywords |= {"alpha": ALPHA, "beta": BETA, "epsilon": 0.0, **options["priorities"]}
            if pure:
                example = self.vector(
                    [copy.deepcopy(self.envs).step(env, None)[0] for env in range(self.count)]
                )
                self.buffer = Functional(lib, example, options["capacity"], **keywords)
            else:
                kind = (
                    replay.PrioritizedReplayBuffer if options["priorities"] else replay.ReplayBuffer
                )
                self.buffer = kind(options["capacity"], rng=0, **keywords)
            self.seen = []

        def vector(self, steps):
            return stack(steps) if self.options["autoreset"] else steps[0]

        def priority(self, error):
            return (
                max(abs(error), 1) if "priority" in self.options["priorities"] else abs(error)
            ) ** ALPHA

        def step(self, endings, with_errors):
            steps = []
            for env in range(self.count):
                fields, record = self.envs.step(env, endings[env])
                error = None
                if with_errors and self.options["priorities"]:
                    fields["td_error"] = error = (fields["action"] % 5 - 1.5) * (
                        1 if record else 100
                    )
                if record:
                    self.model.add(env, record, error and self.priority(error))
                steps.append(fields)
            return self.vector(steps)

        @stateful.rule(
            endings=st.lists(st.tuples(ENDINGS, ENDINGS), min_size=1, max_size=5),
            with_errors=st.booleans(),
        )
        def add(self, endings, with_errors):
            for pair in endings:
                self.buffer.add(**self.step(pair, with_errors))

        @stateful.rule(
            steps=st.sampled_from([2, 32]), seed=st.integers(0, 99), with_errors=st.booleans()
        )
        def extend(self, steps, seed, with_errors):
            endings = np.random.default_rng(seed).choice(
                [None] * 6 + ["terminated", "truncated"], (steps, 2)
            )
            self.buffer.extend(**lib(stack([self.step(pair, with_errors) for pair in endings])))

        @stateful.rule(env=st.integers(0, 1))
        def reset_by_hand(self, env):
            env %= self.count
            self.envs.reset(env)
            self.model.end_episode(env)
            self.buffer.end_episode([env])

        @stateful.precondition(lambda self: self.seen and self.options["priorities"])
        @stateful.rule(age=st.integers(0, 20), scale=st.sampled_from([0.1, 3.0]))
        def update(self, age, scale):
            ids, numbers = self.seen[-1 - age % len(self.seen)]
            errors, steps = scale * (np.arange(DRAWS) % 5 - 1.5), self.model.steps()
            self.buffer.update_priorities(ids, errors.astype("f"))
            for number, error in zip(numbers, errors, strict=True):
                if number in steps:
                    steps[number].priority = self.priority(error)
                    self.model.highest = max(self.model.highest, steps[number].priority)

        @stateful.precondition(lambda self: not pure)
        @stateful.rule()
        def save_and_load(self):
            self.buffer = copy.deepcopy(self.buffer)

        def check_weights(self, numbers, weights):
            priorities, steps = self.options["priorities"] or {}, self.model.steps()
            drawn = np.array([steps[number].priority for number in numbers])
            least = (
                min(r.priority for r in steps.values())
                if priorities.get("normalize") == "buffer"
                else drawn.min()
            )
            assert_close(weights, (least / drawn) ** (BETA * ("normalize" in priorities)))
            if priorities:  # strata leave each step within two draws of its share
                total = sum(r.priority for r in steps.values())
                assert all(
                    abs((numbers == n).sum() - DRAWS * r.priority / total) < 2.001
                    for n, r in steps.items()
                )

        @stateful.precondition(lambda self: self.model.steps())
        @stateful.rule()
        def sample(self):
            assert len(self.buffer) == len(self.model.steps())
            drawn = self.buffer.sample(DRAWS)
            assert lib.owns(drawn.obs)
            batch = host(drawn)
            self.seen.append((drawn.ids, batch.action))
            self.check_weights(batch.action, batch.weights)
            for i, number in enumerate(batch.action):
                steps = [r for r in self.model.window(number, 0, self.options["n_step"]) if r]
                assert batch.obs[i].tolist() == steps[0].obs.tolist()
                assert batch.next_obs[i].tolist() == steps[-1].next_obs.tolist()
                assert batch.reward[i] == sum(GAMMA**k * r.reward for k, r in enumerate(steps))
                assert batch.terminated[i] == steps[-1].terminated
                assert batch.discount[i] == GAMMA ** len(steps) * (not steps[-1].terminated)
                assert batch.extras["note"][i, 0] == number

        @stateful.precondition(lambda self: self.model.steps())
        @stateful.rule()
        def sample_sequences(self):
            batch = host(self.buffer.sample_sequences(DRAWS, 4, burn_in=2))
            self.seen.append((batch.ids, batch.action[2]))
            self.check_weights(batch.action[2], batch.weights)
            windows = [self.model.window(number, 2, 4) for number in batch.action[2]]
            assert_equal(batch.valid, np.array([[r is not None for r in w] for w in windows]).T)
            assert_equal(batch.discount, GAMMA * (batch.valid & ~batch.terminated))
            windows = [truncated_where_cut(window) for window in windows]
            for name in ("obs", "next_obs", "reward", "terminated", "truncated"):
                columns = [
                    [getattr(r or w[2], name) * np.array(r is not None) for r in w] for w in windows
                ]
                assert_equal(getattr(batch, name), np.swapaxes(columns, 0, 1))

        def teardown(self):
            if hasattr(self, "model") and self.model.steps():
                self.sample()
                self.sample_sequences()

    return Replay


#: JAX compiles for each combination, so it takes a few that between them have every option.
FEW = [
    {"capacity": 14, "n_step": 1, "autoreset": None, "sharing": {}, "priorities": None},
    {
        "capacity": 23,
        "n_step": 3,
        "autoreset": "next_step",
        "sharing": {"frame_stack": 3},
        "priorities": {"normalize": "buffer"},
    },
    {
        "capacity": 23,
        "n_step": 3,
        "autoreset": "same_step",
        "sharing": {"dedup": True},
        "priorities": {"priority": "lap"},
    },
]


@pytest.mark.parametrize("pure", [False, True], ids=["class", "pure"])
def test_histories(lib, pure):
    choices = st.sampled_from(FEW) if lib.name == "jax" else OPTIONS
    scale = {"numpy": 8 if lib.kernels else 2, "torch": 2}.get(lib.name, 1)
    budget = settings(max_examples=settings().max_examples * scale, stateful_step_count=15)
    stateful.run_state_machine_as_test(machine(lib, pure, choices), settings=budget)
