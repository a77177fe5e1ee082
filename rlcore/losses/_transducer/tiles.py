"""Running a joiner on one tile of cells at a time.

A batch is split into blocks of samples, and each block into tiles along its frames. So a tile is
several short samples, or some frames of a long one, with all their label positions.
"""

from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, is_tracing
from rlcore_kernels.shared import SKIP_ROW, WORDS

from ... import _checks
from ..._array_ops import ArrayLike, along, cast_to, padded
from ..._keys import draw, single_key
from ..._topologies import Topology
from . import checks, layout
from .planes import Planes, joiner_planes

# A CPU is quickest while a tile stays in its cache. A GPU needs enough work for each launch.
_TILE_ON_CPU, _TILE_ELSEWHERE = 1 << 12, 1 << 16

ScoreTile = Callable[[Array, Array, Array, Array], Planes]  # of encoded, predicted, classes, key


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
) -> Planes:
    """Score a block of samples, tile by tile."""
    batch, max_frames, positions = classes.shape
    frames_per_tile = max(1, tile_size // (batch * positions))
    encoded = _split(be, encoded, 1, frames_per_tile)
    classes = _split(be, classes, 1, frames_per_tile, SKIP_ROW)
    keys = draw(be, key, shape=encoded.shape[:1], form=WORDS)

    def score_frames(encoded: Array, classes: Array, key: Array) -> Planes:
        return score_tile(encoded, predicted, classes, key)

    planes = be.map(score_frames, encoded, classes, keys)
    return tuple([_merge(be, plane, 1, max_frames) for plane in planes])


def _score_batch(
    be: Backend,
    score_tile: ScoreTile,
    tile_size: int,
    encoded: Array,
    predicted: Array,
    classes: Array,
    key: Array,
    host_lengths: tuple[Array, Array] | None,
) -> Planes:
    """Score a batch, block by block. With `host_lengths`, each block's padding is cut off first."""
    batch, max_frames, positions = classes.shape
    samples_per_block = max(1, tile_size // (max_frames * positions))
    encoded = _split(be, encoded, 0, samples_per_block)
    predicted = _split(be, predicted, 0, samples_per_block)
    classes = _split(be, classes, 0, samples_per_block, SKIP_ROW)
    keys = draw(be, key, shape=encoded.shape[:1], form=WORDS)

    def score_block(encoded: Array, predicted: Array, classes: Array, key: Array) -> Planes:
        return _score_block(be, score_tile, tile_size, encoded, predicted, classes, key)

    if host_lengths is None:
        planes = be.map(score_block, encoded, predicted, classes, keys)
    else:
        frames_lengths, labels_lengths = host_lengths
        size = encoded.shape[1]
        blocks = zip(*map(be.unstack, (encoded, predicted, classes, keys)), strict=True)
        by_block = []
        for i, (block_encoded, block_predicted, block_classes, block_key) in enumerate(blocks):
            t = int(frames_lengths[i * size : (i + 1) * size].max())
            u = int(labels_lengths[i * size : (i + 1) * size].max()) + 1
            planes = score_block(
                block_encoded[:, :t, :],
                block_predicted[:, :u, :],
                block_classes[:, :t, :u],
                block_key,
            )
            by_block.append(
                [padded(be, padded(be, x, 2, positions), 1, max_frames) for x in planes]
            )
        planes = tuple([be.xp.stack(parts) for parts in zip(*by_block, strict=True)])
    return tuple([_merge(be, plane, 0, batch) for plane in planes])


def _check_joiner(be: Backend, join: Callable[..., Array], encoded: Array, predicted: Array) -> int:
    """Try the joiner on two frames and three label positions, and return its number of outputs."""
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


def score_by_tiles(
    be: Backend,
    joiner: Callable[..., Any],
    encoded: ArrayLike,
    predicted: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: Topology,
    blank: int,
    tile_size: int | None,
    rng: Any,
) -> tuple[Planes, Array]:
    """Check the arguments, run the joiner on each tile, and return the planes and `samples`."""
    callback = be.callback(_checks.function("joiner", joiner))
    encoder_dtype, predictor_dtype = checks.joiner_dtypes(be, encoded, predicted)
    # The inputs are widened, so that their gradients add up over the tiles in float32.
    encoded, predicted = _checks.floats(be, encoded=encoded, predicted=predicted)
    checks.check_joiner_inputs("encoded", encoded, "predicted", predicted)
    if tile_size is None:
        tile_size = _TILE_ON_CPU if be.platform in ("cpu", None) else _TILE_ELSEWHERE
    tile_size = _checks.count("tile_size", tile_size)
    key = be.full((2,), 0, be.xp.uint32) if rng is None else single_key(be, rng)

    def join(encoded: Array, predicted: Array, key: Array = key) -> Array:
        encoded = cast_to(be, encoded, encoder_dtype)
        predicted = cast_to(be, predicted, predictor_dtype)
        return callback(encoded, predicted) if rng is None else callback(encoded, predicted, key)

    def score(encoded: Array, predicted: Array, classes: Array, key: Array) -> Planes:
        logits = join(encoded[:, :, None, :], predicted[:, None, :, :], key)
        logits = _checks.stored_floats(be, "the joiner's logits", logits)
        planes = joiner_planes(be, logits, classes, topology, vocabulary.blank)
        return tuple([cast_to(be, plane, predicted.dtype) for plane in planes])

    @be.recomputed
    def score_tile(encoded: Array, predicted: Array, classes: Array, key: Array) -> Any:
        zeros = be.full(classes.shape, 0, predicted.dtype)
        skipped = (zeros,) * (2 + topology.big_blanks + topology.duration_logits)
        has_cells = be.xp.any(classes != SKIP_ROW)
        return be.when(has_cells, score, (encoded, predicted, classes, key), skipped)

    with be.scope():
        batch, max_frames, _ = encoded.shape
        outputs = _check_joiner(be, join, encoded, predicted)
        vocabulary = checks.check_vocabulary(blank, outputs, topology)
        shape = batch, max_frames, predicted.shape[1]
        samples, classes = layout.check_cells(
            be, shape, labels, frames_lengths, labels_lengths, vocabulary
        )
        # Padding is zeroed, as a NaN in it would reach the gradient of the joiner's parameters.
        encoded = be.xp.where(along(be, classes[:, :, 0] != SKIP_ROW, encoded), encoded, 0.0)
        predicted = be.xp.where(along(be, classes[:, 0, :] != SKIP_ROW, predicted), predicted, 0.0)
        if batch == 0:
            planes = score(encoded, predicted, classes, key)
        else:
            # Cutting off the padding gives each block its own shape, which a compiler would have to
            # compile anew.
            cuts_padding = not (be.compiles or is_tracing())
            lengths = (
                checks.host_lengths(be, frames_lengths, labels_lengths) if cuts_padding else None
            )
            planes = _score_batch(
                be, score_tile, tile_size, encoded, predicted, classes, key, lengths
            )
    callback.close()
    return planes, samples
