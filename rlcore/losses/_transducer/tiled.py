"""The exact loss and alignment, with the joiner evaluated one tile of cells at a time."""

from collections.abc import Callable
from typing import Any

from rlcore_backends import resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT
from ..._topologies import TopologyLike, check_topology
from . import checks
from .grid import check_options, grid_align, grid_loss
from .tiles import score_by_tiles


def tiled_transducer_loss(
    joiner: Callable[..., Any],
    encoded: ArrayT,
    predicted: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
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

    Only a few scores of each cell are kept, and the backward pass evaluates each tile again. The
    gradient is that of `rnnt_loss`, and reaches both inputs and whatever parameters the joiner
    uses. Tiles that are all padding are skipped. For Torch tensors on a GPU that takes lengths
    given as lists or NumPy arrays.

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
        Any that `rnnt_loss` takes. The options not listed here are those of `rnnt_loss`.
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
    options = check_options(
        topology=check_topology(topology),
        average_frames=average_frames,
        zero_infinity=zero_infinity,
        reduction=reduction,
    )
    fastemit_scale, delay_penalty = checks.check_regularizers(
        be, fastemit_lambda, delay_penalty, _checks.working_dtype(be, encoded, predicted)
    )
    batch = encoded, predicted, labels, frames_lengths, labels_lengths
    planes, samples = score_by_tiles(
        be, joiner, *batch, topology=options.topology, blank=blank, tile_size=tile_size, rng=rng
    )
    return grid_loss(be, planes, samples, fastemit_scale, delay_penalty, options=options)


def tiled_transducer_align(
    joiner: Callable[..., Any],
    encoded: ArrayT,
    predicted: ArrayLike,
    labels: ArrayLike,
    frames_lengths: ArrayLike,
    labels_lengths: ArrayLike,
    *,
    topology: TopologyLike = "rnnt",
    blank: int = 0,
    tile_size: int | None = None,
    rng: Any = None,
) -> ArrayT:
    """Return `transducer_align` of the joiner's logits, without storing those.

    The arguments are those of `tiled_transducer_loss`.

    Returns
    -------
    frames
        Shape ``(N, U - 1)``. Padding gets -1, as does every label of a sample with no path.

    Examples
    --------
    >>> encoded, predicted = np.zeros((1, 4, 3)), np.zeros((1, 2, 3))
    >>> encoded[0, :, 1] = -9, -9, 0, -9
    >>> rlcore.losses.tiled_transducer_align(np.add, encoded, predicted, [[1]], [4], [1])
    array([[2]])
    """
    batch = encoded, predicted, labels, frames_lengths, labels_lengths
    be, arcs = resolve(*batch, rng), check_topology(topology)
    planes, samples = score_by_tiles(
        be, joiner, *batch, topology=arcs, blank=blank, tile_size=tile_size, rng=rng
    )
    return grid_align(be, planes, samples, topology=arcs)
