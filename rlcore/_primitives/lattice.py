"""The sweep over a transducer's lattice, for any topology.

Each cell `(t, u)` has blank arcs to ``(t + d, u)`` and label arcs to ``(t + d, u + 1)``, one for
each of their durations `d`. Their scores have shape `(arcs, cells)`, where a sample's cell `(t, u)`
is at ``offset + t * stride + u``. That describes padded and compact batches alike.

Step `d` of the sweep holds the cells with ``t = d - skew * u``, between which there is no arc. The
skew is 1 if a label may take no time, as in RNN-T, and otherwise 0, so that a step is a frame. An
arc's *span* is the number of steps that it moves on by.
"""

import functools
import math
from typing import Any

from rlcore_backends import Array, Backend, primitive
from rlcore_kernels.shared import arc_spans

from .._array_ops import advanced, stacked


def duration_options(blanks: tuple[int, ...], labels: tuple[int, ...]) -> dict[str, int]:
    """Return the arcs' durations as options of `lattice`, each of which must be one integer."""
    options = {f"blank_{i}": duration for i, duration in enumerate(blanks)}
    options.update({f"label_{i}": duration for i, duration in enumerate(labels)})
    return options


def _outputs(
    be: Backend, blank_scores: Array, label_scores: Array, samples: Array, **options: int
) -> Any:
    costs = samples.shape[:1], blank_scores.dtype
    flows = [(x.shape, x.dtype) for x in (blank_scores, label_scores)]
    return [costs, *flows] if options["flows"] else [costs]


def _by_arrival(be: Backend, scores: Array, span: int) -> Array:
    """Move the scores of arcs from the step that they leave to the step before they arrive."""
    lag = min(span - 1, scores.shape[0])
    if not lag:
        return scores
    none_yet = be.full((lag, *scores.shape[1:]), -math.inf, scores.dtype)
    return be.xp.concat([none_yet, scores[: scores.shape[0] - lag, ...]])


def _merge(be: Backend, old: Array, new: Array, best: int) -> tuple[Array, Array]:
    """Return the larger of two scores, and the ratio of the smaller weight to the larger."""
    larger = be.xp.maximum(old, new)
    if best:
        return larger, be.xp.zeros_like(larger)
    return larger, be.xp.where(larger == -math.inf, 0.0, be.xp.exp(-be.xp.abs(old - new)))


def _forward(
    be: Backend, arcs: list[Array], spans: tuple[int, ...], blanks: int, best: int, flows: int
) -> Any:
    """Return alpha at the last steps, less the sum of all peaks, and each step's peak and shares.

    The first `blanks` of the `arcs` are blank arcs. The paths into a cell are added arc by arc. For
    each arc but the first, the share is how much of the sum so far came by the earlier arcs.
    """
    xp = be.xp
    _, batch, width = arcs[0].shape
    dtype = arcs[0].dtype
    impossible = be.full((batch, 1), -math.inf, dtype)

    def step(recent: tuple[Array, ...], *scores: Array) -> Any:
        """`recent` holds alpha at the last steps, the latest first."""
        entering = [recent[span - 1] + score for span, score in zip(spans, scores, strict=True)]
        entering[blanks:] = [xp.concat([impossible, x[:, :-1]], axis=1) for x in entering[blanks:]]
        alpha, shares = entering[0], []
        for count, new in enumerate(entering[1:], 2):
            larger, ratio = _merge(be, alpha, new, best)
            if flows:
                shares.append(xp.where(alpha >= new, 1.0, ratio) / (1 + ratio))
            if count < len(entering):
                alpha = larger + xp.log1p(ratio)
        # A peak is taken out before the last and smallest term is added. That keeps alpha near 0,
        # where float32 resolves differences.
        peak = xp.max(functools.reduce(xp.maximum, recent[:-1], larger), axis=1, keepdims=True)
        peak = xp.where(peak == -math.inf, 0.0, peak)
        alpha = larger - peak + xp.log1p(ratio)
        return (alpha, *[x - peak for x in recent[:-1]]), (peak, *shares)

    nowhere = be.full((batch, width), -math.inf, dtype)
    start = xp.where(be.arange(width) == 0, 0.0, nowhere), *[nowhere] * (max(spans) - 1)
    return be.scan(step, start, *arcs)


