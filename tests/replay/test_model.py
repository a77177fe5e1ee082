"""Random histories of calls, against the list model, over the options in combination."""

import copy

import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st
from model import Environments, Model, stack, truncated_where_cut

import rlcore
from rlcore import replay
from support import ON_GPU, assert_close, assert_equal, host

GAMMA, ALPHA, BETA, DRAWS = 0.5, 0.5, 0.75, 48
BURN_IN, LENGTH, NO_GOAL = 2, 4, -1
BY_KEY = {"achieved_goal": 3, "recent": 2}
#: The options of each way to share frames, and the frames in its longest stack.
SHARING = {
    "none": ({}, None),
    "dedup": ({"dedup": True}, None),
    "one frame": ({"frame_stack": 1}, 1),
    "stack": ({"frame_stack": 3}, 3),
    "axis": ({"frame_stack": 3, "frame_axis": -1}, 3),
    "keys": ({"frame_stack": BY_KEY}, 3),
    "keys and dedup": ({"frame_stack": BY_KEY, "dedup": True}, 3),
}
ENDINGS = st.sampled_from([None, None, None, "terminated", "truncated"])
CHOICES = {
    "capacity": [14, 23, 40],
    "n_step": [1, 3],
    "autoreset": [None, None, "next_step", "same_step", "disabled"],
    "sharing": ["none", *SHARING],
    "priorities": [None, {"normalize": "batch"}, {"normalize": "buffer"}, {"priority": "lap"}],
    "reward_shape": [(), (2,)],
    "goals": [True, True, False],
}
#: JAX compiles for each combination, so it takes a few that between them have most options.
FEW = [
    (14, 1, None, "none", None, (), True),
    (23, 3, "next_step", "keys", {"normalize": "buffer"}, (2,), True),
    (23, 3, "same_step", "axis", {"priority": "lap"}, (), False),
]


class Functional:
    """The pure functions behind the classes' interface."""

    def __init__(self, lib, example, capacity, **options):
        self.functions = replay.pure.make(capacity, prioritized="alpha" in options, **options)
        self.state, self.rng = self.functions.init(lib(example)), rlcore.random.Generator(0)

    def __len__(self):
        return int(self.functions.size(self.state))

    def __getattr__(self, name):
        function = getattr(self.functions, name)
        if name.startswith("sample"):
            return lambda *args, **kwargs: function(self.state, self.rng, *args, **kwargs)
        if name in ("ids", "get", "priorities", "save"):
            return lambda *args, **kwargs: function(self.state, *args, **kwargs)
        return lambda *args, **kwargs: setattr(self, "state", function(self.state, *args, **kwargs))


