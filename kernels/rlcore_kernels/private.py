"""Every private or unstable name of numba and numba-cuda that the kernels use.

A new version may move any of them. Loading the kernels then fails with an error that gives the
name and the version. The user sees that as a warning, and rlcore takes its portable path. If only
a name of the disk cache has moved, the kernels still run, and each process compiles them anew.

Importing this module imports numba. Only `import_cuda` imports numba-cuda.
"""

import importlib
import importlib.metadata
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


def _moved(name: str, distribution: str) -> RuntimeError:
    version = importlib.metadata.version(distribution)
    return RuntimeError(
        f"rlcore needs {name}, which {distribution} {version} does not have; "
        f"upgrade rlcore, or install an older {distribution}"
    )


def _require(path: str, distribution: str = "numba") -> Any:
    """Return the object at `path`, which is written ``module:attribute``."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise _moved(path.replace(":", ".").rstrip("."), distribution) from error


# Compiling for the CPU

#: The lock that numba holds while it compiles anything.
compiler_lock = _require("numba.core.compiler_lock:global_compiler_lock")

_require("numba.core.cpu:CPUTargetOptions._nrt")
_require("numba.core.cpu:CPUTargetOptions.no_cfunc_wrapper")
_require("numba.core.cpu:CPUTargetOptions.no_cpython_wrapper")
#: Options of `numba.njit`, which each leave something out of the compiled code.
NO_REFERENCE_COUNTS = {"_nrt": False}
NO_ENTRY_FROM_C = {"no_cfunc_wrapper": True}
NO_ENTRY_FROM_PYTHON = {"no_cpython_wrapper": True}

_require("numba.core.dispatcher:Dispatcher._insert")
_require("numba.core.types:int64._code")


def share_builds(dispatcher: Any, build_type: Callable[[Any], Any]) -> None:
    """Have a jitted function serve an argument of type `t` with its build for `build_type(t)`."""
    build, served = dispatcher.compile, set()

    def compile_shared(types: tuple[Any, ...]) -> Any:
        entry = build(build_types := tuple(map(build_type, types)))
        with compiler_lock:  # numba would call two entries for the same types ambiguous
            if types != build_types and types not in served:
                served.add(types)
                dispatcher._insert([x._code for x in types], entry, False)
        return entry

    dispatcher.compile = compile_shared


# Writing LLVM instructions

FALSE_BIT = _require("numba.core.cgutils:false_bit")
VOID_POINTER = _require("numba.core.cgutils:voidptr_t")
allocate_on_stack = _require("numba.core.cgutils:alloca_once")
copy_memory = _require("numba.core.cgutils:raw_memcpy")
declare_function = _require("numba.core.cgutils:get_or_insert_function")

_require("numba.core.cpu:CPUContext.make_array")
_require("numba.core.cpu:CPUContext.enable_boundscheck")
_require("numba.core.cpu:CPUContext.call_conv")
_require("numba.core.callconv:CPUCallConv.return_user_exc")


def array_record(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """Return numba's record of an array, with its address as `data` and its size as `nitems`."""
    return context.make_array(array_type)(context, builder, array)


def checks_bounds(context: Any) -> bool:
    """Say whether this code is being compiled under `NUMBA_BOUNDSCHECK`."""
    return bool(context.enable_boundscheck)


def emit_raise(context: Any, builder: Any, error: type[Exception], message: str) -> None:
    """Write the instructions that raise ``error(message)`` from compiled code."""
    context.call_conv.return_user_exc(builder, error, (message,))


# The disk cache


class CacheFiles(NamedTuple):
    """What numba knows about keeping one function's compiled code on disk.

    Attributes
    ----------
    stem
        The path that the names of the function's files start with.
    serialize
        Turns compiled code into bytes that `pickle.loads` reads.
    open_for_write
        Opens a file that appears under the given path only once it is complete.
    """

    stem: str
    serialize: Callable[[Any], bytes]
    open_for_write: Callable[[str], Any]


def replace_cache_store(dispatcher: Any, make_store: Callable[[CacheFiles], Any]) -> None:
    """Have a jitted function use the `load(key)` and `save(key, data)` of another store."""
    try:
        store = dispatcher._cache._cache_file
        stem = store._index_path.removesuffix(".nbi")
        files = CacheFiles(stem, store._dump, store._open_for_write)
    except AttributeError as error:
        raise _moved(f"{type(error.obj).__name__}.{error.name}", "numba") from error
    dispatcher._cache._cache_file = make_store(files)


# numba-cuda


def import_cuda() -> tuple[Any, Any, Any]:
    """Import numba-cuda, and return its `cuda` module, `overload` and `carray`.

    numba-cuda 0.30 predates NumPy 2.5, and now gets only critical fixes. Its import uses features
    that NumPy has deprecated, and its `arrayobj` module names `np.row_stack`, which NumPy has
    removed. The first compilation would import that module and fail. So it is imported here, while
    NumPy has the name back.
    """
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        cuda = importlib.import_module("numba.cuda")
        overload = _require("numba.cuda.extending:overload", "numba-cuda")
        carray = _require("numba.cuda.np.numpy_support:carray", "numba-cuda")
        if not hasattr(np, "row_stack"):
            vars(np)["row_stack"] = np.vstack
            try:
                _require("numba.cuda.np.arrayobj:", "numba-cuda")
            finally:
                del vars(np)["row_stack"]
    return cuda, overload, carray


def cuda_intrinsic() -> Any:
    """Return numba-cuda's decorator for functions that write LLVM instructions."""
    return _require("numba.cuda.extending:intrinsic", "numba-cuda")


def machine_code(kernel: Any) -> tuple[bytes, str]:
    """Return the cubin of a compiled CUDA kernel for the current GPU, and its function's name."""
    try:
        return kernel._codelibrary.get_cubin().code, kernel.entry_name
    except AttributeError as error:
        raise _moved(f"{type(error.obj).__name__}.{error.name}", "numba-cuda") from error
