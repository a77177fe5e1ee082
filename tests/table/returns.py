"""The oracles are the papers' forward sums, not the library's backward recurrences."""

import functools

import numpy as np

from .row import Row, each

STEPS, N_STEP = 7, 3


def _episode(t, terminated, truncated):
    """Return the steps from `t` to the end of its episode or of the data."""
    ends = np.flatnonzero((terminated | truncated)[t:])
    return range(t, t + ends[0] + 1 if len(ends) else len(terminated))


def _n_step(t, n, rewards, next_values, terminated, truncated, gamma):
    steps, gamma = _episode(t, terminated, truncated)[:n], np.broadcast_to(gamma, len(rewards))
    bootstrap = 0 if terminated[steps[-1]] else next_values[steps[-1]]
    return sum(np.prod(gamma[t:k]) * rewards[k] for k in steps) + np.prod(gamma[steps]) * bootstrap


def _traced(errors, traces, terminated, truncated):
    return np.array([
        sum(np.prod(traces[t:k]) * errors[k] for k in _episode(t, terminated, truncated))
        for t in range(len(errors))
    ])  # fmt: skip


def _errors(rewards, values, next_values, terminated, gamma):
    return rewards + gamma * np.where(terminated, 0, next_values) - values


def gae(rewards, values, next_values, terminated, truncated, gamma, lam):
    errors = _errors(rewards, values, next_values, terminated, gamma)
    advantages = _traced(errors, np.full(len(errors), gamma * lam), terminated, truncated)
    return advantages, advantages + values


def n_step_returns(n, lam=1.0, **data):
    """A mixture of the returns of 1 to `n` steps, in which the longest has the weight left over."""
    lam = np.broadcast_to(lam, len(data["rewards"]))

    def at(t):
        steps = _episode(t, data["terminated"], data["truncated"])[:n]
        weights = [np.prod(lam[t:k]) * (1 if k == steps[-1] else 1 - lam[k]) for k in steps]
        return sum(weight * _n_step(t, i + 1, **data) for i, weight in enumerate(weights))

    return np.array([at(t) for t in range(len(lam))])


def whole_returns(**data):
    return n_step_returns(len(data["rewards"]), **data)


def vtrace(rewards, values, next_values, terminated, truncated, log_ratios, gamma, lam):
    rho, c = np.minimum(np.exp(log_ratios), 2.0), np.minimum(np.exp(log_ratios), 1.0)
    errors = _errors(rewards, values, next_values, terminated, gamma)
    corrections = _traced(rho * errors, gamma * lam * c, terminated, truncated)
    later = np.where(terminated | truncated, 0, np.roll(corrections, -1))
    later[-1:] = 0
    return rho * _errors(
        rewards, values, next_values + lam * later, terminated, gamma
    ), values + corrections


def off_policy_returns(rewards, q_values, next_values, terminated, truncated, traces, gamma):
    errors = _errors(rewards, q_values, next_values, terminated, gamma)
    return q_values + _traced(errors, gamma * np.roll(traces, -1), terminated, truncated)


def retrace(log_ratios, lam, **data):
    return off_policy_returns(traces=lam * np.minimum(np.exp(log_ratios), 1), **data)


def _on_valid_steps(oracle):
    """Cut the other steps out, and put 0 in their places."""

    def cut(valid, **data):
        results = oracle(**{name: x[valid] for name, x in data.items()})
        filled = np.zeros((*np.shape(results)[:-1], len(valid)))
        filled[..., valid] = results
        return tuple(filled) if isinstance(results, tuple) else filled

    return cut


def _by_column(oracle, *shared):
    def time_first(**arguments):
        result = each(oracle, *shared)(**{name: x.T for name, x in arguments.items()})
        return tuple(x.T for x in result) if isinstance(result, tuple) else result.T

    return time_first


def _rows(name, oracle, series, settings=("gamma", "lam"), **options):
    """Return a row with scalar settings, and one with `valid` and a setting for each step."""

    def steps(d):
        flags = {flag: d.flags(STEPS, chance=0.15).T for flag in ("terminated", "truncated")}
        return {**{s: d.normal(STEPS).T for s in ("rewards", *series)}, **flags}

    traits = {
        "options": {"stop_target_gradients": False, **options},
        "variables": ("rewards", *series, *settings),
        "batch_axis": 1,
    }
    return [
        Row(
            f"returns.{name}",
            lambda d: steps(d) | {s: d.unit()[0] for s in settings},
            _by_column(oracle, *settings),
            shared=settings,
            bad={"gamma": 1.5},
            **traits,
        ),
        Row(
            f"returns.{name}[valid]",
            lambda d: (
                steps(d) | {s: d.unit(STEPS).T for s in settings} | {"valid": d.mask(STEPS).T}
            ),
            _by_column(_on_valid_steps(oracle)),
            bad={"gamma": -0.5},
            **traits,
        ),
    ]


ROWS = [
    *_rows("gae", gae, ("values", "next_values")),
    *_rows("lambda_returns", whole_returns, ("next_values",)),
    _rows("discounted_returns", whole_returns, ("next_values",), ("gamma",))[0],
    *_rows("n_step_returns", functools.partial(n_step_returns, N_STEP), ("next_values",), n=N_STEP),
    *_rows("vtrace", vtrace, ("values", "next_values", "log_ratios"), rho_clip=2.0),
    *_rows("retrace", retrace, ("q_values", "next_values", "log_ratios")),
    _rows(
        "off_policy_returns", off_policy_returns, ("q_values", "next_values", "traces"), ("gamma",)
    )[0],
    Row(
        "returns.valid_steps",
        lambda d: {
            "terminated": d.flags(STEPS, chance=0.2).T,
            "truncated": d.flags(STEPS, chance=0.2).T,
        },
        lambda terminated, truncated: np.array(
            [
                [
                    t > 0 and not (terminated[t - 1, b] or truncated[t - 1, b])
                    for b in range(terminated.shape[1])
                ]
                for t in range(STEPS)
            ]
        ),
        {"previous_done": True},
        batch_axis=1,
    ),
]