class History(stateful.RuleBasedStateMachine):
    """The calls that write, and what they do to the model."""

    lib = pure = path = None  # of each test

    def open(self, options):
        self.options, (sharing, frames) = options, SHARING[options["sharing"]]
        self.count = 1 if options["autoreset"] is None else 2
        self.has_goals = options["goals"] or "keys" in options["sharing"]
        self.objectives = np.array([1.0, 2.0]) if options["reward_shape"] else 1.0
        self.envs = Environments(self.count, frames, options["autoreset"])
        self.model = Model(options["capacity"], self.count, frames or int("dedup" in sharing))
        keywords = {name: options[name] for name in ("n_step", "reward_shape")}
        keywords |= {"gamma": GAMMA, **sharing}
        if options["autoreset"]:
            keywords |= {"num_envs": self.count, "autoreset": options["autoreset"]}
        if options["priorities"]:
            keywords |= {"alpha": ALPHA, "beta": BETA, "epsilon": 0.0, **options["priorities"]}
        if self.pure:
            envs, indexed = copy.deepcopy(self.envs), options["capacity"] != 40
            steps = [self.shown(envs.step(env, None)[0]) for env in range(self.count)]
            self.buffer = Functional(
                self.lib, self.vector(steps), options["capacity"], hindsight=indexed, **keywords
            )
        else:
            kind = replay.PrioritizedReplayBuffer if options["priorities"] else replay.ReplayBuffer
            self.buffer = kind(options["capacity"], rng=0, **keywords)
        self.actors = [Environments(1, frames, None, first) for first in (10_000, 20_000)]
        self.writers, self.held = {}, [[], []]
        self.seen = []  # of each draw: its ids, their steps' numbers, and whether windows cross

    def observed(self, frames):
        """Return the observation that a buffer is given for an environment's frames."""
        x = np.stack([frames, -frames]) if self.options["sharing"] == "axis" else frames
        if not self.has_goals:
            return x
        obs = {"achieved_goal": x, "desired_goal": 0 * x + NO_GOAL}
        return (
            obs | {"recent": x[1:], "newest": x[-1]} if "keys" in self.options["sharing"] else obs
        )

    def shown(self, fields):
        observations = {k: self.observed(x) for k, x in fields.items() if k.endswith("obs")}
        return fields | observations | {"reward": fields["reward"] * self.objectives}

    def vector(self, steps):
        return stack(steps) if self.options["autoreset"] else steps[0]

    def priority(self, error):
        return (
            max(abs(error), 1) if "priority" in self.options["priorities"] else abs(error)
        ) ** ALPHA

    def step_of(self, envs, env, ending, with_errors):
        """Return the keywords of `add` for one environment, its record, and its priority."""
        (fields, record), priority = envs.step(env, ending), None
        if with_errors and self.options["priorities"]:
            fields["td_error"] = (fields["action"] % 5 - 1.5) * (1 if record else 100)
            priority = self.priority(fields["td_error"])
        return self.shown(fields), record, priority

    def step(self, endings, with_errors):
        steps = []
        for env in range(self.count):
            fields, record, priority = self.step_of(self.envs, env, endings[env], with_errors)
            if record:
                self.model.add(env, record, priority)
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
        choices = [None] * 6 + ["terminated", "truncated"]
        endings = np.random.default_rng(seed).choice(choices, (steps, 2))
        self.buffer.extend(**self.lib(stack([self.step(pair, with_errors) for pair in endings])))

    @stateful.rule(env=st.integers(0, 1))
    def reset_by_hand(self, env):
        env %= self.count
        self.envs.reset(env)
        self.model.end_episode(env)
        self.buffer.end_episode([env])

    def hand_over(self, actor):
        if self.held[actor]:
            self.model.end_episode(0)
            for record, priority in self.held[actor]:
                self.model.add(0, record, priority)
            self.model.end_episode(0)
            self.held[actor] = []

    @stateful.precondition(lambda self: not self.pure and self.count == 1)
    @stateful.rule(
        actor=st.integers(0, 1), endings=st.lists(ENDINGS, max_size=8), flushes=st.booleans()
    )
    def add_through_a_writer(self, actor, endings, flushes):
        writer = self.writers.setdefault(actor, self.buffer.writer())
        for ending in endings:
            fields, *held = self.step_of(self.actors[actor], 0, ending, with_errors=actor == 0)
            writer.add(**fields)
            self.held[actor].append(held)
            if ending or len(self.held[actor]) == self.model.length - self.model.history:
                self.hand_over(actor)
        if flushes:
            writer.flush()
            self.hand_over(actor)

    def close_writers(self):
        for actor in list(self.writers):
            self.writers.pop(actor).flush()
            self.hand_over(actor)

    @stateful.precondition(lambda self: self.seen and self.options["priorities"])
    @stateful.rule(age=st.integers(0, 20), scale=st.sampled_from([0.1, 3.0]))
    def update_priorities(self, age, scale):
        ids, numbers, _ = self.seen[-1 - age % len(self.seen)]
        errors, steps = scale * (np.arange(DRAWS) % 5 - 1.5), self.model.steps()
        self.buffer.update_priorities(ids, errors.astype("f"))
        for number, error in zip(numbers, errors, strict=True):
            if number in steps:
                steps[number].priority = self.priority(error)
                self.model.highest = max(self.model.highest, steps[number].priority)

    @stateful.precondition(lambda self: self.seen)
    @stateful.rule(age=st.integers(0, 20), windows=st.booleans(), seed=st.integers(0, 99))
    def write_back(self, age, windows, seed):
        ids, numbers, crosses = self.seen[-1 - age % len(self.seen)]
        rng, length, steps = (
            np.random.default_rng(seed),
            LENGTH if windows else 1,
            self.model.steps(),
        )
        rewards, marks = rng.integers(-9, 9, (2, length, DRAWS)).astype("f")
        valid = rng.random(marks.shape) < (0.8 if windows else 1)
        notes = np.stack([marks, marks], axis=-1)
        by_start = {n: self.model.window(n, 0, length, crosses) for n in set(numbers) & set(steps)}
        for t, i in zip(*np.nonzero(valid), strict=True):
            if numbers[i] in steps and (record := by_start[numbers[i]][t]):
                record.reward, record.mark, notes[t, i, 0] = (
                    rewards[t, i],
                    marks[t, i],
                    record.number,
                )
        rewards = np.multiply.outer(rewards, self.objectives).astype("f")
        if windows:
            self.buffer.update_sequences(
                ids, **self.lib({"reward": rewards, "note": notes, "valid": valid})
            )
        else:
            self.buffer.update(ids, reward=rewards[0], note=self.lib(notes[0]))

    @stateful.precondition(lambda self: len(self.model.steps()) > 5)
    @stateful.rule()
    def clear(self):
        self.buffer.clear()
        self.model.clear()
        assert len(self.buffer) == 0

    @stateful.rule()
    def save_and_load(self):
        self.close_writers()
        self.buffer.save(self.path)
        if self.pure:
            self.buffer.state = self.buffer.functions.load(self.path)
        else:
            self.buffer = type(self.buffer).load(self.path)


