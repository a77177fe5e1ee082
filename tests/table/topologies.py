"""Transducers of any topology. The oracle walks every path through one sample, in float64."""

from typing import NamedTuple

import numpy as np
from scipy import special

from rlcore.losses import TDT, MultiBlank

from .pruning import add, banded, sides
from .row import Row, each
from .transducers import BAD, T, U, V, lengths


class Arc(NamedTuple):
    t: int
    u: int
    is_label: bool
    duration: int
    paid: tuple  # the entries (t, u, column) of the log-probabilities that its score adds up


def duration_count(topology):
    return len(topology.durations) if isinstance(topology, TDT) else 0


def arcs_from(t, u, label, blank, tokens, topology):
    """Yield the arcs of a cell, whose `label` is None at the last position."""
    if isinstance(topology, TDT):
        for i, d in enumerate(topology.durations):
            if d > 0:
                yield Arc(t, u, False, d, ((t, u, blank), (t, u, tokens + i)))
            if label is not None:
                yield Arc(t, u, True, d, ((t, u, label), (t, u, tokens + i)))
        return
    yield Arc(t, u, False, 1, ((t, u, blank),))
    if isinstance(topology, MultiBlank):
        for i, d in enumerate(topology.durations):
            yield Arc(t, u, False, d, ((t, u, blank - 1 - i),))
    if label is not None:
        duration = 1 if topology in ("rna", "modified", "constrained") else 0
        also = ((t, u + 1, blank),) if topology == "constrained" else ()
        yield Arc(t, u, True, duration, ((t, u, label), *also))


def all_paths(labels, frames, blank, tokens, topology, t=0, u=0):
    """Yield each list of arcs from `(t, u)` to the end."""
    if t >= frames:
        if (t, u) == (frames, len(labels)):
            yield []
        return
    for arc in arcs_from(t, u, labels[u] if u < len(labels) else None, blank, tokens, topology):
        if isinstance(topology, TDT) and arc.is_label and t + arc.duration >= frames:
            continue
        there = t + arc.duration, u + arc.is_label
        for rest in all_paths(labels, frames, blank, tokens, topology, *there):
            yield [arc, *rest]


def heads(topology, outputs):
    """Return the columns of each softmax."""
    tokens = outputs - duration_count(topology)
    return [slice(0, tokens), slice(tokens, outputs)][: 1 + (tokens < outputs)]


def log_probs_of(logits, topology):
    parts = [logits[..., head] for head in heads(topology, logits.shape[-1])]
    return np.concatenate([special.log_softmax(x, axis=-1) for x in parts], axis=-1)


def scored_paths(log_probs, labels, frames, length, topology, blank=0, delay=0.0):
    """Return the paths of one sample, and their scores."""
    tokens = log_probs.shape[-1] - duration_count(topology)
    paths = list(all_paths(labels[:length], frames, blank % tokens, tokens, topology))

    def score(arc):
        bonus = delay * ((frames - 1) / 2 - arc.t) * arc.is_label
        return sum(log_probs[entry] for entry in arc.paid) + bonus - getattr(topology, "sigma", 0)

    return paths, np.array([sum(map(score, path)) for path in paths])


def cost_and_gradient(x, labels, frames, length, topology, *, from_logits=True, fastemit=0, **more):
    gradient, x = np.zeros(x.shape), x[:frames, : length + 1]
    x = log_probs_of(x, topology) if from_logits else x
    paths, scores = scored_paths(x, labels, frames, length, topology, **more)
    if not np.isfinite(scores).any():
        return np.inf, gradient
    for path, share in zip(paths, special.softmax(scores), strict=True):
        for arc in path:
            for entry in arc.paid:
                gradient[entry] -= share * (1 + fastemit * arc.is_label)
    for head in heads(topology, x.shape[-1]) if from_logits else ():
        live = gradient[:frames, : length + 1, head]
        live -= np.exp(x[..., head]) * live.sum(-1, keepdims=True)
    return -special.logsumexp(scores), gradient


def best_frames(log_probs, labels, frames, length, topology, blank=0):
    paths, scores = scored_paths(log_probs, labels, frames, length, topology, blank)
    best = paths[scores.argmax()] if np.isfinite(scores).any() else []
    times = [arc.t for arc in best if arc.is_label]
    return np.array(times + [-1] * (len(labels) - len(times)))


def spread(logits, band, positions, topology):
    """Return the log-probabilities of all cells, which are -inf outside the band."""
    whole = np.full((len(band), positions, logits.shape[-1]), -np.inf)
    whole[np.arange(len(band))[:, None], band] = log_probs_of(logits, topology)
    return whole


_TDT = TDT((0, 1, 2), sigma=0.05)


def _batch(name, outputs):
    def make(d):
        labels = d.integers(V - 2, U - 1, low=1)
        return {name: d.normal(T, U, outputs), "labels": labels, **lengths(d)}

    return make


def _mixed(logits, labels, frames_lengths, labels_lengths):
    sample = labels, frames_lengths, labels_lengths
    plain = cost_and_gradient(logits[..., :V], *sample, "rnnt")[0]
    return 0.75 * cost_and_gradient(logits, *sample, _TDT)[0] + 0.25 * plain


def _loss_row(note, topology, blank):
    def oracle(log_probs, labels, frames_lengths, labels_lengths):
        sample = log_probs, labels, frames_lengths, labels_lengths
        return cost_and_gradient(*sample, topology, blank=blank)[0]

    return Row(
        f"losses.rnnt_loss[{note}]",
        _batch("log_probs", V),
        each(oracle),
        {"from_logits": True, "topology": topology, "blank": blank},
        variables=("log_probs",),
        batch_axis=None,
        first_order=True,
        bad={**BAD, "labels": V - 2 if note == "multi-blank" else 0},
    )


def _tiled_frames(encoded, predicted, labels, frames_lengths, labels_lengths):
    log_probs = log_probs_of(encoded[:, None] + predicted, "rnnt")
    return best_frames(log_probs, labels, frames_lengths, labels_lengths, "rnnt")


def _pruned_frames(logits, band, labels, frames_lengths, labels_lengths):
    log_probs = spread(logits, band, U, "rnnt")
    return best_frames(log_probs, labels, frames_lengths, labels_lengths, "rnnt")


ROWS = [
    Row(
        "losses.tdt_loss",
        _batch("logits", V + 3),
        each(_mixed),
        {"durations": _TDT.durations, "sigma": _TDT.sigma, "rnnt_weight": 0.25},
        variables=("logits",),
        batch_axis=None,
        first_order=True,
        bad=BAD,
    ),
    _loss_row("multi-blank", MultiBlank((2,), sigma=0.05), blank=-1),
    _loss_row("constrained", "constrained", blank=0),
    Row(
        "losses.tiled_transducer_align",
        sides("encoded", "predicted"),
        each(_tiled_frames),
        {"joiner": add, "tile_size": 2 * T * U},
        batch_axis=None,
    ),
    Row("losses.pruned_transducer_align", banded, each(_pruned_frames), batch_axis=None),
]
