"""A replay buffer as plain lists, and environments whose observations say which step they are."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Record:
    number: int
    obs: np.ndarray
    next_obs: np.ndarray
    reward: float
    terminated: bool
    truncated: bool
    slot: int = 0  # counted from the environment's first
    priority: float = 1.0
    mark: float = 0.0  # the second number of its note, which is at first its environment


class Environments:
    """Each frame is a new number. Stacks start padded with zeros, and are kept as frames lists."""

    def __init__(self, count, stack, autoreset, first_number=0):
        self.stack, self.autoreset, self.counter = stack, autoreset, first_number
        self.obs, self.resetting = [self.fresh() for _ in range(count)], [False] * count

    def number(self):
        self.counter += 1
        return self.counter

    def fresh(self):
        return np.array(
            [0] * (self.stack - 1) + [self.number()] if self.stack else self.number(), np.int32
        )

    def moved_on(self, obs):
        return np.append(obs[1:], np.int32(self.number())) if self.stack else self.fresh()

    def reset(self, env):
        self.obs[env], self.resetting[env] = self.fresh(), False

    def step(self, env, ending):
        """Return what an agent would add for one environment, and the true transition or None."""
        obs, number = self.obs[env], self.number()
        if self.resetting[env]:
            self.reset(env)
            record, shown = None, Record(number, obs, self.obs[env], 0.0, False, False)
        else:
            record = Record(
                number,
                obs,
                self.moved_on(obs),
                number % 7 - 3.0,
                ending == "terminated",
                ending == "truncated",
                mark=env,
            )
            self.obs[env], shown = record.next_obs, dataclasses.replace(record)
            if ending and self.autoreset == "next_step":
                self.resetting[env] = True
            elif ending:
                self.reset(env)
        fields = {
            "obs": obs,
            "action": np.int32(number),
            "reward": shown.reward,
            "next_obs": shown.next_obs,
        }
        fields |= {
            "terminated": shown.terminated,
            "truncated": shown.truncated,
            "note": np.float32([number, env]),
        }
        if self.autoreset == "same_step":
            fields |= {
                "next_obs": self.obs[env],
                "final_obs": shown.next_obs if ending else 0 * obs,
            }
        return fields, record


class Model:
    def __init__(self, capacity, envs, history):
        self.length, self.history = capacity // envs, history
        self.records, self.used, self.highest = [[] for _ in range(envs)], [0] * envs, 1.0

    def add(self, env, record, priority):
        records = self.records[env]
        if not records or records[-1].terminated or records[-1].truncated:
            self.used[env] += self.history
        record.slot, record.priority = (
            self.used[env],
            self.highest if priority is None else priority,
        )
        self.used[env] += 1
        self.highest = max(self.highest, record.priority)
        records.append(record)

    def end_episode(self, env):
        if self.records[env] and not self.records[env][-1].terminated:
            self.records[env][-1].truncated = True

    def clear(self):
        self.records, self.highest = [[] for _ in self.records], 1.0

    def stored(self, env):
        return [
            r for r in self.records[env] if r.slot - self.history >= self.used[env] - self.length
        ]

    def steps(self):
        return {r.number: r for env in range(len(self.used)) for r in self.stored(env)}

    def episode(self, number):
        """Return the stored records of a step's episode, and its place among them."""
        episodes = [[]]
        for env in range(len(self.used)):
            for record in self.stored(env):
                episodes[-1].append(record)
                if record.terminated or record.truncated:
                    episodes.append([])
            episodes.append([])
        return next((e, i) for e in episodes for i, r in enumerate(e) if r.number == number)

    def whole_ring(self, number):
        """Like `episode`, for all records of the step's environment."""
        rings = map(self.stored, range(len(self.used)))
        return next((e, i) for e in rings for i, r in enumerate(e) if r.number == number)

    def window(self, number, before, length, cross_episodes=False):
        """Return the records around one, with None outside its episode or what is stored."""
        episode, at = (self.whole_ring if cross_episodes else self.episode)(number)
        return [
            episode[i] if 0 <= i < len(episode) else None for i in range(at - before, at + length)
        ]


def truncated_where_cut(window):
    """Return a window in which a step is truncated if it is not terminated, yet nothing follows."""
    return [
        dataclasses.replace(r, truncated=True) if r and not r.terminated and not after else r
        for r, after in zip(window, [*window[1:], True], strict=True)
    ]


def stack(steps):
    """Return the keywords of several `add` calls along a new leading axis."""
    if not isinstance(steps[0], dict):
        return np.array(steps)
    return {name: stack([step[name] for step in steps]) for name in steps[0]}
