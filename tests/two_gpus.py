"""A stand-in for CuPy on a machine with two GPUs, under which the real CuPy adapter runs.

Its arrays hold NumPy's. As in CuPy, new arrays go to the current device. It is stricter in one way:
where CuPy may compute on another device's array, slowly and with a warning, this raises.
"""

import sys
import types

import array_api_compat
import array_api_compat.numpy
import numpy as np
import scipy.special

_current = [0]


class Device:
    def __init__(self, number=None):
        self.id = _current[-1] if number is None else number

    def __enter__(self):
        _current.append(self.id)

    def __exit__(self, *error):
        _current.pop()


def _contents(x):
    if isinstance(x, ndarray):
        assert x.device.id == _current[-1], "computed on a GPU that does not hold the array"
        return x.values
    return type(x)(map(_contents, x)) if type(x) in (list, tuple) else x


def _on_current_device(x):
    if isinstance(x, np.ndarray | np.generic):
        return ndarray(np.asarray(x), Device())
    return type(x)(map(_on_current_device, x)) if type(x) in (list, tuple) else x


def _computing(function):
    @np.errstate(all="ignore")
    def compute(*arguments, **options):
        options = {name: _contents(x) for name, x in options.items() if name != "device"}
        return _on_current_device(function(*_contents(arguments), **options))

    return compute


class ndarray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, values, device):
        self.values, self.device = values, device
        self.shape, self.ndim, self.dtype = values.shape, values.ndim, values.dtype

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        return _computing(ufunc)(*inputs)

    def __getitem__(self, index):
        parts = index if isinstance(index, tuple) else (index,)
        if any(isinstance(part, ndarray) for part in parts):
            return _computing(np.ndarray.__getitem__)(self, index)
        return ndarray(np.asarray(self.values[index]), self.device)  # a view computes nothing

    @property
    def mT(self):
        return ndarray(self.values.mT, self.device)

    T = mT
    __setitem__ = _computing(np.ndarray.__setitem__)
    __int__ = lambda self: int(self.values)  # noqa: E731
    __bool__ = lambda self: bool(self.values)  # noqa: E731
    astype, take = _computing(np.ndarray.astype), _computing(np.ndarray.take)


def _function(name):
    if name == "broadcast_to":
        return lambda x, shape: ndarray(np.broadcast_to(x.values, shape), x.device)
    found = getattr(array_api_compat.numpy, name)
    return found if isinstance(found, type) or not callable(found) else _computing(found)


def _module(name, **contents):
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(contents)
    return module


def install():
    """Take CuPy's place in this process, and return the module."""
    array_api_compat.cupy = _module("array_api_compat.cupy", __getattr__=_function)
    _module("cupyx.scipy.special", erf=_computing(scipy.special.erf))
    return _module(
        "cupy",
        __getattr__=_function,
        ndarray=ndarray,
        full=_computing(np.full),
        add=types.SimpleNamespace(at=_computing(np.add.at)),
        cuda=types.SimpleNamespace(Device=Device),
        asarray=lambda x: ndarray(np.array(getattr(x, "values", x)), Device()),
        asnumpy=lambda x: x.values.copy(),
    )
