"""Choosing a library, and moving arrays to it."""

from typing import Any

import rlcore_backends

from . import _checks
from ._array_ops import ArrayLike


def namespace(*arrays: ArrayLike) -> Any:
    """Return the Array API namespace of `arrays`, with which to write code for any library.

    Parameters
    ----------
    *arrays : arrays, lists or scalars
        They decide as the arguments of any rlcore function do. NumPy arrays count only if there are
        no others. With no array at all, the current backend decides (see `use_backend`). Lists and
        dicts are not searched for arrays, so pass the arrays themselves.

    Returns
    -------
    xp : module
        `numpy`, `jax.numpy`, array-api-compat's wrapper of Torch or CuPy, or the namespace of any
        other Array API library.

    Raises
    ------
    TypeError
        If the arrays come from two libraries other than NumPy.
    ValueError
        If they are on two devices.

    Examples
    --------
    This function takes the arrays of any library, and keeps their gradients:

    >>> def mean_square(errors):
    ...     xp = rlcore.namespace(errors)
    ...     return xp.mean(xp.square(errors))
    >>> float(mean_square(np.array([1.0, 3.0])))
    5.0
    """
    return rlcore_backends.resolve(*arrays).xp


def asarray(x: ArrayLike, dtype: Any = None, *, backend: Any = None, device: Any = None) -> Any:
    """Convert any array, list or scalar to a library, by default the current backend.

    Unlike other functions, this does not follow its argument: without `backend` or `use_backend`,
    a tensor becomes a NumPy array. Between two libraries the data passes through the host, and
    bfloat16 becomes float32. So inside `jax.jit` or `torch.compile`, convert only to that library.

    Gradients: `x` keeps its gradient if it stays in its library, and otherwise loses it.

    Parameters
    ----------
    x : array (...), list or scalar
        Real numbers or bools, from any library and device.
    dtype : str or dtype, default None
        A name such as "float32", or any library's dtype. With None, an array keeps its own, and the
        floats of a list or a Python scalar become float32. JAX without x64 narrows 64 bits to 32.
    backend : str or module, default None
        "numpy", "torch", "jax" or "cupy", or the namespace of any other Array API library. None
        means the current backend (see `use_backend`).
    device : str or device, default None
        Where the result goes, such as "cuda:1". None means the current backend's device, or if
        `backend` is given, that library's default. For Torch that is usually the CPU, so name the
        device to keep a tensor on its GPU.

    Returns
    -------
    converted : array (...)
        It may be `x` itself, or share memory with it.

    Raises
    ------
    TypeError
        If `x` does not hold real numbers, is a masked array that hides an entry, or is a list of
        tensors that need gradients.
    ValueError
        If the library or the device is not available, or if JAX without x64 is given 64-bit
        integers that do not fit 32 bits.

    Examples
    --------
    >>> rlcore.asarray([0.5, 1.0])
    array([0.5, 1. ], dtype=float32)

    An environment's float64 observation, as a network wants it:

    >>> rlcore.asarray(np.array([0.5, 1.0]), "float32")
    array([0.5, 1. ], dtype=float32)
    """
    be = rlcore_backends.choose(backend, device)
    target = None if dtype is None else be.dtype(_checks.dtype_name(dtype))
    if be.owns(x):
        return be.asarray(x if be.device is None else be.move(x), target)
    is_array = rlcore_backends.adapter_of(x) is not None
    if be.traces_numpy() and rlcore_backends.is_host_data(x):
        # torch.compile cannot read the dtype of a NumPy array, so `x` becomes a tensor first.
        holder, x = be, be.asarray(x, target)
    else:
        holder, x = rlcore_backends.HOST, to_numpy(x)
    if target is None and not is_array and _checks.kind(holder, x) == "float":
        target = be.dtype("float32")
    return be.asarray(x, target)


def to_numpy(x: ArrayLike) -> Any:
    """Return any array as a NumPy array on the host, such as an action for an environment.

    It waits for a GPU to finish computing `x`. It cannot read an array that a transform, such as
    `jax.jit`, `jax.grad` or `vmap`, is tracing.

    Gradients: none. A tensor need not be detached first.

    Parameters
    ----------
    x : array (...), list or scalar
        From any library and device. A key from `jax.random.key` gives its two uint32 words.

    Returns
    -------
    converted : NumPy array (...)
        In the dtype of `x`, except that bfloat16, which NumPy lacks, becomes float32. It may share
        memory with `x`, and from JAX it is read-only, so copy it before writing to it.

    Examples
    --------
    >>> action = rlcore.distributions.Greedy([[0.1, 0.7], [0.9, 0.2]]).sample()
    >>> rlcore.to_numpy(action)
    array([1, 0])
    """
    return rlcore_backends.to_host(x)


def describe() -> str:
    """Say in one line which backend and device are current, and whether kernels run there.

    It compiles one small kernel to find out, which may take a few seconds the first time.
    ``python -m rlcore`` reports the same for every library and device on the machine.

    Returns
    -------
    summary : str
        Such as "torch on cpu, cpu kernels". If calls take the portable path, which is plain Array
        API code, it says so and gives the cause.

    Examples
    --------
    >>> rlcore.describe()
    'numpy, cpu kernels'
    """
    return rlcore_backends.report(everything=False)