has_steps = stateful.precondition(lambda self: self.model.steps())


class Checked(History):
    """The calls that read, each compared with the model."""

    def check_weights(self, numbers, weights, eligible=None):
        priorities, steps = self.options["priorities"] or {}, self.model.steps()
        drawn = np.array([steps[number].priority for number in numbers])
        least = drawn.min()
        if priorities.get("normalize") == "buffer":
            least = min(r.priority for r in steps.values())
        assert_close(weights, (least / drawn) ** (BETA * ("normalize" in priorities)))
        if priorities:  # strata leave each step within two draws of its share
            shares = {number: steps[number].priority for number in eligible or steps}
            for number, priority in shares.items():
                expected = DRAWS * priority / sum(shares.values())
                assert abs((numbers == number).sum() - expected) < 2.001

    def check_batch(self, batch, n_step=None, gamma=GAMMA, relabelled=None):
        """`relabelled` gives the reward of a record in a row that has a new goal."""
        sums = [
            [r for r in self.model.window(number, 0, n_step or self.options["n_step"]) if r]
            for number in batch.action
        ]
        obs = stack([self.observed(steps[0].obs) for steps in sums])
        next_obs = stack([self.observed(steps[-1].next_obs) for steps in sums])
        if relabelled:
            obs["desired_goal"] = next_obs["desired_goal"] = batch.obs["desired_goal"]
        assert_equal((batch.obs, batch.next_obs), (obs, next_obs))
        assert batch.discount.shape == (len(sums), *[1] * np.ndim(self.objectives))
        for i, steps in enumerate(sums):
            rewards = [relabelled(i, r) if relabelled else r.reward for r in steps]
            total = sum(gamma**k * reward for k, reward in enumerate(rewards))
            assert_equal(batch.reward[i], total * self.objectives)
            assert batch.terminated[i] == steps[-1].terminated
            assert batch.discount[i] == gamma ** len(steps) * (not steps[-1].terminated)
            assert batch.extras["note"][i].tolist() == [steps[0].number, steps[0].mark]

    @has_steps
    @stateful.rule(options=st.sampled_from([{}, {}, {"n_step": 2, "gamma": 0.25}]))
    def sample(self, options):
        assert len(self.buffer) == len(self.model.steps())
        drawn = self.buffer.sample(DRAWS, **options)
        assert self.lib.owns(drawn.reward)
        batch = host(drawn)
        self.seen.append((drawn.ids, batch.action, False))
        self.check_weights(batch.action, batch.weights)
        self.check_batch(batch, **options)

    @stateful.precondition(lambda self: self.model.steps() and self.has_goals)
    @stateful.rule(strategy=st.sampled_from(["future", "final", "episode"]))
    def sample_with_hindsight(self, strategy):
        def compute_reward(achieved, goal, extras):
            achieved, goal, marks = host((achieved, goal, extras["note"][:, 1]))
            reached = (achieved == goal).reshape(len(goal), -1).all(axis=1)
            return np.multiply.outer(100 * reached + marks, self.objectives)

        def reward(row, record):
            if not is_new[row]:
                return record.reward
            reached = self.observed(record.next_obs)["achieved_goal"]
            return 100 * np.array_equal(reached, goals[row]) + record.mark

        hindsight = replay.Hindsight(compute_reward, ratio=0.75, strategy=strategy)
        batch = host(self.buffer.sample(DRAWS, hindsight=hindsight))
        goals = batch.obs["desired_goal"]
        is_new = (goals != NO_GOAL).reshape(DRAWS, -1).any(axis=1)
        assert is_new.sum() == 0.75 * DRAWS
        self.check_weights(batch.action, batch.weights)
        self.check_batch(batch, relabelled=reward)
        for number, goal in zip(batch.action[is_new], goals[is_new], strict=True):
            episode, at = self.model.episode(number)
            first = {"future": at, "final": -1, "episode": 0}[strategy]
            reached = [self.observed(r.next_obs)["achieved_goal"].tolist() for r in episode[first:]]
            assert goal.tolist() in reached

    @has_steps
    @stateful.rule(crosses=st.booleans())
    def sample_sequences(self, crosses):
        def draw():
            return self.buffer.sample_sequences(
                DRAWS, LENGTH, burn_in=BURN_IN, cross_episodes=crosses
            )

        by_start = {n: self.model.window(n, BURN_IN, LENGTH, crosses) for n in self.model.steps()}
        if crosses and not (by_start := {n: w for n, w in by_start.items() if all(w)}):
            if not ON_GPU:
                with pytest.raises(ValueError, match=r"6 consecutive steps|length must be at most"):
                    draw()
            return
        drawn = draw()
        batch, numbers = host(drawn), host(drawn.action)[BURN_IN]
        self.seen.append((drawn.ids, numbers, crosses))
        self.check_weights(numbers, batch.weights, by_start)
        windows = [by_start[number] for number in numbers]
        assert_equal(batch.valid, np.array([[r is not None for r in w] for w in windows]).T)
        discounts = GAMMA * (batch.valid & ~batch.terminated)
        assert_equal(
            batch.discount, discounts[..., None] if np.ndim(self.objectives) else discounts
        )
        starts = [
            [
                bool(r) and (not p or p.terminated or p.truncated)
                for p, r in zip([None, *w], w, strict=False)
            ]
            for w in windows
        ]
        assert_equal(drawn.is_first, np.array(starts).T)
        steps = [[self.padded(r, w[BURN_IN]) for r in truncated_where_cut(w)] for w in windows]
        expected = stack([stack(list(at_one_time)) for at_one_time in zip(*steps, strict=True)])
        assert_equal({name: getattr(batch, name) for name in expected}, expected)

    def padded(self, record, other):
        """Return the fields of a step in a window, which are zeros where there is no `record`."""
        names = "obs", "next_obs", "reward", "terminated", "truncated"
        fields = self.shown({name: getattr(record or other, name) for name in names})
        return fields if record else rlcore.trees.map(np.zeros_like, fields)

    @has_steps
    @stateful.rule()
    def read_everything(self):
        steps, ids = self.model.steps(), host(self.buffer.ids())
        assert len(ids) == len(steps)
        repeated = np.resize(ids, DRAWS)  # so that JAX compiles for one shape
        batch = host(self.buffer.get(repeated))
        self.check_batch(batch)
        assert_equal((batch.ids, batch.weights), (repeated, np.ones(DRAWS)))
        for env in range(self.count):
            in_order = [record.number for record in self.model.stored(env)]
            assert [n for n in batch.action[: len(ids)] if n in in_order] == in_order
        if self.options["priorities"]:
            expected = np.array([steps[number].priority for number in batch.action])
            assert_close(self.buffer.priorities(repeated), expected)

    @stateful.precondition(lambda self: self.seen)
    @stateful.rule(age=st.integers(0, 20))
    def read_again(self, age):
        ids, numbers, _ = self.seen[-1 - age % len(self.seen)]
        stale = ~np.isin(numbers, list(self.model.steps()))
        if not stale.any():
            assert_equal(self.buffer.get(ids).action, numbers)
        elif self.pure and ON_GPU:
            assert_equal(np.isnan(host(self.buffer.get(ids).weights)), stale)
        else:
            with pytest.raises(
                ValueError, match=rf"{stale.sum()} of 48 are not, the first at \[{stale.argmax()}\]"
            ):
                self.buffer.get(ids)

    @stateful.precondition(lambda self: not self.pure)
    @stateful.rule(writes=st.booleans())
    def epoch(self, writes):
        before, numbers = set(self.model.steps()), []
        for batch in map(host, self.buffer.epoch(2)):
            self.check_batch(batch)
            numbers += batch.action.tolist()
            if writes:
                self.add([(None, None)], with_errors=False)
        assert len(set(numbers)) == len(numbers)
        assert before & set(self.model.steps()) <= set(numbers) <= before

    def teardown(self):
        if hasattr(self, "buffer"):
            self.close_writers()
            if self.model.steps():
                self.sample({})
                self.sample_sequences(crosses=False)
                self.sample_sequences(crosses=True)
                self.read_everything()
                if self.has_goals:
                    self.sample_with_hindsight("final")


@pytest.mark.parametrize("pure", [False, True], ids=["class", "pure"])
@pytest.mark.costly
def test_histories(lib, pure, tmp_path, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    choices = st.fixed_dictionaries({k: st.sampled_from(x) for k, x in CHOICES.items()})
    if lib.name == "jax":
        choices = st.sampled_from([dict(zip(CHOICES, x, strict=True)) for x in FEW])

    class Machine(Checked):
        @stateful.initialize(options=choices)
        def start(self, options):
            self.lib, self.pure, self.path = lib, pure, tmp_path / "saved"
            self.open(options)

    scale = {"numpy": 8 if lib.kernels else 2, "torch": 2}.get(lib.name, 1)
    budget = settings(max_examples=settings().max_examples * scale, stateful_step_count=25)
    stateful.run_state_machine_as_test(Machine, settings=budget)
