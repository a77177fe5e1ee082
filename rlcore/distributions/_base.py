"""What all distributions share."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Self

import numpy as np

from rlcore_backends import Array, Backend, Shape, adapter_of, imported, resolve, tree_node, trees

from .. import _checks
from .._array_ops import ArrayLike, ArrayT


def _is_array(x: Any) -> bool:
    """Say whether `x` is an array. A NumPy scalar, such as a Gymnasium space's `n`, is not one."""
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


class OverridableProperty:
    """Like a `property`, except that a subclass may assign its own attribute of the same name.

    A class with a `__getattr__`, such as an `nn.Module`, may store attributes outside its
    `__dict__`, where this property would hide them. So on such a class, every name but
    `batch_shape` is passed on to `__getattr__`.
    """

    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read, self.name = read, read.__name__
        self.__doc__ = read.__doc__  # for `help`

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if self.name != "batch_shape" and hasattr(type(instance), "__getattr__"):
            raise AttributeError(self.name)  # Python then calls `__getattr__`
        return self.read(instance)


class Distribution(Generic[ArrayT]):
    """A batch of distributions, and the base class for your own.

    Define `sample` and `log_prob`, and any other methods that you need. You then get
    `sample_and_log_prob`, `batch_shape` and a repr, and instances may be parts of a `Joint`. A
    method that you leave out raises `NotImplementedError`.

    Instances of any subclass pass through `jax.jit`, `vmap` and `scan` and through Torch's
    transforms. Attributes that hold arrays or distributions are traced, and all others are
    constants. To register a subclass as a pytree yourself, do so before making its first instance.

    A subclass with a `__getattr__`, such as an `nn.Module`, inherits no `logits`, `mean` or other
    parameter from a built-in distribution, so that none hides its own.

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

    _dtype: str  # the name of the parameters' dtype as given, before half precision was widened
    # Attributes known to be constants, or pytree children, so that `_flatten` need not inspect
    # them. `_unflatten` lists all children on the instance, because a framework may put
    # placeholders, such as None or a `vmap` axis, in place of their arrays.
    _constant_names: ClassVar[tuple[str, ...]] = ("_dtype",)
    _child_names: tuple[str, ...] = ()
    _calls_set_up: ClassVar[bool] = False  # True if `__init__` registers the class, by `_set_up`

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # A class can be registered as a pytree only once. Waiting for its first instance lets a
        # user register it first, as with `register_pytree_node_class`.
        if not cls._calls_set_up:
            tree_node(cls)
            imported()
        return super().__new__(cls)

    def _set_up(self, be: Backend, *parameters: Any) -> None:
        """Register the class as a pytree, and record the parameters' dtype."""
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

    @OverridableProperty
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
        """Draw actions. A subclass defines this.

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
        actions : array (*shape, *batch_shape, ...)
            The last axes are those of one action.
        """
        raise self._undefined("sample")

    def log_prob(self, x: ArrayLike) -> ArrayT:
        """Return the log-probability or log-density of actions. A subclass defines this.

        Parameters
        ----------
        x : array
            Actions shaped like a sample, with any extra leading axes.

        Returns
        -------
        log_probs : array (..., *batch_shape)
            One for each action.
        """
        raise self._undefined("log_prob")

    def sample_and_log_prob(
        self, rng: Any = None, shape: int | Shape = ()
    ) -> tuple[ArrayT, ArrayT]:
        """Draw actions with `sample`, and score them with `log_prob`.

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
        actions : array (*shape, *batch_shape, ...)
            The last axes are those of one action.
        log_probs : array (*shape, *batch_shape)
            One for each action.
        """
        x = self.sample(rng, _checks.dimensions("shape", shape))
        return x, self.log_prob(x)

    def entropy(self) -> ArrayT:
        """Return the entropy, ``-E[log_prob(x)]``. A subclass may define this.

        Returns
        -------
        entropy : array (*batch_shape)
            In nats.
        """
        raise self._undefined("entropy", "; minus the log_prob of samples estimates it")

    def kl(self, other: Any) -> ArrayT:
        """Return ``KL(self || other)``. A subclass may define this.

        Parameters
        ----------
        other : Distribution
            A distribution over the same actions.

        Returns
        -------
        kl : array (*batch_shape)
            The mean of ``self.log_prob(x) - other.log_prob(x)`` over this distribution's actions.
        """
        raise self._undefined("kl", "; the difference of log_prob over samples estimates it")

    def mode(self) -> ArrayT:
        """Return the likeliest action. A subclass may define this.

        Returns
        -------
        actions : array (*batch_shape, ...)
            The last axes are those of one action.
        """
        raise self._undefined("mode")

    def _undefined(self, method: str, advice: str = "") -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {method}{advice}")

    def _in_given_dtype(self, be: Backend, x: Array) -> Array:
        return be.asarray(x, be.dtype(self._dtype))

    def _flatten(self) -> tuple[list[Any], Any]:
        """Split the attributes into a pytree's children, which are traced, and its static data."""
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
