"""Choosing a library, and moving arrays to it."""

from typing import Any

import rlcore_backends

from . import _checks
from ._array_ops import ArrayLike


def namespace(*arrays: ArrayLike) -> Any:
    """Return the Array API namespace of `arrays`, or of the current backend if none decides.

    Examples
    --------
    >>> xp = rlcore.namespace(np.ones(3))
    >>> float(xp.sum(xp.ones(3)))
    3.0
    """
    return rlcore_backends.resolve(*arrays).xp


def asarray(x: ArrayLike, dtype: Any = None, *, backend: Any = None, device: Any = None) -> Any:
    """Convert any array, list or scalar to a backend, by default the current one.

    Between two libraries the data passes through the host and loses its gradient, and bfloat16
    becomes float32.

    Parameters
    ----------
    x
        An array of any library, a list or a scalar.
    dtype
        A name, or any library's dtype. By default an array keeps its own, and Python floats become
        float32.
    backend, device
        As for `use_backend`.

    Returns
    -------
    array
        It may share memory with `x`.

    Examples
    --------
    >>> rlcore.asarray([0.5, 1.0])
    array([0.5, 1. ], dtype=float32)
    """
    be = rlcore_backends.choose(backend, device)
    name = None if dtype is None else _checks.dtype_name(dtype)
    if not be.owns(x):
        is_array = rlcore_backends.adapter_of(x) is not None
        x = to_numpy(x)
        if name is None and not is_array and x.dtype.kind == "f":
            name = "float32"
    elif be.device is not None:
        x = be.move(x)
    return be.asarray(x, None if name is None else be.dtype(name))


def to_numpy(x: ArrayLike) -> Any:
    """Return any array as a NumPy array, detached and on the host. It may share memory with `x`.

    bfloat16, which NumPy lacks, becomes float32.
    """
    return rlcore_backends.to_host(x)


def describe() -> str:
    """Say in one line which backend, device and kernel path are current.

    It compiles one small kernel, to see that kernels work here. If they do not, it gives the cause.

    Examples
    --------
    >>> rlcore.describe()
    'numpy, cpu kernels'
    """
    return rlcore_backends.report(everything=False)
