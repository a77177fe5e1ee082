"""What all distributions share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self

import numpy as np

from rlcore_backends import Array, Backend, Shape, adapter_of, imported, resolve, tree_node, trees

from .. import _checks
from .._array_ops import ArrayLike, ArrayT


def _is_array(x: Any) -> bool:
    """A NumPy scalar, such as the `n` of a Gymnasium space, counts as a number instead."""
    return adapter_of(x) is not None and not isinstance(x, np.generic)


def _holds_arrays(value: Any) -> bool:
    return _is_array(value) or any(
        _is_array(leaf) or isinstance(leaf, Distribution)
        for leaf in trees.leaves(value, is_leaf=lambda x: isinstance(x, Distribution))
    )


def _snapshot(constant: Any) -> Any:
    """Copy lists, dicts and sets, so that changing one in place cannot alter a compiler's cache."""
    if type(constant) in (list, tuple, set):
        return type(constant)([_snapshot(x) for x in constant])
    if type(constant) is dict:
        return {key: _snapshot(x) for key, x in constant.items()}
    return constant


class Readable:
    """Like a `property`, but a subclass may have its own attribute of that name.

    One with a `__getattr__`, such as an `nn.Module`, may keep that attribute anywhere. So it is
    left to answer for every name but `batch_shape`.
    """

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read, self.name = read, read.__name__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self.name != "batch_shape" and hasattr(type(instance), "__getattr__"):
            raise AttributeError(self.name)  # Python then calls `__getattr__`
        return self.read(instance)


class Distribution(Generic[ArrayT]):
    """A batch of distributions, and the base class for your own.

    Define `sample` and `log_prob`, and any other methods that you need. Instances then pass through
    `jax.jit`, `vmap` and `scan` and through Torch's transforms, and may be parts of a `Joint`.
    Attributes that hold arrays or distributions are traced, and all others are constants.

    Examples
    --------
    >>> class Exponential(rlcore.distributions.Distribution):
    ...     def __init__(self, rate):
    ...         self.rate = rate
    ...
    ...     def sample(self, rng=None, shape=()):
    ...         uniforms = rlcore.random.uniform(rng, (*shape, *self.rate.shape))
    ...         return -rlcore.namespace(self.rate).log1p(-uniforms) / self.rate
    ...
    ...     def log_prob(self, x):
    ...         return rlcore.namespace(x).log(self.rate) - self.rate * x
    >>> Exponential(np.ones(3))
    Exponential(rate.shape=(3,))
    """

    _dtype: str  # of the parameters as they were given
    # The attributes that `_flatten` need not inspect. `_unflatten` records all children on the
    # instance, since frameworks put placeholders, such as None or an axis, in place of the arrays.
    _constant_names: ClassVar[tuple[str, ...]] = ("_dtype",)
    _child_names: tuple[str, ...] = ()
    _calls_set_up: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A class can be registered as a pytree only once. Doing so when it is defined, and not with
        # its first instance, would break a user's own `register_pytree_node_class`.
        if not cls._calls_set_up:
            tree_node(cls)
            imported()
        return super().__new__(cls)

    def _set_up(self, be: Backend, *parameters: Any) -> None:
        """Register the class, and record the parameters' dtype."""
        tree_node(type(self))
        if be.enters_compilers:  # a framework learns of tree nodes only when its adapter loads
            imported()
        self._dtype = be.dtype_name(_checks.result_dtype(be, *parameters))

    def __setstate__(self, state: Any) -> None:
        """Unpickle as usual, and register the class, since no `__init__` may have run here."""
        tree_node(type(self))
        imported()
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        self.__dict__.update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)

    @Readable
    def batch_shape(self) -> Shape:
        """The shape of the batch, which is that of one sample's `log_prob`.

        Unless a subclass defines it, it is found by drawing such a sample with a fixed key.
        """
        be = resolve(*[x for x in trees.leaves(vars(self)) if _is_array(x)])
        try:
            log_probs: Any = self.log_prob(self.sample(be.asarray(np.zeros(2, np.uint32))))
        except (AttributeError, TypeError) as error:
            raise TypeError(
                f"{type(self).__name__} must define batch_shape, or else sample from a key: {error}"
            ) from error
        return tuple(log_probs.shape)

    def __repr__(self) -> str:
        try:
            shown = ", ".join(f"{name}={size}" for name, size in self._sizes_shown().items())
        except (AttributeError, TypeError, IndexError):
            shown = ""  # a framework has put placeholders in its arrays
        return f"{type(self).__name__}({shown or '...'})"

    def _sizes_shown(self) -> dict[str, Any]:
        return {f"{name}.shape": tuple(x.shape) for name, x in vars(self).items() if _is_array(x)}

    def sample(self, rng: Any = None, shape: int | Shape = ()) -> ArrayT:
        """Draw actions. `shape` says how many from each distribution, and its axes come first."""
        raise self._undefined("sample")

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability or log-density of `x`, which may have extra leading axes."""
        raise self._undefined("log_prob")

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions, and return their `log_prob` too."""
        x = self.sample(rng, _checks.dimensions("shape", shape))
        return x, self.log_prob(x)

    def entropy(self) -> ArrayT:
        """Return the entropy, of shape `batch_shape`."""
        raise self._undefined("entropy", "; minus the log_prob of samples estimates it")

    def kl(self, other: Any) -> ArrayT:
        """Return ``KL(self || other)``."""
        raise self._undefined("kl", "; the difference of log_prob over samples estimates it")

    def mode(self) -> ArrayT:
        """Return the likeliest action."""
        raise self._undefined("mode")

    def _undefined(self, method: str, advice: str = "") -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}{advice}")

    def _in_given_dtype(self, be: Backend, x: Array) -> Array:
        return be.asarray(x, be.dtype(self._dtype))

    def _flatten(self) -> tuple[list[Any], Any]:
        attributes = self.__dict__
        names, children, constants = [], [], []
        for name in sorted(attributes):
            value = attributes[name]
            if name in self._child_names:
                names.append(name)
                children.append(value)
            elif value is None or name in self._constant_names:
                constants.append((name, value))
            elif name == "_child_names":
                continue
            elif _holds_arrays(value):
                names.append(name)
                children.append(value)
            else:
                constants.append((name, _snapshot(value)))
        return children, (tuple(names), tuple(constants))

    @classmethod
    def _unflatten(cls, static: Any, children: Sequence[Any]) -> Self:
        names, constants = static
        self = object.__new__(cls)
        assign = object.__setattr__  # which a frozen dataclass allows too
        assign(self, "_child_names", names)
        for name, child in zip(names, children, strict=True):
            assign(self, name, child)
        for name, constant in constants:
            assign(self, name, constant if name in cls._constant_names else _snapshot(constant))
        return self
