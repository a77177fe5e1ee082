import numpy as np

from .row import Row

STEPS = 5


def _sequence_errors(td_errors, valid, eta):
    windows = [abs(errors[flags]) for errors, flags in zip(td_errors.T, valid.T, strict=True)]
    return np.array([eta * x.max() + (1 - eta) * x.mean() if len(x) else 0.0 for x in windows])


ROWS = [
    Row(
        "replay.sequence_errors",
        lambda d: {"td_errors": d.normal(STEPS).T, "valid": d.flags(STEPS).T, "eta": d.unit()[0]},
        _sequence_errors,
        constants=("td_errors",),
        shared=("eta",),
        batch_axis=None,
        bad={"eta": 1.5},
    ),
]