def _backward(
    be: Backend, ends: list[Array], shares: list[Array], spans: tuple[int, ...], blanks: int
) -> tuple[Array, ...]:
    """Return each arc's flow, by arrival, given the flow that `ends` in each of the last steps."""
    zero = be.xp.zeros_like(ends[0][:, :1])

    def step(pending: tuple[Array, ...], *shares: Array) -> Any:
        """`pending` holds the flow found so far through this step, the one before, and so on."""
        flow, arc_flows = pending[0], []
        for share in shares[::-1]:
            arc_flows.append(flow * (1 - share))
            flow = flow * share
        arc_flows = [flow, *arc_flows[::-1]]
        arc_flows[blanks:] = [be.xp.concat([x[:, 1:], zero], axis=1) for x in arc_flows[blanks:]]
        earlier = [*pending[1:], None]
        for span, arc_flow in zip(spans, arc_flows, strict=True):
            so_far = earlier[span - 1]
            earlier[span - 1] = arc_flow if so_far is None else so_far + arc_flow
        return tuple(earlier), tuple(arc_flows)

    return be.scan(step, tuple(ends), *shares, reverse=True)[1]


@primitive(_outputs)
def lattice(
    be: Backend,
    blank_scores: Array,
    label_scores: Array,
    samples: Array,
    *,
    ends_with_blank: int,
    best: int,
    flows: int,
    max_frames: int,
    max_width: int,
    **durations: int,
) -> tuple[Array, ...]:
    """Return each sample's cost, and with `flows` the share of its paths that take each arc.

    A cost is minus the log of the summed weight of all paths from `(0, 0)` to `(T, L)`, or with
    `best` of the best path's. Among equals, that is the one whose arcs are listed first, going back
    from the end. With `ends_with_blank`, no label arc leads to `(T, L)`.

    Each row of `samples` holds a sample's offset, stride, frames and number of labels. A row that
    describes no lattice costs NaN. `max_frames` bounds the frames, and `max_width` the labels + 1.
    `durations` come from `duration_options`.
    """
    xp = be.xp
    skew, blank_spans, label_spans = arc_spans(durations)
    spans, blanks = blank_spans + label_spans, len(blank_spans)
    size, dtype = blank_scores.shape[1], blank_scores.dtype
    offset, stride, frames, num_labels = (samples[:, i : i + 1] for i in range(4))
    is_good = (frames > 0) & (num_labels >= 0) & (num_labels < stride)
    is_good = is_good & (offset >= 0) & (offset + frames * stride <= size)

    # Arrange each arc's scores as (step, sample, label position).
    u = be.arange(max_width)
    d = be.arange(max_frames + skew * (max_width - 1))[:, None, None]
    t = d - skew * u
    final_step = frames + skew * num_labels  # that of (T, L)
    inside = is_good & (t >= 0) & (t < frames) & (u <= num_labels)
    cells = xp.where(inside, offset + t * stride + u, 0)
    arcs = []
    for i, scores in enumerate([*be.unstack(blank_scores), *be.unstack(label_scores)]):
        exists = inside if i < blanks else inside & (u < num_labels)
        if i >= blanks and ends_with_blank and spans[i] > skew:  # a label that takes time
            exists = exists & (d + spans[i] < final_step)
        elif spans[i] > 1:
            exists = exists & (d + spans[i] <= final_step)
        scores = xp.where(exists, be.take(scores, cells), -math.inf)
        if i == 0:  # a sample that has finished goes on by its first blank arc, at a score of 0
            scores = xp.where(d >= final_step, 0.0, scores)
        arcs.append(_by_arrival(be, scores, spans[i]))
    recent, (peaks, *shares) = _forward(be, arcs, spans, blanks, best, flows)

    # Each of those free blanks takes `spans[0]` steps. So a sample's total stands this many steps
    # before the end of the sweep.
    steps_short = (d.shape[0] - final_step) % spans[0]
    is_end = [(u == num_labels) & (steps_short == i) for i in range(len(recent))]
    at_end = xp.sum(xp.where(xp.stack(is_end), xp.stack(recent), 0.0), axis=(0, 2))
    costs = xp.where(is_good[:, 0], 0 - (xp.sum(peaks, axis=0)[:, 0] + at_end), math.nan)
    if not flows:
        return (costs,)

    ends = [xp.astype(x & (costs != math.inf)[:, None], dtype) for x in is_end]
    cells = xp.reshape(xp.where(inside, cells, size), (-1,))

    def like_scores(flows: Array, span: int) -> Array:
        """Cells outside a lattice are written to one extra entry, which is then dropped."""
        flows = advanced(be, flows, 0, span - 1) if span > 1 else flows
        return be.put(be.full((size + 1,), 0, dtype), cells, xp.reshape(flows, (-1,)))[:size]

    arc_flows = list(map(like_scores, _backward(be, ends, shares, spans, blanks), spans))
    return costs, stacked(be, arc_flows[:blanks]), stacked(be, arc_flows[blanks:])
