"""The Huber and quantile losses."""

from rlcore_backends import Array, Backend, primitive

from .outputs import like_first, without_last_axis
from .targets import of_action


@primitive(like_first, differentiable=True, slopes=1, eager_only=True)
def huber(be: Backend, x: Array, delta: Array) -> tuple[Array]:
    """Return the Huber loss of each entry, for a scalar `delta`."""
    xp = be.xp
    clipped = xp.where(xp.abs(x) <= delta, x, xp.where(x < 0, -delta, delta))
    return (clipped * (x - 0.5 * clipped),)


@primitive(without_last_axis, differentiable=True, slopes=1, eager_only=True)
def quantile_losses(
    be: Backend, dist: Array, action: Array, taus: Array, targets: Array, kappa: Array
) -> tuple[Array]:
    """Return the loss of each quantile of the `action` taken, averaged over the targets.

    `dist` has shape ``(..., N, A)``, its levels `taus` ``(..., N)`` or ``(N,)``, and `targets`
    ``(..., M)``. The kernel never holds the ``N * M`` errors.
    """
    xp = be.xp
    errors = targets[..., None] - of_action(be, dist, action)[..., None, :]
    # One of the two terms is 0. A `where` between them would slow XLA's gradient by a third.
    (smooth,) = huber.portable(be, xp.where(kappa == 0, 0.0, errors), kappa)
    penalties = smooth + xp.abs(xp.where(kappa == 0, errors, 0.0))
    # The mean over targets is folded into the weights, as a sum may overflow where a mean does not.
    num_targets, taus = targets.shape[-1], taus[..., None, :]
    weights = xp.where(errors < 0, (1 - taus) / num_targets, taus / num_targets)
    return (xp.sum(weights * penalties, axis=-2),)
