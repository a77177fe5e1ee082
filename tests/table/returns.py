"""The oracles are the papers' forward sums, not the library's backward recurrences."""

import numpy as np

from .row import Row, each

STEPS, N_STEP = 7, 3


def _episode(t, terminated, truncated):
    """Return the steps from `t` to the end of its episode or of the data."""
    ends = np.flatnonzero((terminated | truncated)[t:])
    return range(t, t + ends[0] + 1 if len(ends) else len(terminated))


def _n_step(t, n, rewards, next_values, terminated, truncated, gamma):
    steps = _episode(t, terminated, truncated)[:n]
    bootstrap = 0 if terminated[steps[-1]] else next_values[steps[-1]]
    return sum(gamma ** (k - t) * rewards[k] for k in steps) + gamma ** len(steps) * bootstrap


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


def lambda_returns(lam, **data):
    def at(t):
        longest = len(_episode(t, data["terminated"], data["truncated"]))
        shorter = sum((1 - lam) * lam ** (n - 1) * _n_step(t, n, **data) for n in range(1, longest))
        return shorter + lam ** (longest - 1) * _n_step(t, longest, **data)

    return np.array([at(t) for t in range(len(data["rewards"]))])


def n_step_returns(n, **data):
    return np.array([_n_step(t, n, **data) for t in range(len(data["rewards"]))])


def vtrace(rewards, values, next_values, terminated, truncated, log_ratios, gamma, lam):
    rho, c = np.minimum(np.exp(log_ratios), 2.0), np.minimum(np.exp(log_ratios), 1.0)
    errors = _errors(rewards, values, next_values, terminated, gamma)
    corrections = _traced(rho * errors, gamma * lam * c, terminated, truncated)
    later = np.where(terminated | truncated, 0, np.append(corrections[1:], 0))
    return rho * _errors(
        rewards, values, next_values + lam * later, terminated, gamma
    ), values + corrections


def retrace(rewards, q_values, next_values, terminated, truncated, log_ratios, gamma, lam):
    errors = _errors(rewards, q_values, next_values, terminated, gamma)
    traces = gamma * lam * np.minimum(np.exp(log_ratios[1:]), 1)
    return q_values + _traced(errors, traces, terminated, truncated)


def _by_column(oracle, *shared):
    def time_first(**arguments):
        result = each(oracle, *shared)(**{name: x.T for name, x in arguments.items()})
        return tuple(x.T for x in result) if isinstance(result, tuple) else result.T

    return time_first


def _row(name, oracle, series, settings=("gamma", "lam"), **options):
    def make(d):
        flags = {flag: d.flags(STEPS, chance=0.15).T for flag in ("terminated", "truncated")}
        return {
            **{s: d.normal(STEPS).T for s in ("rewards", *series)},
            **flags,
            **{s: d.unit()[0] for s in settings},
        }

    return Row(
        f"returns.{name}",
        make,
        _by_column(oracle, *settings),
        {"stop_target_gradients": False, **options},
        variables=("rewards", *series, *settings),
        shared=settings,
        batch_axis=1,
        bad={"gamma": 1.5},
    )


ROWS = [
    _row("gae", gae, ("values", "next_values")),
    _row("lambda_returns", lambda_returns, ("next_values",)),
    _row(
        "discounted_returns",
        lambda **data: n_step_returns(STEPS, **data),
        ("next_values",),
        ("gamma",),
    ),
    _row(
        "n_step_returns",
        lambda **data: n_step_returns(N_STEP, **data),
        ("next_values",),
        ("gamma",),
        n=N_STEP,
    ),
    _row("vtrace", vtrace, ("values", "next_values", "log_ratios"), rho_clip=2.0),
    _row("retrace", retrace, ("q_values", "next_values", "log_ratios")),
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
