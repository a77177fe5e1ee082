"""Checks on a transducer's input. Errors about values name the sample."""

import math
import warnings
from typing import Any, NamedTuple

import numpy as np

from rlcore_backends import Array, Backend, DType, Shape, to_host

from ... import _checks, _topologies
from ..._array_ops import ArrayLike
from ..._primitives.cells import is_label
from ..._topologies import Topology

# How far from 0 the log-sum-exp of log-probabilities may be. Rounding to bfloat16 moves it less.
_NORMALIZED_WITHIN = 0.1


class Vocabulary(NamedTuple):
    """The classes of a joiner's output, which come before any duration logits."""

    size: int
    blank: int  # counted from the start
    big_blanks: int  # how many classes below it are blanks too


def check_vocabulary(blank: Any, outputs: int, topology: Topology) -> Vocabulary:
    """Check the blank against a joiner that has this many `outputs`."""
    from_start = _topologies.check_blank(blank, outputs, topology)
    if outputs == 2 and not topology.duration_logits and _checks.count("blank", blank, -2) < 0:
        raise ValueError(
            f"blank must be 0 or 1 with two classes, got {blank}, which to warp-rnnt means input "
            "that is already gathered; pass such scores to transducer_lattice"
        )
    return Vocabulary(outputs - topology.duration_logits, from_start, topology.big_blanks)


def check_axes(name: str, x: Array, axes: str) -> Shape:
    """Return the shape of `x`, which has the named `axes`. Only the first may be empty."""
    if x.ndim != axes.count(",") + 1 or 0 in x.shape[1:]:
        raise ValueError(f"{name} must have shape ({axes}), got {tuple(x.shape)}")
    return tuple(x.shape)


def check_log_probs(
    be: Backend, log_probs: ArrayLike, compact: bool, name: str = "log_probs"
) -> Array:
    """Return padded or compact scores as an array, in their own precision."""
    log_probs = _checks.stored_floats(be, name, log_probs)
    if log_probs.ndim != (2 if compact else 4) or 0 in log_probs.shape[1:]:
        expected = "(rows, V) with compact=True" if compact else "(N, T, U, V)"
        raise ValueError(f"{name} must have shape {expected}, got {tuple(log_probs.shape)}")
    return log_probs


def check_regularizers(
    be: Backend, fastemit_lambda: ArrayLike, delay_penalty: ArrayLike, dtype: DType
) -> tuple[Array, Array]:
    """Return FastEmit's factor on the label arcs' gradient, and the delay penalty or None for 0."""
    with be.scope():
        fastemit_scale = 1 + _checks.setting(be, "fastemit_lambda", fastemit_lambda, dtype)
    if isinstance(delay_penalty, int | float) and delay_penalty == 0:
        return fastemit_scale, None
    delay_penalty = _checks.setting(be, "delay_penalty", delay_penalty, dtype, -math.inf)
    return fastemit_scale, be.stop_gradient(delay_penalty)


def check_joiner_inputs(
    encoder_name: str, encoded: Array, predictor_name: str, predicted: Array
) -> None:
    """Check the shapes of the encoder's and the predictor's output."""
    batch, _, _ = check_axes(encoder_name, encoded, "N, T, features")
    _, positions, features = check_axes(predictor_name, predicted, "N, U, features")
    _checks.has_shape(
        predictor_name, predicted, (batch, positions, features), f" for {encoder_name}"
    )


def joiner_dtypes(be: Backend, encoded: ArrayLike, predicted: ArrayLike) -> tuple[DType, DType]:
    """Return each input's own float dtype. Host data, such as a list, takes the other input's."""
    encoder_dtype, predictor_dtype = (
        _checks.result_dtype(be, x) if be.owns(x) else _checks.result_dtype(be, encoded, predicted)
        for x in (encoded, predicted)
    )
    return encoder_dtype, predictor_dtype


