"""Checks on a transducer's input. Errors about values name the sample."""

import warnings
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, DType, Shape

from ... import _checks
from ..._array_ops import ArrayLike

SKEWS = {"rnnt": 1, "rna": 0}
_NORMALIZED_WITHIN = 0.1  # bfloat16 log-probabilities are off by less


def read_skew(topology: str) -> int:
    return SKEWS[_checks.choice("topology", topology, SKEWS)]


def read_blank(blank: Any, vocabulary: int) -> int:
    blank = _checks.count("blank", blank, -vocabulary)
    if blank >= vocabulary:
        raise ValueError(f"blank must be below the {vocabulary} classes, got {blank}")
    if blank < 0 and vocabulary == 2:
        raise ValueError(
            f"blank must be 0 or 1 with two classes, got {blank}, which to warp-rnnt means input "
            "that is already gathered; pass such scores to transducer_lattice"
        )
    return blank % vocabulary


def has_axes(name: str, x: Array, axes: str) -> Shape:
    """Return the shape of `x`, which has the named `axes`. Only the first may be empty."""
    if x.ndim != axes.count(",") + 1 or 0 in x.shape[1:]:
        raise ValueError(f"{name} must have shape ({axes}), got {tuple(x.shape)}")
    return tuple(x.shape)


def read_pair(be: Backend, widen: bool = True, **named: ArrayLike) -> tuple[Array, Array]:
    """Return the encoder's and the predictor's output, in their common working dtype or as is."""
    (first, a), (second, b) = named.items()
    if widen:
        a, b = _checks.floats(be, **named)
    else:
        a, b = (_checks.array(be, n, x, own_dtype(be, x, a, b)) for n, x in named.items())
    batch = has_axes(first, a, "N, T, features")[0]
    _checks.has_shape(
        second, b, (batch, *has_axes(second, b, "N, U, features")[1:]), f" for {first}"
    )
    return a, b


def own_dtype(be: Backend, x: ArrayLike, *pair: ArrayLike) -> DType:
    """Return the float dtype of `x`, or if it is only a guest, that of the `pair` that it is in."""
    return _checks.result_dtype(be, x) if be.owns(x) else _checks.result_dtype(be, *pair)


def _require(name: str, values: Array, good: Array, expected: str, samples: Array = None) -> None:
    if not good.all():
        place = np.argwhere(~good)[0]
        sample = place[0] if samples is None else samples[place[0]]
        raise ValueError(
            f"{name} must be {expected}, got {values[tuple(place)]} in sample {sample}"
        )


def read_lengths(
    be: Backend, frames: ArrayLike, labels: ArrayLike, batch: int | None, limits: tuple[int, int]
) -> tuple[Array, Array]:
    """Return the two lengths of each sample, which may not exceed `limits`."""
    lengths = []
    for name, value, least, most in (
        ("frames_lengths", frames, 1, limits[0]),
        ("labels_lengths", labels, 0, limits[1]),
    ):
        value = _checks.integers(be, name, value)
        if batch is None:
            batch = value.shape[0] if value.ndim else 1
        _checks.has_shape(name, value, (batch,), ", one per sample")
        if (known := be.known(value)) is not None:
            _require(name, known, (known >= least) & (known <= most), f"from {least} to {most}")
        lengths.append(value)
    return lengths[0], lengths[1]


def check_labels(labels: Array, lengths: Array, vocabulary: int, blank: int) -> None:
    """Check host labels, padded or flat."""
    good, owners = (labels >= 0) & (labels < vocabulary) & (labels != blank), None
    if labels.ndim == 2:
        good |= np.arange(labels.shape[1]) >= lengths[:, None]
    else:
        _checks.has_shape("labels", labels, (int(lengths.sum()),), ", the sum of labels_lengths")
        owners = np.repeat(np.arange(len(lengths)), lengths.astype(np.int64))
    _require("labels", labels, good, f"in [0, {vocabulary}) and not the blank, {blank}", owners)


def compact_offsets(frames: Array, labels: Array, rows: int) -> Array:
    """Return each sample's first row, given host lengths that must account for all rows."""
    sizes = frames.astype(np.int64) * (labels.astype(np.int64) + 1)
    if sizes.sum() != rows:
        raise ValueError(
            f"log_probs must have sum(frames_lengths * (labels_lengths + 1)) = {sizes.sum()} rows "
            f"with compact=True, got {rows}"
        )
    return np.cumsum(sizes) - sizes


def warn_if_unnormalized(first_cells: Array) -> None:
    with np.errstate(all="ignore"):
        totals = np.log(np.exp(first_cells, dtype=np.float64).sum(axis=-1))
    suspects = np.flatnonzero(np.abs(totals) > _NORMALIZED_WITHIN)
    if len(suspects):
        warnings.warn(
            f"log_probs is not normalised: the first cell of sample {suspects[0]} has log-sum-exp "
            f"{totals[suspects[0]]:.3g}, not 0. If these are logits, pass from_logits=True.",
            stacklevel=5,
        )
