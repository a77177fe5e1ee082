"""A stand-in for the CUDA driver, with two GPUs whose memory is the host's.

numba-cuda compiles, caches, loads and launches through it as it would through the real one. A
launch runs the kernel's LLVM code, built for the host. So unlike the simulator, this checks
numba's types and the launcher. It says nothing of speed, or of what NVVM makes of the code.
"""

import ctypes
import functools
import itertools
import random
import re
import subprocess
import tempfile
import threading
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

_Word = ctypes.c_size_t
_Function = ctypes.CFUNCTYPE(ctypes.c_int, *[_Word] * 11)
_FIRST_CONTEXT, _NO_CONTEXT, _LAUNCH_FAILED = 0x1000, 201, 719
_IDLE = {b"cuLaunchKernel": "idle_launch", b"cuCtxGetCurrent": "idle_current_context"}
_ATTRIBUTES = {75: 9, 76: 0}  # compute capability 9.0
_RENAMED = {
    r"target (triple|datalayout).*|^!nvvm.*|^@\"llvm.used\".*": "",
    r"llvm\.nvvm\.read\.ptx\.sreg\.(\w+)\.(\w)": r"host_\1_\2",
    r"llvm\.nvvm\.barrier0\.popc": "host_count",
    r"llvm\.nvvm\.barrier0": "host_barrier",
    r"llvm\.nvvm\.bar\.warp\.sync": "host_warp_barrier",
    r"llvm\.nvvm\.shfl\.sync\.i32": "host_shuffle",
    r'asm\s+"ex2\.approx[^(]*': "@host_exp2",
    r'asm\s+"rcp\.approx[^(]*': "@host_inverse",
    r'asm\s+"cvt\.f32\.f16[^(]*': "@host_widen",
    r'asm\s+"cvt\.rn\.f16\.f32[^(]*': "@host_narrow",
    r"__nv_fmul_rn": "host_product",
    r"__nv_": "",
}
_DECLARATIONS = """
declare float @host_exp2(float)
declare float @host_inverse(float)
declare float @host_widen(i16)
declare i16 @host_narrow(float)
"""
_SHUFFLE = """
declare i32 @host_shuffle_xor(i32, i32)
define {i32, i1} @host_shuffle(i32 %mask, i32 %mode, i32 %value, i32 %distance, i32 %width) {
  %other = call i32 @host_shuffle_xor(i32 %value, i32 %distance)
  %result = insertvalue {i32, i1} {i32 0, i1 true}, i32 %other, 0
  ret {i32, i1} %result
}
"""


class Launch(NamedTuple):
    device: int
    stream: int
    name: str
    barriers: float  # that each block passed


