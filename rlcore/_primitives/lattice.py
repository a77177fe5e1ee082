"""The sweep over a transducer's lattice.

Arc scores lie in flat arrays, in which cell `(t, u)` of a sample is at ``offset + t * stride + u``.
That describes padded and compact batches alike. Step `d` of the sweep holds the cells with
``t = d - skew * u``: anti-diagonals for RNN-T (skew 1) and frames for RNA (skew 0). Either way a
blank arc stays at its label position in the next step, and a label arc moves up by one.
"""

import math
from typing import Any

from rlcore_backends import Array, Backend, primitive

from .._array_ops import select


def _outputs(
    be: Backend, blank_scores: Array, label_scores: Array, samples: Array, **options: int
) -> Any:
    costs = samples.shape[:1], blank_scores.dtype
    flows = blank_scores.shape, blank_scores.dtype
    return [costs, flows, flows] if options["flows"] else [costs]


@primitive(_outputs)
def lattice(
    be: Backend,
    blank_scores: Array,
    label_scores: Array,
    samples: Array,
    *,
    skew: int,
    best: int,
    flows: int,
    max_frames: int,
    max_width: int,
) -> tuple[Array, ...]:
    """Return each sample's cost, and with `flows` the share of its paths that take each arc.

    A cost is minus the log of the summed weight of all paths, or with `best` of the best path's.
    Each row of `samples` holds a sample's offset, stride, frames and number of labels. A row that
    describes no lattice costs NaN. `max_frames` bounds the frames, and `max_width` the labels + 1.
    """
    xp = be.xp
    size, dtype = blank_scores.shape[0], blank_scores.dtype
    batch = samples.shape[0]
    offset, stride, frames, num_labels = (samples[:, i : i + 1] for i in range(4))
    is_good = (frames > 0) & (num_labels >= 0) & (num_labels < stride)
    is_good = is_good & (offset >= 0) & (offset + frames * stride <= size)

    # Arrange the scores as (step, sample, label position).
    u = be.arange(max_width)
    d = be.arange(max_frames + skew * (max_width - 1))[:, None, None]
    t = d - skew * u
    inside = is_good & (t >= 0) & (t < frames) & (u <= num_labels)
    cells = xp.where(inside, offset + t * stride + u, 0)
    blank_arcs = xp.where(inside, be.take(blank_scores, cells), -math.inf)
    # A sample that has finished stays where it is, on blank arcs of score 0.
    blank_arcs = xp.where(d >= frames + skew * num_labels, 0.0, blank_arcs)
    label_arcs = xp.where(inside & (u < num_labels), be.take(label_scores, cells), -math.inf)
    impossible, zero = be.full((batch, 1), -math.inf, dtype), be.full((batch, 1), 0, dtype)

    def forward(alpha: Array, blank_arcs: Array, label_arcs: Array) -> Any:
        """``alpha = logaddexp(by_blank, by_label)``, and the share that arrives by the blank."""
        by_blank = alpha + blank_arcs
        by_label = xp.concat([impossible, (alpha + label_arcs)[:, :-1]], axis=1)
        larger = xp.maximum(by_blank, by_label)
        ratio = xp.zeros_like(larger)  # of the smaller weight to the larger
        if not best:
            ratio = xp.where(larger == -math.inf, 0.0, xp.exp(-xp.abs(by_blank - by_label)))
        # Each step's peak is taken out, to keep alpha near 0, where float32 resolves differences.
        peak = xp.max(larger, axis=1, keepdims=True)
        peak = xp.where(peak == -math.inf, 0.0, peak)
        blank_share = xp.where(by_blank >= by_label, 1.0, ratio) / (1 + ratio)
        return larger - peak + xp.log1p(ratio), (peak, blank_share) if flows else (peak,)

    start = xp.where(u == 0, zero, impossible)
    alpha, recorded = be.scan(forward, start, blank_arcs, label_arcs)
    peaks = recorded[0]
    last_u = xp.where(is_good, num_labels, 0)[:, 0]
    costs = 0 - (xp.sum(peaks, axis=0)[:, 0] + select(be, alpha, last_u))
    costs = xp.where(is_good[:, 0], costs, math.nan)
    if not flows:
        return (costs,)

    def backward(flow: Array, blank_share: Array) -> Any:
        """Divide the flow through each cell between the two arcs that enter it."""
        blank_flow = flow * blank_share
        label_flow = xp.concat([(flow * (1 - blank_share))[:, 1:], zero], axis=1)
        return blank_flow + label_flow, (blank_flow, label_flow)

    end = xp.astype((u == num_labels) & (costs != math.inf)[:, None], dtype)
    blank_shares = recorded[1]
    _, (blank_flows, label_flows) = be.scan(backward, end, blank_shares, reverse=True)
    cells = xp.reshape(xp.where(inside, cells, size), (-1,))

    def like_scores(flows: Array) -> Array:
        """Cells outside a lattice are written to one extra entry, which is then dropped."""
        return be.put(be.full((size + 1,), 0, dtype), cells, xp.reshape(flows, (-1,)))[:size]

    return costs, like_scores(blank_flows), like_scores(label_flows)