def _require(name: str, values: Array, good: Array, expected: str, sample_of: Array = None) -> None:
    """Raise unless all are `good`. The first axis counts samples, unless `sample_of` maps it."""
    if not good.all():
        index = np.argwhere(~good)[0]
        sample = index[0] if sample_of is None else sample_of[index[0]]
        raise ValueError(
            f"{name} must be {expected}, got {values[tuple(index)]} in sample {sample}"
        )


def check_lengths(
    be: Backend,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    batch: int | None,
    max_frames: int,
    max_labels: int,
) -> tuple[Array, Array]:
    """Return the two lengths as vectors. With a `batch` of None, `frames_lengths` sets its size."""
    checked = []
    for name, lengths, least, most in (
        ("frames_lengths", frames_lengths, 1, max_frames),
        ("labels_lengths", labels_lengths, 0, max_labels),
    ):
        lengths = _checks.integers(be, name, lengths)
        if batch is None:
            batch = lengths.shape[0] if lengths.ndim else 1
        _checks.has_shape(name, lengths, (batch,), ", one per sample")
        if (known := be.known(lengths)) is not None:
            _require(name, known, (known >= least) & (known <= most), f"from {least} to {most}")
        checked.append(lengths)
    return checked[0], checked[1]


def host_lengths(
    be: Backend, frames_lengths: ArrayLike, labels_lengths: ArrayLike
) -> tuple[Array, Array] | None:
    """Return a caller's lengths as NumPy arrays, or None if they are traced or on a GPU."""
    if be.traces_numpy():
        return None
    frames, num_labels = (
        be.known(x) if be.owns(x) else to_host(x) for x in (frames_lengths, labels_lengths)
    )
    return None if frames is None or num_labels is None else (frames, num_labels)


def check_labels(labels: Array, labels_lengths: Array, vocabulary: Vocabulary) -> None:
    """Check NumPy labels, which are padded, `(N, U - 1)`, or flat."""
    size, blank, big_blanks = vocabulary
    good = is_label(labels, size, blank, big_blanks)
    if labels.ndim == 2:
        good |= np.arange(labels.shape[1]) >= labels_lengths[:, None]
        sample_of = None
    else:
        total = int(labels_lengths.sum())
        _checks.has_shape("labels", labels, (total,), ", the sum of labels_lengths")
        sample_of = np.repeat(np.arange(len(labels_lengths)), labels_lengths.astype(np.int64))
    blanks = f"a blank, {blank - big_blanks} to {blank}" if big_blanks else f"the blank, {blank}"
    _require("labels", labels, good, f"in [0, {size}) and not {blanks}", sample_of)


def compact_offsets(name: str, frames_lengths: Array, labels_lengths: Array, rows: int) -> Array:
    """Return each sample's first row, given NumPy lengths that must account for all rows."""
    sizes = frames_lengths.astype(np.int64) * (labels_lengths.astype(np.int64) + 1)
    if sizes.sum() != rows:
        raise ValueError(
            f"{name} must have sum(frames_lengths * (labels_lengths + 1)) = {sizes.sum()} rows "
            f"with compact=True, got {rows}"
        )
    return np.cumsum(sizes) - sizes


def warn_if_unnormalized(first_cells: Array, vocabulary: Vocabulary, stacklevel: int = 5) -> None:
    """Warn if the probabilities in some sample's first cell clearly do not sum to 1.

    Tokens and durations are summed separately. The default `stacklevel` names the caller of a loss.
    """
    tokens, durations = np.split(first_cells, [vocabulary.size], axis=1)
    for part, where in ((tokens, ""), (durations, " over its durations")):
        with np.errstate(all="ignore"):
            totals = np.log(np.exp(part, dtype=np.float64).sum(axis=-1))
        suspects = np.flatnonzero(np.abs(totals) > _NORMALIZED_WITHIN)
        if part.size and len(suspects):
            warnings.warn(
                f"log_probs is not normalised: the first cell of sample {suspects[0]} has "
                f"log-sum-exp {totals[suspects[0]]:.3g}{where}, not 0. If these are logits, pass "
                "from_logits=True.",
                stacklevel=stacklevel,
            )
            return
