"""The methods of distributions over a finite set of actions."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, pick, select
from .._compile import eager, fused
from .._keys import single_key
from .._reduce import count_valid
from . import _tables
from ._base import Distribution, Readable

_pick = fused(pick)
_select = fused(select)
_entropy = fused(_tables.entropy)


def check_mask(be: Backend, mask: ArrayLike, shape: Shape) -> Array:
    """Return a mask, or None. It has `shape`, or is one row that serves all."""
    if mask is None:
        return None
    mask = _checks.flags(be, "mask", mask)
    return _checks.row_or_broadcast(be, "mask", mask, shape)


def check_logits_or_probs(be: Backend, logits: ArrayLike, probs: ArrayLike) -> tuple[str, Array]:
    """Return the name and value of whichever of the two was given."""
    if (logits is None) == (probs is None):
        given = "neither" if logits is None else "both"
        raise ValueError(f"exactly one of logits and probs must be given, got {given}")
    name, value = ("logits", logits) if probs is None else ("probs", probs)
    return name, _checks.floats(be, **{name: value})[0]


@eager
def _checked_table(
    be: Backend,
    logits: Array,
    mask: Array,
    temperature: ArrayLike,
    epsilon: ArrayLike,
    *,
    name: str,
    choice_axes: int,
) -> tuple[Array, Array]:
    """Return `_tables.from_logits`, after checking its settings and the logits called `name`."""
    batch = tuple(logits.shape[: logits.ndim - 1 - choice_axes])
    _checks.refuse_bool("temperature", temperature)
    greedy = False
    if isinstance(temperature, int | float) and temperature in (0, 1):  # no division needed
        greedy = temperature == 0
        temperature = None
    else:
        temperature = _checks.setting(be, "temperature", temperature, logits.dtype, shape=batch)
    if epsilon is not None:
        epsilon = _checks.setting(be, "epsilon", epsilon, logits.dtype, 0, 1, shape=batch)
    table, legal = _tables.from_logits(be, logits, mask, temperature, epsilon, greedy=greedy)
    # One bad logit makes its whole row NaN, so the first column shows them all.
    known = be.known(table)
    if known is not None and np.count_nonzero(np.isnan(known[..., 0])):
        row = np.argwhere(np.isnan(known[..., 0]))[0].tolist()
        raise ValueError(
            f"{name} must be finite for legal actions, got NaN or +inf in row {row}; "
            "mask those actions, or look for the overflow that made it"
        )
    return table, legal


def _check_chosen(be: Backend, actions: Array, sample_axes: int) -> Array:
    if (values := be.known(actions)) is not None and np.count_nonzero(values < 0):
        row = np.argwhere(values < 0)[0].tolist()[sample_axes:]
        raise ValueError(
            f"mask must leave an action to choose, got none in row {row}; "
            "a logit of -inf or a probability of 0 masks too"
        )
    return actions


@eager
def _checked_sample(be: Backend, key: Array, table: Array, *, shape: Shape) -> Array:
    return _check_chosen(be, _tables.sample(be, key, table, shape=shape), sample_axes=len(shape))


class Discrete(Distribution[ArrayT]):
    """A distribution over `A` actions, and the base class for your own.

    A subclass passes its logits to this constructor, and so gets every method, with a `kl` to and
    from any other discrete distribution.

    Parameters
    ----------
    logits, mask, temperature
        As for `Categorical`.

    Examples
    --------
    >>> class Squared(rlcore.distributions.Discrete):
    ...     def __init__(self, weights):
    ...         super().__init__(2 * rlcore.namespace(weights).log(weights))
    >>> Squared(np.array([1.0, 3.0])).probs
    array([0.1, 0.9])
    """

    # The table holds log-probabilities, of shape (..., A). If an action consists of independent
    # choices, it is (..., choices, A), and log-probabilities, entropy and KL sum over the choices.
    _calls_set_up = True
    _child_names = ("_table",)
    _choice_axes = 0  # 1 if the table has an axis of choices
    _table: Array
    _legal: Array  # flags shaped like the table, or None if its finite entries are the legal ones

    def __init__(
        self, logits: ArrayT, *, mask: ArrayLike = None, temperature: ArrayLike = 1.0
    ) -> None:
        be = resolve(logits, mask, temperature)
        values = _checks.classes("logits", *_checks.floats(be, logits=logits))
        self._set_up(be, logits)
        self._set_table(be, "logits", values, check_mask(be, mask, values.shape), temperature)

    def _set_table(
        self,
        be: Backend,
        name: str,
        logits: Array,
        mask: Array,
        temperature: ArrayLike = 1.0,
        epsilon: ArrayLike = None,
    ) -> None:
        self._table, self._legal = _checked_table(
            be, logits, mask, temperature, epsilon, name=name, choice_axes=self._choice_axes
        )

    @Readable
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is that of one sample's `log_prob`."""
        return tuple(self._table.shape[: self._table.ndim - 1 - self._choice_axes])

    def _sizes_shown(self) -> dict[str, Any]:
        return {"batch_shape": self.batch_shape, "num_actions": self._num_actions()}

    @Readable
    def logits(self) -> ArrayT:
        """Logits that give this distribution with no other option: its `log_probs`."""
        return self.log_probs

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of every action."""
        return self._table

    @property
    def probs(self) -> ArrayT:
        """The probability of every action."""
        be = resolve(self._table)
        with be.scope():
            return self._in_given_dtype(be, be.xp.exp(self.log_probs))

    def sample(self, rng: Any = None, shape: int | Shape = ()) -> ArrayT:
        """Draw actions.

        Parameters
        ----------
        rng
            A key, a generator, or None for the array library's global generator.
        shape
            How many to draw from each distribution. These axes come before the batch axes.

        Returns
        -------
        actions
            Integers. A row with no legal action raises, or gives -1 where values cannot be checked.
        """
        be = resolve(self._table, rng)
        shape = _checks.dimensions("shape", shape)
        return _checked_sample(be, single_key(be, rng), be.asarray(self._table), shape=shape)

    def mode(self) -> ArrayT:
        """Return the likeliest action, and the first of several."""
        be = resolve(self._table)
        return _check_chosen(be, _tables.mode(be, self._table), sample_axes=0)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions, and return their log-probabilities too."""
        actions = self.sample(rng, shape)
        return actions, self._log_probs_of_draws(actions)

    def _log_probs_of_draws(self, actions: Array) -> Array:
        be = resolve(actions)
        return self._sum_choices(be, _pick(be, be.asarray(self._table), be.asarray(actions)))

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability of the actions `x`, which may have extra leading axes."""
        be = resolve(self._table, x)
        x = self._check_actions(be, x)
        shape = self._table.shape[:-1]
        if x.ndim == len(shape):
            x = _checks.broadcast(be, "x", x, shape, " like a sample", exact=self._choice_axes)
        else:
            _checks.ends_with("x", x, shape, "like a sample")
        # Known actions have been checked. Others may be out of range, for which `pick` gives NaN.
        look_up = _pick if be.known(x) is None else _select
        return self._sum_choices(be, look_up(be, be.asarray(self._table), x))

    def _check_actions(self, be: Backend, x: ArrayLike) -> Array:
        return _checks.indices(be, "x", x, self._table.shape[-1])

    def _sum_choices(self, be: Backend, x: Array) -> Array:
        if not self._choice_axes:
            return x
        with be.scope():
            return be.sum_last(x)

    def entropy(self, clip: ArrayLike = None) -> ArrayT:
        """Return the entropy, or ``min(entropy, clip * log(number of legal actions))``."""
        be = resolve(self._table, clip)
        table = be.asarray(self._table)
        entropy = self._sum_choices(be, _entropy(be, table))
        if clip is None:
            return entropy
        clip = _checks.setting(be, "clip", clip, table.dtype, shape=entropy.shape, allow_bool=False)
        with be.scope():
            legal = table != -math.inf if self._legal is None else be.asarray(self._legal)
            max_entropy = self._sum_choices(be, be.xp.log(count_valid(be, legal, table, -1)))
        return _clip_entropy(be, entropy, clip, max_entropy)

    def kl(self, other: "Discrete[Any]") -> ArrayT:
        """Return ``KL(self || other)``, for any discrete `other` over the same actions.

        It is infinite where `other` rules out an action that this distribution can take.
        """
        if not isinstance(other, Discrete):
            raise TypeError(f"other must be a discrete distribution, got {type(other).__name__}")
        be = resolve(self._table, other._table)
        if self._num_actions() != other._num_actions():
            raise ValueError(
                f"other must have the same actions, {self._num_actions()} of them, "
                f"got {other._num_actions()}"
            )
        log_p, log_q = _checks.floats(be, self=self._table, other=other._table)
        log_p, log_q = _checks.both_ways(
            be, log_p, "other's log_probs", log_q, 1 + self._choice_axes
        )
        return self._sum_choices(be, _tables.kl(be, log_p, log_q))

    def _num_actions(self) -> int | tuple[int, ...]:
        return self._table.shape[-1]


@fused
def _clip_entropy(be: Backend, entropy: Array, clip: Array, max_entropy: Array) -> Array:
    limit = be.xp.where(max_entropy == 0, 0.0, clip * max_entropy)  # `clip` may be infinite
    return be.xp.where(be.xp.isnan(clip), clip, clamp(be, entropy, high=limit))
