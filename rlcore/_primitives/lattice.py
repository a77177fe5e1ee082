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


def _outputs(be: Backend, blank: Array, label: Array, samples: Array, **options: int) -> Any:
    return [(samples.shape[:1], blank.dtype)] + [(blank.shape, blank.dtype)] * 2 * options["flows"]


@primitive(_outputs)
def lattice(
    be: Backend,
    blank: Array,
    label: Array,
    samples: Array,
    *,
    skew: int,
    best: int,
    flows: int,
    max_frames: int,
    max_width: int,
) -> tuple[Array, ...]:
    """Return each sample's cost, and with `flows` the share of its paths that take each arc.

    `samples` has rows of offset, stride, frames and labels. One that describes no lattice costs
    NaN. With `best`, only the best path counts. The two maxima bound frames and ``labels + 1``.
    """
    xp, size, batch = be.xp, blank.shape[0], samples.shape[0]
    offset, stride, frames, labels = (samples[:, i : i + 1] for i in range(4))
    sound = (frames > 0) & (labels >= 0) & (labels < stride)
    sound = sound & (offset >= 0) & (offset + frames * stride <= size)
    u = be.arange(max_width)
    d = be.arange(max_frames + skew * (max_width - 1))[:, None, None]
    t = d - skew * u
    inside = sound & (t >= 0) & (t < frames) & (u <= labels)
    cells = xp.where(inside, offset + t * stride + u, 0)
    # A sample that has finished waits, on blank arcs of score 0.
    stays = xp.where(inside, be.take(blank, cells), -math.inf)
    stays = xp.where(d >= frames + skew * labels, 0.0, stays)
    moves = xp.where(inside & (u < labels), be.take(label, cells), -math.inf)
    nothing, zero = be.full((batch, 1), -math.inf, blank.dtype), be.full((batch, 1), 0, blank.dtype)

    def forward(alpha: Array, stays: Array, moves: Array) -> Any:
        stay, move = alpha + stays, xp.concat([nothing, (alpha + moves)[:, :-1]], axis=1)
        alpha = xp.maximum(stay, move)
        ratio = xp.zeros_like(alpha)
        if not best:
            ratio = xp.where(alpha == -math.inf, 0.0, xp.exp(-xp.abs(stay - move)))
        # Scores are kept near 0, where float32 resolves their differences.
        peak = xp.max(alpha, axis=1, keepdims=True)
        peak = xp.where(peak == -math.inf, 0.0, peak)
        share = xp.where(stay >= move, 1.0, ratio) / (1 + ratio)
        return alpha - peak + xp.log1p(ratio), (peak, share) if flows else (peak,)

    start = xp.where(u == 0, zero, nothing)
    alpha, (peaks, *shares) = be.scan(forward, start, stays, moves)
    last = xp.where(sound, labels, 0)[:, 0]
    costs = 0 - (xp.sum(peaks, axis=0)[:, 0] + select(be, alpha, last))
    costs = xp.where(sound[:, 0], costs, math.nan)
    if not flows:
        return (costs,)

    def backward(flow: Array, share: Array) -> Any:
        stay, move = flow * share, xp.concat([(flow * (1 - share))[:, 1:], zero], axis=1)
        return stay + move, (stay, move)

    end = xp.astype((u == labels) & (costs != math.inf)[:, None], blank.dtype)
    _, arcs = be.scan(backward, end, shares[0], reverse=True)
    cells = xp.reshape(xp.where(inside, cells, size), (-1,))
    spare = [be.full((size + 1,), 0, blank.dtype) for _ in arcs]
    return costs, *(
        be.put(x, cells, xp.reshape(y, (-1,)))[:size] for x, y in zip(spare, arcs, strict=True)
    )
