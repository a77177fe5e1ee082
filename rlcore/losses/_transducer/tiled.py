"""The exact loss, with the joiner evaluated one tile of cells at a time.

A tile is several short samples, or some frames of a long one, with all their label positions.
"""

from collections.abc import Callable
from typing import Any

from rlcore_backends import Array, Backend, is_tracing, resolve, to_host
from rlcore_kernels.shared import SKIP_ROW, WORDS

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT, along, cast_to, padded
from ..._keys import draw, single_key
from . import checks, layout
from .grid import arcs_of, grid_loss, read_options

# A CPU is quickest while a tile stays in its cache. A GPU needs enough work for each launch.
_TILE_ON_CPU, _TILE_ELSEWHERE = 1 << 12, 1 << 16

Arcs = tuple[Array, Array]


def _swapped(be: Backend, x: Array, axis: int) -> Array:
    """Exchange the first axis with `axis`, which is 0 or 1."""
    return be.xp.permute_dims(x, (1, 0, *range(2, x.ndim))) if axis else x


def _parts(be: Backend, x: Array, axis: int, most: int, fill: int = 0) -> Array:
    """Cut an axis into equal parts of at most `most`, and number them along a new first axis."""
    count = -(-x.shape[axis] // most)
    size = -(-x.shape[axis] // count)
    shape = (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    return _swapped(be, be.xp.reshape(padded(be, x, axis, count * size, fill), shape), axis)


def _joined(be: Backend, x: Array, axis: int, length: int) -> Array:
    """Undo `_parts`."""
    x = _swapped(be, x, axis)
    x = be.xp.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
    return x[:, :length, ...] if axis else x[:length, ...]


def _along_frames(be: Backend, score: Callable[..., Any], cells: int, *block: Array) -> Arcs:
    """Score a block of samples, tile by tile."""
    encoded, predicted, classes, key = block
    most = max(1, cells // (classes.shape[0] * classes.shape[2]))
    tiles = _parts(be, encoded, 1, most), _parts(be, classes, 1, most, SKIP_ROW)
    keys = draw(be, key, shape=tiles[0].shape[:1], form=WORDS)
    stay, move = be.map(lambda x, *rest: score(x, predicted, *rest), *tiles, keys)
    return _joined(be, stay, 1, classes.shape[1]), _joined(be, move, 1, classes.shape[1])


def _all_arcs(
    be: Backend, score: Callable[..., Any], cells: int, lengths: Any, *batch: Array
) -> Arcs:
    """Score a batch, block by block. Known `lengths` let each block be cut down to its samples."""
    (encoded, predicted, classes, key), xp = batch, be.xp
    count, steps, width = classes.shape
    most = max(1, cells // (steps * width))
    blocks = [_parts(be, x, 0, most) for x in (encoded, predicted)]
    blocks.append(_parts(be, classes, 0, most, SKIP_ROW))
    blocks.append(draw(be, key, shape=blocks[0].shape[:1], form=WORDS))
    if lengths is None:
        arcs = be.map(lambda *block: _along_frames(be, score, cells, *block), *blocks)
    else:
        size, results = blocks[0].shape[1], []
        for i, block in enumerate(zip(*map(be.unstack, blocks), strict=True)):
            t, u = (int(x[i * size : (i + 1) * size].max()) for x in lengths)
            block = block[0][:, :t, :], block[1][:, : u + 1, :], block[2][:, :t, : u + 1], block[3]
            found = _along_frames(be, score, cells, *block)
            results.append([padded(be, padded(be, x, 2, width), 1, steps) for x in found])
        arcs = tuple(xp.stack(column) for column in zip(*results, strict=True))
    return _joined(be, arcs[0], 0, count), _joined(be, arcs[1], 0, count)


def _vocabulary(be: Backend, join: Callable[..., Array], encoded: Array, predicted: Array) -> int:
    """Try the joiner on six cells."""
    shapes = (1, 2, 1, encoded.shape[-1]), (1, 1, 3, predicted.shape[-1])
    logits = join(be.full(shapes[0], 0, encoded.dtype), be.full(shapes[1], 0, predicted.dtype))
    if not be.owns(logits) or logits.ndim != 4 or tuple(logits.shape[:3]) != (1, 2, 3):
        found = tuple(logits.shape) if be.owns(logits) else f"a {type(logits).__name__}"
        raise ValueError(
            f"joiner must map {be.name} arrays of shapes {shapes[0]} and {shapes[1]} to logits of "
            f"shape (1, 2, 3, V), got {found}; broadcast its two inputs against each other"
        )
    return logits.shape[-1]


def _host_lengths(be: Backend, *lengths: Any) -> Any:
    """Return the lengths as NumPy arrays, if that costs no wait and shapes may follow them."""
    if be.compiles or is_tracing():
        return None
    known = [be.known(x) if be.owns(x) else to_host(x) for x in lengths]
    return None if any(x is None for x in known) else known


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
    topology
        "rnnt" or "rna". The options not listed here are those of `rnnt_loss`.
    tile_size
        The cells in a tile, of which one frame's are the least. By default 4,096 on a CPU and
        65,536 elsewhere.
    rng
        If given, the joiner gets a third argument: a key of each tile's own, as for dropout in JAX.

    Examples
    --------
    >>> encoded = predicted = np.zeros((1, 3, 4), np.float32)
    >>> rlcore.losses.tiled_transducer_loss(np.add, encoded, predicted, [[1, 2]], [3], [2]).round(4)
    array([5.1397], dtype=float32)
    """
    lengths = frames_lengths, labels_lengths
    be = resolve(encoded, predicted, labels, *lengths, rng, fastemit_lambda, delay_penalty)
    callback = be.callback(_checks.function("joiner", joiner))
    dtypes = [checks.own_dtype(be, x, encoded, predicted) for x in (encoded, predicted)]
    encoded, predicted = checks.read_pair(be, encoded=encoded, predicted=predicted)
    options = topology, average_frames, reduction, fastemit_lambda, delay_penalty, zero_infinity
    regularizers, ending = read_options(be, encoded.dtype, *options)
    default = _TILE_ON_CPU if be.platform in ("cpu", None) else _TILE_ELSEWHERE
    cells = default if tile_size is None else _checks.count("tile_size", tile_size)
    key = be.full((2,), 0, be.xp.uint32) if rng is None else single_key(be, rng)

    def join(encoded: Array, predicted: Array, key: Array = key) -> Array:
        # The inputs were widened, so that their gradients add up over the tiles in float32.
        inputs = cast_to(be, encoded, dtypes[0]), cast_to(be, predicted, dtypes[1])
        return callback(*inputs) if rng is None else callback(*inputs, key)

    def score(encoded: Array, predicted: Array, classes: Array, key: Array) -> Arcs:
        logits = join(encoded[:, :, None, :], predicted[:, None, :, :], key)
        stay, move = arcs_of(be, logits, classes, blank)
        return cast_to(be, stay, predicted.dtype), cast_to(be, move, predicted.dtype)

    @be.recomputed
    def tile(encoded: Array, predicted: Array, classes: Array, key: Array) -> Any:
        nothing = be.full(classes.shape, 0, predicted.dtype)
        operands = encoded, predicted, classes, key
        return be.when(be.xp.any(classes != SKIP_ROW), score, operands, (nothing, nothing))

    with be.scope():
        shape = (*encoded.shape[:2], predicted.shape[1], _vocabulary(be, join, encoded, predicted))
        blank = checks.read_blank(blank, shape[-1])
        samples, classes = layout.read_cells(be, shape, labels, lengths, blank)
        # Padding is zeroed, as a NaN in it would reach the gradient of the joiner's parameters.
        encoded = be.xp.where(along(be, classes[:, :, 0] != SKIP_ROW, encoded), encoded, 0.0)
        predicted = be.xp.where(along(be, classes[:, 0, :] != SKIP_ROW, predicted), predicted, 0.0)
        batch = encoded, predicted, classes, key
        known = _host_lengths(be, *lengths)
        arcs = _all_arcs(be, tile, cells, known, *batch) if shape[0] else score(*batch)
    callback.close()
    return grid_loss(be, *arcs, samples, regularizers, ending=ending)
