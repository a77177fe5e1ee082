"""The exact loss and alignment, with the joiner evaluated one tile of cells at a time."""

from collections.abc import Callable
from typing import Any

from rlcore_backends import resolve

from ... import _checks
from ..._array_ops import ArrayLike, ArrayT
from ..._topologies import TopologyLike, check_topology
from . import checks
from .planes import align_from_planes, loss_from_planes
from .reduction import check_options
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
    """Return the exact transducer loss, without ever storing the joiner's whole output.

    The loss and its gradient are those of::

        logits = joiner(encoded[:, :, None], predicted[:, None])
        rnnt_loss(logits, labels, frames_lengths, labels_lengths, from_logits=True)

    But the joiner runs on one tile of cells at a time, and only a few scores of each cell are kept.
    The backward pass runs it again, with the same Torch dropout masks and autocast setting. So
    memory holds one tile and a few ``(N, T, U)`` arrays. Tiles that are all padding are skipped.

    Gradients: `encoded`, `predicted` and whatever parameters `joiner` uses carry gradient. Only a
    first derivative in reverse mode exists; any other raises.

    Parameters
    ----------
    joiner : callable
        A function or module that maps ``(n, t, 1, H)`` and ``(n, 1, u, H')`` to logits
        ``(n, t, u, V)``, each cell from its own two vectors. Batch normalisation would see single
        tiles. It is first tried once on zeros, to learn `V`.
    encoded : array (N, T, H)
        The encoder's output, for `N` samples of at most `T` frames. Padding may hold anything.
    predicted : array (N, U, H')
        The predictor's output after 0 to ``U - 1`` labels. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    tile_size : int, default None
        The number of cells in a tile, though a tile always holds at least one whole frame. None
        means 4,096 on a CPU and 65,536 elsewhere.
    rng : key or generator, default None
        If given, the joiner gets a third argument: a key of each tile's own, as for dropout in JAX.
    average_frames : bool, default False
        Divide each sample's cost by its number of frames, before the reduction.
    reduction : str, default None
        None or "none" for each sample's cost, "sum", "mean" over the batch, or "mean_volume": the
        sum, divided by the batch's number of labels.
    fastemit_lambda : float, default 0.0
        At least 0. Scales the gradient of emitting labels by ``1 + fastemit_lambda``, so that the
        model learns to emit sooner (FastEmit, Yu et al. 2021). The cost does not change.
    delay_penalty : float, default 0.0
        Adds ``delay_penalty * ((frames - 1) / 2 - t)`` to the log-probability of a label on frame
        `t`, which favours early labels (Kang et al. 2022).
    zero_infinity : bool, default False
        Let a sample with no path cost 0 instead of infinity. Its gradient is 0 either way.

    Returns
    -------
    loss : array (N,) or ()
        Each sample's cost, or a scalar after a reduction. Half precision gives float32.

    Raises
    ------
    ValueError
        If a length or a label is out of range. The message names the sample. Where values cannot be
        checked (under a compiler, or on a GPU), that sample costs NaN with gradient 0 instead, and
        the other samples are right.

    Notes
    -----
    - In JAX, call it under `jit`.
    - Torch on a GPU skips padding only if the lengths are lists or NumPy arrays.
    - Under `torch.func` it is exact but saves no memory, since checkpoints do not work there.
    - `torch.compile` makes a new graph for each batch size, even with ``dynamic=True``.
    - A joiner wrapped in `DistributedDataParallel` broadcasts its buffers once for all tiles. Pass
      that module itself. The processes may hang if a closure calls the module's `forward` method,
      or calls the module in any way while the loss is under `torch.compile`.
    - A joiner that is an FSDP unit of its own waits for the other processes in every tile, so the
      call raises if their numbers of tiles differ. Shard the joiner with the module that computes
      the loss. `SyncBatchNorm` is refused.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> encoded, predicted = rng.normal(size=(1, 50, 8)), rng.normal(size=(1, 3, 8))
    >>> weight, targets = rng.normal(size=(8, 5)), ([[1, 2]], [50], [2])
    >>> def joiner(encoded, predicted):
    ...     return np.tanh(encoded + predicted) @ weight
    >>> loss = rlcore.losses.tiled_transducer_loss(joiner, encoded, predicted, *targets)
    >>> logits = joiner(encoded[:, :, None], predicted[:, None])
    >>> np.allclose(loss, rlcore.losses.rnnt_loss(logits, *targets, from_logits=True))
    True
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
    return loss_from_planes(be, planes, samples, fastemit_scale, delay_penalty, options=options)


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
    """Return each label's frame on the likeliest path, without storing the joiner's whole output.

    It is `transducer_align` of the logits ``joiner(encoded[:, :, None], predicted[:, None])``. The
    joiner runs on one tile of cells at a time, as in `tiled_transducer_loss`.

    Gradients: the result is integers, and carries none.

    Parameters
    ----------
    joiner : callable
        A function or module that maps ``(n, t, 1, H)`` and ``(n, 1, u, H')`` to logits
        ``(n, t, u, V)``, each cell from its own two vectors. Batch normalisation would see single
        tiles. It is first tried once on zeros, to learn `V`.
    encoded : array (N, T, H)
        The encoder's output, for `N` samples of at most `T` frames. Padding may hold anything.
    predicted : array (N, U, H')
        The predictor's output after 0 to ``U - 1`` labels. Padding may hold anything.
    labels : int array (N, U - 1)
        Each sample's target classes, none of which is a blank. Padding may hold anything.
    frames_lengths : int array (N,)
        Each sample's number of frames, from 1 to `T`.
    labels_lengths : int array (N,)
        Each sample's number of labels, from 0 to ``U - 1``.
    topology : str or TDT or MultiBlank, default "rnnt"
        The arcs of the lattice: "rnnt", "rna" (or "modified"), "constrained", a `TDT` or a
        `MultiBlank`, as in `rnnt_loss`.
    blank : int, default 0
        The blank's class. A negative one counts from the end of the tokens. With only two classes
        that is refused, since to warp-rnnt it means input that is already gathered.
    tile_size : int, default None
        The number of cells in a tile, though a tile always holds at least one whole frame. None
        means 4,096 on a CPU and 65,536 elsewhere.
    rng : key or generator, default None
        If given, the joiner gets a third argument: a key of each tile's own, as for dropout in JAX.

    Returns
    -------
    frames : int array (N, U - 1)
        Each label's frame. Padding gets -1, as does every label of a sample with no path.

    Examples
    --------
    >>> encoded, predicted = np.zeros((1, 4, 3)), np.zeros((1, 2, 3))
    >>> encoded[0, :, 1] = -9, -9, 0, -9  # class 1 is unlikely except on frame 2
    >>> rlcore.losses.tiled_transducer_align(np.add, encoded, predicted, [[1]], [4], [1])
    array([[2]])
    """
    batch = encoded, predicted, labels, frames_lengths, labels_lengths
    be, checked_topology = resolve(*batch, rng), check_topology(topology)
    planes, samples = score_by_tiles(
        be, joiner, *batch, topology=checked_topology, blank=blank, tile_size=tile_size, rng=rng
    )
    return align_from_planes(be, planes, samples, topology=checked_topology)
