"""The tiled and pruned losses, whose oracles form the whole array and list every path."""

import numpy as np
from scipy import special

import rlcore

from .row import Row, each
from .transducers import BAD, T, U, V, arc_scores, lattice_cost, lengths, path_scores

WIDTH = 2


def simple_arcs(am, lm, labels, length, lm_only=0.0, am_only=0.0, blank=0):
    lm = lm[: length + 1]
    unigram = np.log(special.softmax(lm, axis=-1).mean(0))
    scores = (
        (1 - lm_only - am_only) * special.log_softmax(am[:, None] + lm, axis=-1)
        + lm_only * special.log_softmax(lm, axis=-1)
        + am_only * special.log_softmax(am + unigram, axis=-1)[:, None]
    )
    return arc_scores(scores, labels, length, blank)


def occupancy(arcs, frames, length, topology, shape):
    result, (paths, scores) = np.zeros(shape), path_scores(*arcs, frames, length, topology)
    if np.isfinite(scores).any():
        for (label_arcs, _), share in zip(paths, special.softmax(scores), strict=True):
            for t in range(frames):
                result[t, sum(s < t for s, _ in label_arcs)] += share
    return result


def pruned_arcs(logits, band, labels, length, blank=0):
    whole = np.full((len(band), len(labels) + 1, logits.shape[-1]), -np.inf)
    whole[np.arange(len(band))[:, None], band] = special.log_softmax(logits, axis=-1)
    return arc_scores(whole, labels, length, blank)


def sides(first, second):
    def make(d):
        labels = d.integers(V, U - 1, low=1)
        return {first: d.normal(T, V), second: d.normal(U, V), "labels": labels, **lengths(d)}

    return make


def _tiled(encoded, predicted, labels, frames_lengths, labels_lengths):
    arcs = simple_arcs(encoded, predicted, labels, labels_lengths)
    return lattice_cost(*arcs, frames_lengths, labels_lengths, "rnnt")


def _simple(encoder_logits, predictor_logits, labels, frames_lengths, labels_lengths):
    arcs = simple_arcs(encoder_logits, predictor_logits, labels, labels_lengths, 0.25, 0.125)
    sample = frames_lengths, labels_lengths, "rnnt"
    return lattice_cost(*arcs, *sample), occupancy(arcs, *sample, (T, U))


def _pruned(logits, band, labels, frames_lengths, labels_lengths):
    arcs = pruned_arcs(logits, band, labels, labels_lengths)
    return lattice_cost(*arcs, frames_lengths, labels_lengths, "rnnt")


def banded(d):
    sizes = lengths(d)
    starts = np.minimum(np.arange(T), sizes["labels_lengths"][:, None] + 1 - WIDTH)
    band, labels = starts[..., None] + np.arange(WIDTH), d.integers(V, U - 1, low=1)
    return {"logits": d.normal(T, WIDTH, V), "band": band, "labels": labels, **sizes}


def add(a, b):
    return a + b


_SMOOTHING = {"lm_only_scale": 0.25, "am_only_scale": 0.125}
_LOGITS = "encoder_logits", "predictor_logits"

ROWS = [
    Row(
        "losses.tiled_transducer_loss",
        sides("encoded", "predicted"),
        each(_tiled),
        {"joiner": add, "tile_size": 2 * T * U},
        variables=("encoded", "predicted"),
        batch_axis=None,
        first_order=True,
        bad=BAD,
    ),
    Row(
        "losses.simple_transducer_loss",
        sides(*_LOGITS),
        each(lambda **arguments: _simple(**arguments)[0]),
        _SMOOTHING,
        lambda **arguments: rlcore.losses.simple_transducer_loss(**arguments)[0],
        variables=_LOGITS,
        batch_axis=None,
        first_order=True,
        bad=BAD,
    ),
    Row(
        "losses.transducer_band",
        lambda d: {"occupancy": d.unit(T, U), **lengths(d)},
        options={"width": WIDTH},
        batch_axis=None,
    ),
    Row(
        "losses.gather_band",
        lambda d: {
            "encoded": d.normal(T, 2),
            "predicted": d.normal(U, V),
            "band": d.integers(U, T, 2),
        },
        each(lambda encoded, predicted, band: (encoded[:, None], predicted[band])),
        variables=("encoded", "predicted"),
        batch_axis=None,
        follows=(0, 1),
        bad={"band": U},
    ),
    Row(
        "losses.pruned_transducer_loss",
        banded,
        each(_pruned),
        variables=("logits",),
        batch_axis=None,
        first_order=True,
        bad={**BAD, "band": 1},
    ),
]
