"""A small recurrent transducer on any library, and plain float64 decoders to compare with."""

import collections
import math

import numpy as np
import pytest
from scipy import special

import rlcore
from rlcore.losses import TDT, MultiBlank
from support import Library, assert_close, host

WIDTH, NUMPY = 6, Library("numpy")
TOPOLOGIES = {
    "rnnt": "rnnt",
    "rna": "rna",
    "constrained": "constrained",
    "tdt": TDT((2, 0, 1, 4), sigma=0.05),
    "tdt_without_0": TDT((3, 2)),
    "multi_blank": MultiBlank((3, 2)),
}
both_decoders = pytest.mark.parametrize(
    "decode", [rlcore.decoding.greedy, rlcore.decoding.beam_search]
)


class Toy:
    """Its output depends on the whole transcript. The blank comes after all labels but one."""

    def __init__(self, topology, labels=4, seed=0, blank_bias=1.0):
        rng = np.random.default_rng(seed)
        self.topology = topology
        self.big_blanks = topology.durations if isinstance(topology, MultiBlank) else ()
        self.durations = topology.durations if isinstance(topology, TDT) else ()
        self.tokens = labels + len(self.big_blanks) + 1
        self.blank = self.tokens - 2
        classes = self.tokens + len(self.durations)
        self.weights = {
            "embedding": rng.normal(size=(self.tokens, WIDTH)),
            "recurrent": rng.normal(size=(WIDTH, WIDTH)) / 2,
            "output": rng.normal(size=(WIDTH, classes)),
            "bias": blank_bias * (np.arange(classes) == self.blank)[None],
        }

    def on(self, lib, dtype="float32"):
        """Return the predictor and the joiner."""
        weights = lib(self.weights, dtype)
        xp = rlcore.namespace(weights["bias"])

        def predictor(labels, state):
            embedded = xp.take(weights["embedding"], labels, axis=0)
            hidden = xp.tanh(embedded + state["hidden"] @ weights["recurrent"])
            return hidden, {"hidden": hidden, "calls": (state["calls"][0] + 1,)}

        def joiner(encoded, predicted):
            return xp.tanh(encoded + predicted) @ weights["output"] + weights["bias"]

        return predictor, joiner

    def options(self, **others):
        return {"topology": self.topology, "blank": self.blank, **others}

    def hidden(self, transcript):
        hidden = np.zeros(WIDTH)
        for label in (self.blank, *transcript):
            hidden = np.tanh(self.weights["embedding"][label] + hidden @ self.weights["recurrent"])
        return hidden

    def logits(self, frame, transcript):
        joined = np.tanh(frame + self.hidden(transcript))
        return joined @ self.weights["output"] + self.weights["bias"][0]

    def arcs(self, frame, transcript):
        """List each arc as its label or None, the duration that it names, and its score."""
        logits, found = self.logits(frame, transcript), []
        blanks = {self.blank: 1} | {self.blank - 1 - i: d for i, d in enumerate(self.big_blanks)}
        for token, score in enumerate(special.log_softmax(logits[: self.tokens])):
            label = None if token in blanks else token
            if self.durations:
                extra = special.log_softmax(logits[self.tokens :])
                found += [(label, d, score + x) for d, x in zip(self.durations, extra, strict=True)]
            else:
                moves = self.topology in ("rna", "constrained")
                found.append((label, blanks.get(token, int(moves)), score))
        return found

    def after(self, frame, transcript, arc):
        """Return the transcript after an arc, the frames that it moves on by, and its score."""
        label, duration, score = arc
        if label is None:
            return transcript, max(duration, 1), score
        transcript = (*transcript, label)
        if self.topology == "constrained":
            score += special.log_softmax(self.logits(frame, transcript))[self.blank]
        return transcript, duration, score

    def greedy(self, encoded, max_symbols):
        """Return one utterance's transcript, frames and score."""
        t, transcript, frames, total = 0, (), (), 0.0
        while t < len(encoded):
            arcs = self.arcs(encoded[t], transcript)
            if frames.count(t) == max_symbols:
                arc = min((x for x in arcs if x[0] is None), key=lambda x: x[1])
            else:
                arc = max(arcs, key=lambda x: x[2])
            transcript, duration, score = self.after(encoded[t], transcript, arc)
            frames += () if arc[0] is None else (t,)
            t, total = t + duration, total + score
        return transcript, frames, total

    def paths(self, encoded, max_symbols):
        """Return, for each transcript, the frames and the score of every one of its paths."""
        found = collections.defaultdict(list)

        def walk(t, transcript, frames, total):
            if t >= len(encoded):
                found[transcript].append((frames, total))
                return
            for arc in self.arcs(encoded[t], transcript):
                if arc[0] is None or frames.count(t) < max_symbols:
                    longer, duration, score = self.after(encoded[t], transcript, arc)
                    emitted = frames if arc[0] is None else (*frames, t)
                    walk(t + duration, longer, emitted, total + score)

        walk(0, (), (), 0.0)
        return found

    def beam_search(self, encoded, max_symbols, size):
        """Return the transcripts and scores of a pruned search, best first, from dictionaries."""

        def total(item):
            return special.logsumexp(list(item[1].values()))

        def add(beam, transcript, t, score):
            by_frame = beam.setdefault(transcript, {})
            by_frame[t] = np.logaddexp(by_frame.get(t, -math.inf), score)

        beam = {(): {0: 0.0}}
        for t, frame in enumerate(encoded):
            active = {x: by_frame.pop(t) for x, by_frame in beam.items() if t in by_frame}
            beam = {x: by_frame for x, by_frame in beam.items() if by_frame}
            for symbols in range(max_symbols + 1):
                extensions, staying = {}, {}
                for transcript, score in active.items():
                    for label, duration, arc_score in self.arcs(frame, transcript):
                        if label is None:
                            add(beam, transcript, t + max(duration, 1), score + arc_score)
                        elif symbols < max_symbols:
                            add(extensions, (*transcript, label), t + duration, score + arc_score)
                for transcript, by_frame in sorted(extensions.items(), key=total)[-size:]:
                    staying |= {transcript: by_frame.pop(t)} if t in by_frame else {}
                    for later, score in by_frame.items():
                        add(beam, transcript, later, score)
                beam = dict(sorted(beam.items(), key=total)[-size:])
                worst = min(map(total, beam.items())) if len(beam) == size else -math.inf
                active = {x: score for x, score in staying.items() if score > worst}
        return [(item[0], total(item)) for item in sorted(beam.items(), key=total, reverse=True)]


def first_state(batch):
    return {"hidden": np.zeros((batch, WIDTH)), "calls": (np.zeros(batch, np.int32),)}


def utterances(lengths, max_frames=None, seed=1):
    """Return frames whose padding is NaN and infinities, the lengths, and the first state."""
    rng, lengths = np.random.default_rng(seed), np.array(lengths, int)
    shape = len(lengths), max(lengths) if max_frames is None else max_frames, WIDTH
    is_real = np.arange(shape[1])[:, None] < lengths[:, None, None]
    junk = rng.choice([np.nan, np.inf, -np.inf], shape)
    return np.where(is_real, 2 * rng.normal(size=shape), junk), lengths, first_state(len(lengths))


def unpadded(result, field="labels"):
    """Return nested lists of tuples, after checking that only -1 follows each length."""

    def cut(rows, lengths):
        if lengths.ndim:
            return [cut(*pair) for pair in zip(rows, lengths, strict=True)]
        assert (rows[lengths:] == -1).all()
        return tuple(rows[:lengths].tolist())

    return cut(host(getattr(result, field)), host(result.lengths))


def assert_same(result, expected):
    for field in ("labels", "frames"):
        assert unpadded(result, field) == unpadded(expected, field)
    assert_close(result.scores, expected.scores)
