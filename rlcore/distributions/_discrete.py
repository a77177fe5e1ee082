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
from ._base import Distribution, OverridableProperty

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
    """Return log-probabilities and legal flags, after checking the settings and the logits.

    `name` is the argument that the logits came in, for error messages.
    """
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
    """Raise for an action of -1, which marks a row with no legal action, if it can be checked."""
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
    """The base class of distributions over a finite set of actions, and of your own.

    A subclass passes its logits to this constructor, and so gets every method, with a `kl` to and
    from any other discrete distribution. The probabilities are ``softmax(logits / temperature)``
    over the legal actions.

    Gradients: `logits` and `temperature` carry gradient into probabilities, log-probabilities,
    entropy and KL. Actions carry none.

    Parameters
    ----------
    logits : array (..., A)
        Unnormalised log-probabilities of `A` actions, after any batch axes. A logit of ``-inf``
        masks its action; a logit of 0 masks nothing. NaN or ``+inf`` for a legal action raises.
    mask : bool array (..., A) or (A,), default None
        True for legal actions. The others have probability exactly 0 and get gradient 0, whatever
        their entries hold.
    temperature : float or array (...), default 1.0
        At least 0. A temperature of 0 is greedy, and splits ties evenly.

    Examples
    --------
    >>> class Squared(rlcore.distributions.Discrete):
    ...     def __init__(self, weights):
    ...         super().__init__(2 * rlcore.namespace(weights).log(weights))
    >>> Squared(np.array([1.0, 3.0])).probs
    array([0.1, 0.9])
    """

    _calls_set_up = True
    _child_names = ("_table",)
    _choice_axes = 0  # 1 if the table has an axis of choices
    # Every action's log-probability, of shape (..., A). If an action consists of independent
    # choices, it is (..., choices, A), and log-probabilities, entropy and KL sum over the choices.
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

    @OverridableProperty
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is that of one sample's `log_prob`."""
        return tuple(self._table.shape[: self._table.ndim - 1 - self._choice_axes])

    def _sizes_shown(self) -> dict[str, Any]:
        return {"batch_shape": self.batch_shape, "num_actions": self._num_actions()}

    @OverridableProperty
    def logits(self) -> ArrayT:
        """Normalised logits, equal to `log_probs`. Mask, temperature and epsilon are included."""
        return self.log_probs

    @property
    def log_probs(self) -> ArrayT:
        """The log-probability of each action, of shape ``(..., A)``: ``-inf`` if it is masked."""
        return self._table

    @property
    def probs(self) -> ArrayT:
        """The probabilities, ``exp(log_probs)``, in the shape and dtype of the given logits."""
        be = resolve(self._table)
        with be.scope():
            return self._in_given_dtype(be, be.xp.exp(self.log_probs))

    def sample(self, rng: Any = None, shape: int | Shape = ()) -> ArrayT:
        """Draw actions.

        A draw inverts the cumulative distribution at one float32 uniform, so it resolves
        probabilities to about 1e-7. A row with no legal action raises, or gives -1 where values
        cannot be checked (under a compiler, or on a GPU).

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.

        Returns
        -------
        actions : int array (*shape, *batch_shape)
            They carry no gradient. A `MultiCategorical` adds a last axis, of its choices.
        """
        be = resolve(self._table, rng)
        shape = _checks.dimensions("shape", shape)
        return _checked_sample(be, single_key(be, rng), be.asarray(self._table), shape=shape)

    def mode(self) -> ArrayT:
        """Return the likeliest action. Among equally likely actions, that is the first.

        A row with no legal action raises, or gives -1 where values cannot be checked.

        Returns
        -------
        actions : int array (*batch_shape)
            A `MultiCategorical` adds a last axis, of its choices.
        """
        be = resolve(self._table)
        return _check_chosen(be, _tables.mode(be, self._table), sample_axes=0)

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions as `sample` does, and return their log-probabilities too.

        Parameters
        ----------
        rng : key, generator or None, default None
            A key from `rlcore.random.key` or JAX, which always repeats its draw; an rlcore, NumPy
            or Torch generator, which advances; or None for the array library's global generator
            (JAX has none). Under a compiler or `vmap` it must be a key.
        shape : int or tuple of int, default ()
            How many actions to draw from each distribution. These axes come before the batch axes.

        Returns
        -------
        actions : int array (*shape, *batch_shape)
            They carry no gradient. A `MultiCategorical` adds a last axis, of its choices.
        log_probs : array (*shape, *batch_shape)
            The same as ``log_prob(actions)``, gradient included.
        """
        actions = self.sample(rng, shape)
        return actions, self._log_probs_of_draws(actions)

    def _log_probs_of_draws(self, actions: Array) -> Array:
        be = resolve(actions)
        return self._sum_choices(be, _pick(be, be.asarray(self._table), be.asarray(actions)))

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability of actions.

        Parameters
        ----------
        x : int array (..., *batch_shape)
            Actions shaped like a sample, with any extra leading axes. So a `MultiCategorical` takes
            a last axis of choices, and a `OneHotCategorical` takes one-hot vectors. An action that
            is out of range raises, or gives NaN where values cannot be checked.

        Returns
        -------
        log_probs : array (..., *batch_shape)
            ``-inf`` for a masked action.
        """
        be = resolve(self._table, x)
        x = self._check_actions(be, x)
        shape = self._table.shape[:-1]
        if x.ndim == len(shape):
            x = _checks.broadcast(be, "x", x, shape, " like a sample", exact=self._choice_axes)
        else:
            _checks.ends_with("x", x, shape, "like a sample")
        # Actions that could not be checked may be out of range, for which `pick` gives NaN.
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
        """Return the entropy, ``-sum(p * log(p))`` over the legal actions.

        Parameters
        ----------
        clip : float or array (*batch_shape), default None
            If given, the result is ``min(entropy, clip * log(number of legal actions))``. An
            entropy bonus then stops pushing once the entropy reaches that share of its maximum.

        Returns
        -------
        entropy : array (*batch_shape)
            In nats. It is 0 for a row with no legal action.
        """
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
        """Return ``KL(self || other) = sum(p * (log(p) - log(q)))``, where `q` is of `other`.

        Gradients: the parameters of both distributions carry gradient.

        Parameters
        ----------
        other : Discrete
            Any discrete distribution over the same actions. Its batch must have as many axes as
            this one's. An axis of length 1 on either side broadcasts.

        Returns
        -------
        kl : array (*batch_shape)
            In nats. It is infinite where `other` rules out an action that this distribution can
            take, and 0 where either has no legal action.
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
