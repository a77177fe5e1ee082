"""The methods of distributions over a finite set of actions."""

import math
from typing import Any

import numpy as np

from rlcore_backends import Array, Backend, Shape, resolve

from .. import _checks
from .._array_ops import ArrayLike, ArrayT, clamp, pick, select
from .._compile import fused
from .._keys import single_key
from .._reduce import count_valid
from . import _tables
from ._base import Distribution

_pick, _select = fused(pick), fused(select)


def read_mask(be: Backend, mask: ArrayLike, like: Array) -> Array:
    """Return a mask, or None. It has the shape of `like`, or is one row that serves all."""
    if mask is None:
        return None
    mask = _checks.flags(be, "mask", mask)
    return _checks.has_shape("mask", mask, like.shape[-1:] if mask.ndim == 1 else like.shape)


def read_logits(be: Backend, logits: ArrayLike, probs: ArrayLike) -> tuple[str, Array]:
    """Return the name and value of whichever of the two was given."""
    if (logits is None) == (probs is None):
        given = "neither" if logits is None else "both"
        raise ValueError(f"exactly one of logits and probs must be given, got {given}")
    name, value = ("logits", logits) if probs is None else ("probs", probs)
    return name, _checks.floats(be, **{name: value})[0]


class Discrete(Distribution[ArrayT]):
    """A table of log-probabilities. `_factors` of its axes, before the last, make up one action."""

    _factors = 0
    _table: Array
    _legal: Array

    def _fill(
        self,
        be: Backend,
        name: str,
        logits: Array,
        mask: Array,
        temperature: ArrayLike = 1.0,
        epsilon: ArrayLike = None,
    ) -> None:
        batch = tuple(logits.shape[: logits.ndim - 1 - self._factors])
        _checks.refuse_bool("temperature", temperature)
        plain = isinstance(temperature, int | float) and temperature in (0, 1)
        greedy = plain and temperature == 0
        if plain:
            temperature = None
        else:
            temperature = _checks.setting(be, "temperature", temperature, logits.dtype, shape=batch)
        if epsilon is not None:
            epsilon = _checks.setting(be, "epsilon", epsilon, logits.dtype, 0, 1, shape=batch)
        self._table, self._legal = _tables.from_logits(
            be, logits, mask, temperature, epsilon, greedy=greedy
        )
        if (table := be.known(self._table)) is not None and np.count_nonzero(
            np.isnan(table[..., 0])
        ):
            row = np.argwhere(np.isnan(table[..., 0]))[0].tolist()
            raise ValueError(
                f"{name} must be finite for legal actions, got NaN or +inf in row {row}; "
                "mask those actions, or look for the overflow that made it"
            )

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of every action."""
        return self._table

    @property
    def probs(self) -> ArrayT:
        """The probability of every action."""
        be = resolve(self._table)
        with be.scope():
            return self._as_given(be, be.xp.exp(self.log_probs))

    def sample(self, rng: Any = None, shape: int | Shape = ()) -> ArrayT:
        """Draw actions, with `shape` before the batch axes.

        A row with no legal action raises, or gives -1 where values cannot be checked.
        """
        be, shape = resolve(self._table, rng), _checks.dimensions("shape", shape)
        key, table = single_key(be, rng), be.asarray(self._table)
        return self._chosen(be, _tables.sample(be, key, table, shape=shape), len(shape))

    def mode(self) -> ArrayT:
        """Return the likeliest action, and the first of several."""
        be = resolve(self._table)
        return self._chosen(be, _tables.mode(be, self._table), 0)

    def _chosen(self, be: Backend, actions: Array, sample_axes: int) -> Array:
        if (values := be.known(actions)) is not None and np.count_nonzero(values < 0):
            row = np.argwhere(values < 0)[0].tolist()[sample_axes:]
            raise ValueError(f"mask must leave an action to choose, got none in row {row}")
        return actions

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions, and return their log-probabilities too."""
        actions = self.sample(rng, shape)
        be = resolve(actions)
        return actions, self._joint(be, _pick(be, be.asarray(self._table), be.asarray(actions)))

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability of the actions `x`, which may have extra leading axes."""
        be = resolve(self._table, x)
        x = _checks.ends_with("x", self._actions(be, x), self._table.shape[:-1], "like a sample")
        read = _pick if be.known(x) is None else _select  # what is known has been checked
        return self._joint(be, read(be, be.asarray(self._table), x))

    def _actions(self, be: Backend, x: ArrayLike) -> Array:
        return _checks.indices(be, "x", x, self._table.shape[-1])

    def _joint(self, be: Backend, x: Array) -> Array:
        if not self._factors:
            return x
        with be.scope():
            return be.sum_last(x)

    def entropy(self, clip: ArrayLike = None) -> ArrayT:
        """Return the entropy, or ``min(entropy, clip * log(number of legal actions))``."""
        be = resolve(self._table, clip)
        table = be.asarray(self._table)
        entropy = self._joint(be, _entropy(be, table))
        if clip is None:
            return entropy
        clip = _checks.setting(be, "clip", clip, table.dtype, shape=entropy.shape, allow_bool=False)
        with be.scope():
            legal = table != -math.inf if self._legal is None else be.asarray(self._legal)
            most = self._joint(be, be.xp.log(count_valid(be, legal, table, -1)))
        return _limited(be, entropy, clip, most)

    def kl(self, other: "Discrete[Any]") -> ArrayT:
        """Return ``KL(self || other)``, for any discrete `other` over the same actions.

        It is infinite where `other` rules out an action that this distribution can take.
        """
        if not isinstance(other, Discrete):
            raise TypeError(f"other must be a discrete distribution, got {type(other).__name__}")
        be = resolve(self._table, other._table)
        if self._space() != other._space():
            raise ValueError(
                f"other must have the same actions, {self._space()} of them, got {other._space()}"
            )
        p, q = _checks.floats(be, self=self._table, other=other._table)
        _checks.has_shape("other's log_probs", q, p.shape)
        return self._joint(be, _tables.kl(be, p, q))

    def _space(self) -> Any:
        return self._table.shape[-1]


_entropy = fused(_tables.entropy)


@fused
def _limited(be: Backend, entropy: Array, clip: Array, most: Array) -> Array:
    limit = be.xp.where(most == 0, 0.0, clip * most)
    return be.xp.where(be.xp.isnan(clip), clip, clamp(be, entropy, high=limit))