class Driver:
    """Each method that is named like a driver function implements it. All others do nothing.

    An `idle` driver, for timing the host, runs no kernel and always has GPU 0's context current.
    """

    def __init__(self, idle=False):
        self._idle = _IDLE if idle else {}
        self.launches, self.calls, self.libraries, self.functions = [], set(), {}, {}
        self._alive, self._local = [], threading.local()
        self._order = random.Random(0)  # in which the threads of a launch take turns
        self._handles = itertools.count(0x5000)
        with tempfile.TemporaryDirectory() as folder:
            source, path = Path(__file__).with_suffix(".c"), f"{folder}/libcuda.so.1"
            flags = "-O1", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"
            subprocess.run(["cc", *flags, source, "-o", path, "-lm"], check=True)
            self._native = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL)  # the GIL keeps launches apart
        resolve = ctypes.CFUNCTYPE(_Word, ctypes.c_char_p)(self._resolve)
        _Word.in_dll(self._native, "resolve").value = self._address(resolve)
        _Word.in_dll(self._native, "idle_context").value = _FIRST_CONTEXT
        self._barriers = ctypes.c_long.in_dll(self._native, "host_barriers")

        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # NumPy 2.5's
            from numba.cuda.codegen import CUDACodeLibrary

        def get_cubin(library, *args, original=CUDACodeLibrary.get_cubin, **options):
            self.libraries[library._entry_name] = library
            return original(library, *args, **options)

        CUDACodeLibrary.get_cubin = get_cubin

    def _address(self, callback):
        self._alive.append(callback)
        return ctypes.cast(callback, ctypes.c_void_p).value

    def _resolve(self, name):
        if name in self._idle:
            return self._address(getattr(self._native, self._idle[name]))

        def call(*words):
            self.calls.add(name.decode())
            return getattr(self, name.decode(), lambda *_: 0)(*words) or 0

        return self._address(_Function(call))

    @property
    def contexts(self):
        return vars(self._local).setdefault("contexts", [])

    def cuDriverGetVersion(self, out, *_):
        _give(out, 13000)

    def cuDeviceGetCount(self, out, *_):
        _give(out, 2)

    def cuDeviceGet(self, out, number, *_):
        _give(out, number & 0xFFFF)

    def cuDeviceGetAttribute(self, out, attribute, *_):
        _give(out, _ATTRIBUTES.get(attribute & 0xFFFF, 1024))

    def cuDeviceGetName(self, out, *_):
        _give(out, 0)

    def cuDevicePrimaryCtxRetain(self, out, number, *_):
        _give(out, _FIRST_CONTEXT + (number & 0xFFFF), _Word)

    def cuCtxPushCurrent(self, context, *_):
        self.contexts.append(context)

    def cuCtxPopCurrent(self, out, *_):
        _give(out, self.contexts.pop(), _Word)

    def cuCtxSetCurrent(self, context, *_):
        self.contexts[-1:] = [context] if context else []

    def cuCtxGetCurrent(self, out, *_):
        _give(out, self.contexts[-1] if self.contexts else 0, _Word)

    def cuStreamGetCtx(self, stream, out, *_):
        self.cuCtxGetCurrent(out)

    def cuCtxGetDevice(self, out, *_):
        return _give(out, self.contexts[-1] - _FIRST_CONTEXT) if self.contexts else _NO_CONTEXT

    def cuLibraryLoadData(self, out, *_):
        _give(out, next(self._handles), _Word)

    def cuLibraryGetKernel(self, out, *_):
        _give(out, next(self._handles), _Word)

    cuModuleLoadData = cuLibraryLoadData

    def cuModuleGetFunction(self, out, module, name, *_):
        self.functions[handle := next(self._handles)] = self.contexts[-1], ctypes.string_at(name)
        _give(out, handle, _Word)

    def cuLaunchKernel(self, function, blocks, _, __, threads, *others):
        (context, name), (*_, stream, table, _) = self.functions[function], others
        if self.contexts[-1:] != [context]:
            return _NO_CONTEXT
        device, name, blocks = context - _FIRST_CONTEXT, name.decode(), blocks & 0xFFFFFFFF
        thread, count = _for_host(self.libraries[name])
        # As in the real driver, the parameters are copied now, though a graph may run them later.
        values = [_Word(_Word.from_address(x).value) for x in (_Word * count).from_address(table)]

        def run():
            copies, self._barriers.value = (_Word * count)(*map(ctypes.addressof, values)), 0
            grid, backwards = (blocks, threads & 0xFFFFFFFF), self._order.random() < 0.5
            diverged = self._native.host_launch(ctypes.c_void_p(thread), copies, *grid, backwards)
            assert not diverged, "some threads left while others wait for them"
            self.launches.append(Launch(device, stream, name, self._barriers.value / blocks))

        try:
            self.queue(device, stream, run)
        except AssertionError:
            traceback.print_exc()
            return _LAUNCH_FAILED
        return 0

    def queue(self, device, stream, run):
        """Run a launch. A stand-in for a library puts its own streams in this method's place."""
        run()


def _give(address, value, kind=ctypes.c_int):
    if address:
        kind.from_address(address).value = value


_engines = []


def _pointer(kind):
    """Old LLVM has only typed pointers. New LLVM reads them too, but has no pointer to `ptr`."""
    return "ptr" if kind == "ptr" else f"{kind}*"


@functools.cache
def _for_host(library):
    """Return the address of a function that runs one thread, and the number of its parameters."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    module, name = llvm.parse_assembly(_SHUFFLE), library._entry_name
    for text in dict.fromkeys(library.llvm_strs):
        for pattern, replacement in _RENAMED.items():
            text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
        part = llvm.parse_assembly(text + _DECLARATIONS)
        for function in part.functions:
            if not function.is_declaration:
                function.linkage = "weak_odr"  # which linking keeps, even before its first use
        module.link_in(part)
    kinds = [str(argument.type) for argument in module.get_function(name).arguments]
    loads = "".join(
        f"%s{i} = getelementptr i64, i64* %all, i64 {i}\n%n{i} = load i64, i64* %s{i}\n"
        f"%p{i} = inttoptr i64 %n{i} to {_pointer(kind)}\n"
        f"%a{i} = load {kind}, {_pointer(kind)} %p{i}\n"
        for i, kind in enumerate(kinds)
    )
    arguments = ", ".join(f"{kind} %a{i}" for i, kind in enumerate(kinds))
    module.link_in(
        llvm.parse_assembly(
            f'declare void @"{name}"({", ".join(kinds)})\n'
            f"define void @thread(i64* %all) {{\n{loads}"
            f'call void @"{name}"({arguments})\nret void }}'
        )
    )
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, jit=True)
    _engines.append(engine := llvm.create_mcjit_compiler(module, machine))
    engine.finalize_object()
    return engine.get_function_address("thread"), len(kinds)
