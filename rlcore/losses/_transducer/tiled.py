"""The exact loss, with the joiner evaluated one tile of cells at a time.

A batch is split into blocks of samples, and each block into tiles along its frames. So a tile is
several short samples, or some frames of a long one, with all their label positions.
"""

from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, is_tracing, resolve, to_host
from rlcore_kernels.shared import SKIP_ROW, WORDS

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, along, cast_to, padded
from ..._keys import draw, single_key
from . import checks, layout
from .grid import arc_log_probs, check_options, grid_loss

# A CPU is quickest while a tile stays in its cache. A GPU needs enough work for each launch.
_TILE_ON_CPU, _TILE_ELSEWHERE = 1 << 12, 1 << 16

Arcs = tuple[Array, Array]  # the scores of the blank arcs and of the label arcs
ScoreTile = Callable[[Array, Array, Array, Array], Arcs]  # of encoded, predicted, classes and key


def _swap_with_first(be: Backend, x: Array, axis: int) -> Array:
    """Exchange the first axis with `axis`, which is 0 or 1."""
    return be.xp.permute_dims(x, (1, 0, *range(2, x.ndim))) if axis else x


def _split(be: Backend, x: Array, axis: int, max_size: int, fill: int = 0) -> Array:
    """Cut an axis into equal parts, padding the last, and stack them along a new first axis."""
    count = -(-x.shape[axis] // max_size)
    size = -(-x.shape[axis] // count)
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    return _swap_with_first(be, be.xp.reshape(padded(be, x, axis, count * size, fill), shape), axis)


def _merge(be: Backend, x: Array, axis: int, length: int) -> Array:
    """Undo `_split`, for an axis that had this `length`."""
    x = _swap_with_first(be, x, axis)
    x = be.xp.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
    return x[:, :length, ...] if axis else x[:length, ...]


def _score_block(
    be: Backend,
    score_tile: ScoreTile,
    tile_size: int,
    encoded: Array,
    predicted: Array,
    classes: Array,
    key: Array,
) -> Arcs:
    """Score a block of samples, tile by tile."""
    batch, max_frames, positions = classes.shape
    frames_per_tile = max(1, tile_size // (batch * positions))
    encoded = _split(be, encoded, 1, frames_per_tile)
    classes = _split(be, classes, 1, frames_per_tile, SKIP_ROW)
    keys = draw(be, key, shape=encoded.shape[:1], form=WORDS)

    def score_frames(encoded: Array, classes: Array, key: Array) -> Arcs:
        return score_tile(encoded, predicted, classes, key)

    blank_scores, label_scores = be.map(score_frames, encoded, classes, keys)
    return _merge(be, blank_scores, 1, max_frames), _merge(be, label_scores, 1, max_frames)


def _score_batch(
    be: Backend,
    score_tile: ScoreTile,
    tile_size: int,
    encoded: Array,
    predicted: Array,
    classes: Array,
    key: Array,
    host_lengths: tuple[Array, Array] | None,
) -> Arcs:
    """Score a batch, block by block. With `host_lengths`, each block's padding is cut off first."""
    batch, max_frames, positions = classes.shape
    samples_per_block = max(1, tile_size // (max_frames * positions))
    encoded = _split(be, encoded, 0, samples_per_block)
    predicted = _split(be, predicted, 0, samples_per_block)
    classes = _split(be, classes, 0, samples_per_block, SKIP_ROW)
    keys = draw(be, key, shape=encoded.shape[:1], form=WORDS)

    def score_block(encoded: Array, predicted: Array, classes: Array, key: Array) -> Arcs:
        return _score_block(be, score_tile, tile_size, encoded, predicted, classes, key)

    if host_lengths is None:
        blank_scores, label_scores = be.map(score_block, encoded, predicted, classes, keys)
    else:
        frames_lengths, labels_lengths = host_lengths
        size = encoded.shape[1]
        blocks = zip(*map(be.unstack, (encoded, predicted, classes, keys)), strict=True)
        blank_blocks, label_blocks = [], []
        for i, (block_encoded, block_predicted, block_classes, block_key) in enumerate(blocks):
            t = int(frames_lengths[i * size : (i + 1) * size].max())
            u = int(labels_lengths[i * size : (i + 1) * size].max()) + 1
            blanks, labels = score_block(
                block_encoded[:, :t, :],
                block_predicted[:, :u, :],
                block_classes[:, :t, :u],
                block_key,
            )
            blank_blocks.append(padded(be, padded(be, blanks, 2, positions), 1, max_frames))
            label_blocks.append(padded(be, padded(be, labels, 2, positions), 1, max_frames))
        blank_scores, label_scores = be.xp.stack(blank_blocks), be.xp.stack(label_blocks)
    return _merge(be, blank_scores, 0, batch), _merge(be, label_scores, 0, batch)


def _check_joiner(be: Backend, join: Callable[..., Array], encoded: Array, predicted: Array) -> int:
    """Try the joiner on two frames and three label positions, and return its number of classes."""
    encoder_shape, predictor_shape = (1, 2, 1, encoded.shape[-1]), (1, 1, 3, predicted.shape[-1])
    logits = join(
        be.full(encoder_shape, 0, encoded.dtype), be.full(predictor_shape, 0, predicted.dtype)
    )
    if not be.owns(logits) or logits.ndim != 4 or tuple(logits.shape[:3]) != (1, 2, 3):
        found = tuple(logits.shape) if be.owns(logits) else f"a {type(logits).__name__}"
        raise ValueError(
            f"joiner must map {be.name} arrays of shapes {encoder_shape} and {predictor_shape} to "
            f"logits of shape (1, 2, 3, V), got {found}; "
            "broadcast its two inputs against each other"
        )
    return logits.shape[-1]


def _host_lengths(
    be: Backend, frames_lengths: ArrayLike, labels_lengths: ArrayLike
) -> tuple[Array, Array] | None:
    """Return the lengths as NumPy arrays, or None if that would wait for a GPU or recompile."""
    if be.compiles or is_tracing():
        return None
    frames, num_labels = (
        be.known(x) if be.owns(x) else to_host(x) for x in (frames_lengths, labels_lengths)
    )
    return None if frames is None or num_labels is None else (frames, num_labels)


def tiled_transducer_loss(
    joiner: Callable[..., Any],
    encoded: ArrayT,
    predicted: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: str = "rnnt",
    blank: int = 0,
    tile_size: int | None = None,
    rng: Any = None,
    average_frames: bool = False,
    reduction: str | None = None,
    fastemit_lambda: ArrayLike = 0.0,
    delay_penalty: ArrayLike = 0.0,
    zero_infinity: bool = False,
) -> ArrayT:
    """Return the loss of ``joiner(encoded[:, :, None], predicted[:, None])``, without storing that.

    Only two scores of each cell are kept, and the backward pass evaluates each tile again. The
    gradient is that of `rnnt_loss` or `rna_loss`, and reaches both inputs and whatever parameters
    the joiner uses. Tiles that are all padding are skipped. For Torch tensors on a GPU that takes
    lengths given as lists or NumPy arrays.

    Parameters
    ----------
    joiner
        A function or module that maps ``(n, t, 1, H)`` and ``(n, 1, u, H')`` to logits
        ``(n, t, u, V)``, each cell from its own two vectors. Torch's dropout repeats its masks in
        the backward pass. Batch normalisation would see single tiles. A DDP module broadcasts its
        buffers once for all tiles.
    encoded, predicted
        Shapes ``(N, T, H)`` and ``(N, U, H')``.
    labels
        Shape ``(N, U - 1)``.
    frames_lengths, labels_lengths
        Shape ``(N,)``.
    topology
        "rnnt" or "rna". The options not listed here are those of `rnnt_loss`.
    tile_size
        The number of cells in a tile, though a tile always holds at least one whole frame. By
        default 4,096 on a CPU and 65,536 elsewhere.
    rng
        If given, the joiner gets a third argument: a key of each tile's own, as for dropout in JAX.

    Returns
    -------
    loss
        Shape ``(N,)``, or a scalar after a reduction.

    Examples
    --------
    >>> encoded = predicted = np.zeros((1, 3, 4), np.float32)
    >>> rlcore.losses.tiled_transducer_loss(np.add, encoded, predicted, [[1, 2]], [3], [2]).round(4)
    array([5.1397], dtype=float32)
    """
    be = resolve(
        encoded,
        predicted,
        labels,
        frames_lengths,
        labels_lengths,
        rng,
        fastemit_lambda,
        delay_penalty,
    )
    callback = be.callback(_checks.function("joiner", joiner))
    encoder_dtype, predictor_dtype = checks.joiner_dtypes(be, encoded, predicted)
    # The inputs are widened, so that their gradients add up over the tiles in float32.
    encoded, predicted = _checks.floats(be, encoded=encoded, predicted=predicted)
    checks.check_joiner_inputs("encoded", encoded, "predicted", predicted)
    options = check_options(
        topology=topology,
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, encoded.dtype
    )
    if tile_size is None:
        tile_size = _TILE_ON_CPU if be.platform in ("cpu", None) else _TILE_ELSEWHERE
    tile_size = _checks.count("tile_size", tile_size)
    key = be.full((2,), 0, be.xp.uint32) if rng is None else single_key(be, rng)

    def join(encoded: Array, predicted: Array, key: Array = key) -> Array:
        encoded = cast_to(be, encoded, encoder_dtype)
        predicted = cast_to(be, predicted, predictor_dtype)
        return callback(encoded, predicted) if rng is None else callback(encoded, predicted, key)

    def score(encoded: Array, predicted: Array, classes: Array, key: Array) -> Arcs:
        logits = join(encoded[:, :, None, :], predicted[:, None, :, :], key)
        blank_scores, label_scores = arc_log_probs(be, logits, classes, blank)
        dtype = predicted.dtype
        return cast_to(be, blank_scores, dtype), cast_to(be, label_scores, dtype)

    @be.recomputed
    def score_tile(encoded: Array, predicted: Array, classes: Array, key: Array) -> Any:
        zeros = be.full(classes.shape, 0, predicted.dtype)
        has_cells = be.xp.any(classes != SKIP_ROW)
        return be.when(has_cells, score, (encoded, predicted, classes, key), (zeros, zeros))

    with be.scope():
        batch, max_frames, _ = encoded.shape
        vocabulary = _check_joiner(be, join, encoded, predicted)
        blank = checks.check_blank(blank, vocabulary)
        shape = batch, max_frames, predicted.shape[1], vocabulary
        samples, classes = layout.check_cells(
            be, shape, labels, frames_lengths, labels_lengths, blank
        )
        # Padding is zeroed, as a NaN in it would reach the gradient of the joiner's parameters.
        encoded = be.xp.where(along(be, classes[:, :, 0] != SKIP_ROW, encoded), encoded, 0.0)
        predicted = be.xp.where(along(be, classes[:, 0, :] != SKIP_ROW, predicted), predicted, 0.0)
        if batch == 0:
            blank_scores, label_scores = score(encoded, predicted, classes, key)
        else:
            host_lengths = _host_lengths(be, frames_lengths, labels_lengths)
            blank_scores, label_scores = _score_batch(
                be, score_tile, tile_size, encoded, predicted, classes, key, host_lengths
            )
    callback.close()
    return grid_loss(
        be, blank_scores, label_scores, samples, fastemit_scale, delay_penalty, options=options
    )
