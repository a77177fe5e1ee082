"""Categorical draws as one-hot vectors, with straight-through gradients."""

from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve, tree_node

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, cast_to, frozen
from .._compile import fused
from ._discrete import Discrete, check_mask

#: How far a vector may be from one-hot. Other libraries' straight-through samples are off by a
#: rounding error, which in bfloat16 is large.
_TOLERANCE = 0.01


@fused
def _one_hot(be: Backend, actions: Array, log_probs: Array, *, dtype_name: str) -> Array:
    """Return one-hot vectors whose gradient is that of the probabilities."""
    probs = be.xp.exp(log_probs)
    is_chosen = actions[..., None] == be.arange(log_probs.shape[-1])
    vectors = be.xp.astype(is_chosen, probs.dtype) + (probs - be.stop_gradient(probs))
    return cast_to(be, vectors, be.dtype(dtype_name))


@fused
def _index_of_the_one(be: Backend, x: Array) -> Array:
    """Return the action that each one-hot vector stands for, or -1 if it is not one-hot."""
    xp, actions = be.xp, be.xp.argmax(x, axis=-1)
    one_hot = xp.astype(actions[..., None] == be.arange(x.shape[-1]), x.dtype)
    return xp.where(be.sum_last(xp.abs(x - one_hot)) < _TOLERANCE, actions, -1)


@tree_node
class OneHotCategorical(Discrete[ArrayT]):
    """A categorical distribution whose actions are one-hot vectors, such as Dreamer's latents.

    Over the legal actions, with the straight-through estimator (Bengio et al. 2013)::

        probs = (1 - unimix) * softmax(logits) + unimix / number of legal actions
        vector = one_hot(action) + (probs - stop_gradient(probs))

    So a vector holds exactly 0 and 1. For several latents, give logits of shape
    ``(..., latents, A)``, and sum `log_prob`, entropy and KL over their last axis.

    Gradients: `logits` and `unimix` carry gradient into every result, the vectors of `sample` and
    `mode` included. The vectors that are passed to `log_prob` get none.

    Parameters
    ----------
    logits : array (..., A)
        Unnormalised log-probabilities of `A` actions, after any batch axes. A logit of ``-inf``
        masks its action; a logit of 0 masks nothing. NaN or ``+inf`` for a legal action raises.
    mask : bool array (..., A) or (A,), default None
        True for legal actions. The others have probability exactly 0 and get gradient 0, whatever
        their entries hold.
    unimix : float or array (...), default 0.0
        In ``[0, 1]``: the share of the uniform distribution that is mixed in, which bounds
        log-probabilities and KL (Hafner et al. 2023).

    Examples
    --------
    >>> rlcore.distributions.OneHotCategorical([0.0, 99.0, 0.0]).sample(rlcore.random.key(0))
    array([0., 1., 0.], dtype=float32)
    """

    def __init__(self, logits: ArrayT, *, mask: ArrayLike = None, unimix: ArrayLike = 0.0) -> None:
        be = resolve(logits, mask, unimix)
        values = _checks.classes("logits", *_checks.floats(be, logits=logits))
        epsilon = None
        if type(unimix) is not float or unimix != 0:
            batch = tuple(values.shape[:-1])
            epsilon = _checks.setting(be, "unimix", unimix, values.dtype, 0, 1, shape=batch)
        self._set_up(be, logits)
        self._set_table(be, "logits", values, check_mask(be, mask, values.shape), epsilon=epsilon)

    def _vectors(self, actions: Array, reparameterize: bool = True) -> ArrayT:
        be, stop = resolve(actions), not _checks.switch("reparameterize", reparameterize)
        log_probs = frozen(be, be.asarray(self._table), stop)
        return _one_hot(be, be.asarray(actions), log_probs, dtype_name=self._dtype)

    def sample(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> ArrayT:
        """Draw one-hot vectors.

        A row with no legal action raises, or gives zeros where values cannot be checked.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True the vectors have the gradient of `probs`. If False they are constants.

        Returns
        -------
        vectors : array (*shape, *batch_shape, A)
            One-hot over `A` actions, in the dtype of the logits.
        """
        return self._vectors(super().sample(rng, shape), reparameterize)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = (), *, reparameterize: bool = True
    ) -> tuple[ArrayT, ArrayT]:
        """Draw vectors as `sample` does, and return their log-probabilities too.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.
        reparameterize : bool, default True
            If True the vectors have the gradient of `probs`. If False they are constants.

        Returns
        -------
        vectors : array (*shape, *batch_shape, A)
            One-hot over `A` actions, in the dtype of the logits.
        log_probs : array (*shape, *batch_shape)
            The same as ``log_prob(vectors)``. Their gradient does not depend on `reparameterize`.
        """
        actions = super().sample(rng, shape)
        return self._vectors(actions, reparameterize), self._log_probs_of_draws(actions)

    def mode(self) -> ArrayT:
        """Return the likeliest action as a one-hot vector. Among equals, that is the first.

        Returns
        -------
        vectors : array (*batch_shape, A)
            One-hot over `A` actions, with the gradient of `probs`.
        """
        return self._vectors(super().mode())

    def _check_actions(self, be: Backend, x: ArrayLike) -> Array:
        """Return the indices of one-hot vectors, through which no gradient reaches the vectors."""
        (x,) = _checks.floats(be, x=x)
        _checks.ends_with("x", x, self._table.shape[-1:], "as a one-hot vector")
        if x.ndim < self._table.ndim:
            _checks.ends_with("x", x, self._table.shape, "like a sample")
        actions = be.asarray(_index_of_the_one(be, be.stop_gradient(x)))
        if (known := be.known(actions)) is not None and np.count_nonzero(known < 0):
            raise ValueError(
                f"x must be one-hot, but row {np.argwhere(known < 0)[0].tolist()} is not"
            )
        return actions
