"""Token log-probabilities and entropies from rows of logits, and their gradient."""

from typing import Any

from ..interface import Plan, View
from ..shared import SKIP_ROW
from ._groups import Layout, place, total, wait_for_group
from ._instructions import moved
from ._jit import WARP, cuda, device
from ._math import INF, ONE, ZERO, load, log, maximum, quick_exp, real, store
from ._passes import over_packs, rewrite, span_of, write_zeros
from ._rows import LOG_OF_ZERO, raw_statistics


def _over_tokens(
    plan: Plan, function: Any, logits: View, classes: View, rows: list[View], *others: View
) -> None:
    """Launch a group for each token. Without `rows`, `classes` stands in for them, unread."""
    numbers, sizes = rows[0] if rows else classes, (len(rows), logits.shape[0])
    over_packs(plan, function, logits, classes, numbers, sizes, *others, rows=classes.shape[0])


@device
def _own_row(logits: Any, layout: Layout, classes: Any, rows: Any, sizes: Any) -> Any:
    """Return this group's class, and a pointer in which row `token` holds that token's logits."""
    (has_rows, height), (token, _) = sizes, place(layout.lane_bits)
    own, row = SKIP_ROW, token
    if token < layout.rows:
        own, row = classes[token], rows[token] if has_rows else token
    if not 0 <= row < height:
        own, row = SKIP_ROW, token
    return own, moved(logits, (row - token) * layout.width)


def _statistics(
    logits: Any,
    layout: Layout,
    classes: Any,
    rows: Any,
    sizes: Any,
    scale: Any,
    log_probs: Any,
    entropies: Any,
    peaks: Any,
    masses: Any,
) -> None:
    token, lane = place(layout.lane_bits)
    own, x = _own_row(logits, layout, classes, rows, sizes)
    has_class = 0 <= own < layout.width
    picked = load(x, token * layout.width + own) if has_class else real(x, ZERO)
    exchange = cuda.shared.array(WARP, type(real(x, ZERO)))
    span = span_of((x, x, x), layout, own != SKIP_ROW)
    peak, mass, moment = raw_statistics(exchange, x, span, scale[0])
    moment = total(exchange, moment, span.lanes)
    if lane == 0 and token < layout.rows:
        shift = peak if mass > ZERO else ZERO
        peaks[token] = -INF if mass == ZERO and own != SKIP_ROW else shift
        masses[token] = mass = ONE if mass == ZERO else mass
        log_probs[token] = (picked - shift) * scale[0] - log(mass) if has_class else ZERO
        entropies[token] = log(mass) - moment / mass


def token_statistics(plan: Plan, logits: View, classes: View, scale: View, *arrays: View) -> None:
    _over_tokens(plan, _statistics, logits, classes, list(arrays[:-4]), scale, *arrays[-4:])


@device
def _softmax_term(x: Any, _: Any, constants: Any) -> Any:
    shift, scale, slope, intercept = constants
    z = (x - shift) * scale
    return quick_exp(z) * (slope * maximum(z, LOG_OF_ZERO) + intercept)


def _gradient(
    logits: Any,
    layout: Layout,
    classes: Any,
    rows: Any,
    sizes: Any,
    scale: Any,
    d_log_probs: Any,
    d_entropies: Any,
    entropies: Any,
    peaks: Any,
    masses: Any,
    out: Any,
) -> None:
    token, lane = place(layout.lane_bits)
    own, x = _own_row(logits, layout, classes, rows, sizes)
    at = min(token, layout.rows - 1)  # a thread without a token reads the last, and writes nothing
    to_own, to_entropy = d_log_probs[at] * scale[0], d_entropies[at] * scale[0]
    slope = -to_entropy / masses[at]
    intercept = slope * (entropies[at] - log(masses[at])) - to_own / masses[at]
    constants = peaks[at] if peaks[at] > -INF else ZERO, scale[0], slope, intercept
    is_used = own != SKIP_ROW and not (to_own == ZERO and to_entropy == ZERO)
    span = span_of((x, x, out), layout, True)
    if is_used:
        rewrite(_softmax_term, (x, x), out, span, constants)
    else:
        write_zeros(out, span)
    # One entry differs from the rest. Writing it again is cheaper than testing every index.
    wait_for_group(span.lanes)
    if lane == 0 and is_used and 0 <= own < layout.width:
        i = token * layout.width + own
        store(out, i, _softmax_term(load(x, i), 0, constants) + to_own)


def token_gradient(plan: Plan, logits: View, classes: View, *arrays: View) -> None:
    *rows, out = arrays[6:]
    _over_tokens(plan, _gradient, logits, classes, rows, *arrays[:6], out)
