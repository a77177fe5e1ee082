"""Turning fitness into weights by rank, so that neither its scale nor its outliers matter."""

from rlcore_backends import Array, Backend, resolve

from .. import _checks
from .._array_ops import ArrayT, along, cast_to
from .._compile import fused
from .._primitives.ranks import rank_counts
from ._selection import check_fitness

_MAX_PAIRWISE = 512  # beyond this many members, sorting is faster than comparing all pairs


def _better_and_worse(be: Backend, fitness: Array) -> tuple[Array, ...]:
    """Return, for each member, how many members are fitter and how many are less fit."""
    is_small = fitness.shape[-1] <= _MAX_PAIRWISE
    return (rank_counts if is_small else rank_counts.portable)(be, fitness)


def weights_by_rank(be: Backend, fitness: Array, table: Array) -> Array:
    """Return each member's row of `table`, whose first axis lists weights from the best rank on.

    Members that tie share the mean of their ranks' weights, so that no index is favoured.
    """
    better, worse = _better_and_worse(be, fitness)
    last = (fitness.shape[0] - 1) - worse  # a tie covers the rows from `better` to `last`
    totals, own = be.cumsum(table, 0), be.take(table, better)
    ties = along(be, cast_to(be, last - better + 1, table.dtype), table)
    return (own + (be.take(totals, last) - be.take(totals, better))) / ties


@fused
def centered(be: Backend, fitness: Array, *, dtype_name: str) -> Array:
    """Return `centered_ranks` of a checked fitness."""
    better, worse = _better_and_worse(be, fitness)
    return be.xp.astype(worse - better, be.dtype(dtype_name)) / (2 * max(fitness.shape[-1] - 1, 1))


def centered_ranks(fitness: ArrayT) -> ArrayT:
    """Replace fitness by ranks that are centred on 0, as `OpenES` does (Salimans et al. 2017).

    Where the worst of `P` members has rank 0::

        centered_rank = rank / (P - 1) - 0.5

    Members that tie share their mean rank, so the results always sum to 0, and are all 0 if no
    member is better than another.

    Gradients: the ranks carry none to `fitness`.

    Parameters
    ----------
    fitness : array (..., P)
        A score for each of `P` members. Higher is better, and NaN ranks last, below -inf.

    Returns
    -------
    ranks : array (..., P)
        From -0.5 to 0.5. In float32, unless `fitness` is float64.

    Examples
    --------
    >>> rlcore.evolution.centered_ranks([1.0, np.nan, 7.0, 7.0, -np.inf])
    array([ 0.   , -0.5  ,  0.375,  0.375, -0.25 ], dtype=float32)
    """
    be = resolve(fitness)
    values = check_fitness(be, fitness)
    return centered(be, values, dtype_name=be.dtype_name(_checks.working_dtype(be, fitness)))
