"""What a GPU can do and numba-cuda has no name for. This module alone writes LLVM code.

A *pack* is the sixteen bytes that one instruction loads or stores, at an address that is a multiple
of sixteen. It is a tuple of floats, or of four uint32 words where the entries are integers.
"""

from typing import Any

from llvmlite import ir

from ..private import cuda_intrinsic
from ..shared import PACK_BYTES
from ._jit import Jitted, cuda

types, intrinsic = cuda.types, cuda_intrinsic()


def _ptx(instruction: str, registers: str, result: Any, operand: Any) -> Jitted:
    """Return a function of one number that is a single PTX instruction."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(context.get_value_type(result), [arguments[0].type])
        return builder.asm(kind, f"{instruction} $0, $1;", registers, arguments, False)

    function: Jitted = intrinsic(lambda typing_context, x: (result(operand), emit))
    return function


#: Two units in the last place from exact, and 0 where that would be subnormal.
quick_exp2 = _ptx("ex2.approx.ftz.f32", "=f,f", types.float32, types.float32)
#: One unit in the last place from exact.
quick_inverse = _ptx("rcp.approx.ftz.f32", "=f,f", types.float32, types.float32)
widen_float16 = _ptx("cvt.f32.f16", "=f,h", types.float32, types.uint16)
narrow_to_float16 = _ptx("cvt.rn.f16.f32", "=h,f", types.uint16, types.float32)


@intrinsic  # type: ignore[untyped-decorator]
def address_of(typing_context: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(x), emit


@intrinsic  # type: ignore[untyped-decorator]
def as_words(typing_context: Any, x: Any) -> Any:
    """Return a pointer to the same memory as uint32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32).as_pointer())

    return types.CPointer(types.uint32)(x), emit


@intrinsic  # type: ignore[untyped-decorator]
def moved(typing_context: Any, x: Any, count: Any) -> Any:
    """Return a pointer to ``x[count]``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return x(x, types.int64), emit


def _pack_type(pointer: Any) -> Any:
    entry = pointer.dtype if pointer.dtype in types.real_domain else types.uint32
    return types.UniTuple(entry, 8 * PACK_BYTES // entry.bitwidth)


def _pack_address(context: Any, builder: Any, pack_type: Any, x: Any, i: Any) -> Any:
    vector = ir.VectorType(context.get_value_type(pack_type.dtype), pack_type.count)
    return builder.bitcast(builder.gep(x, [i], inbounds=True), vector.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load_pack(typing_context: Any, x: Any, i: Any) -> Any:
    """Return the pack that starts at ``x[i]``."""
    kind = _pack_type(x)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = builder.load(_pack_address(context, builder, kind, *arguments), align=PACK_BYTES)
        parts = [builder.extract_element(vector, ir.IntType(32)(j)) for j in range(kind.count)]
        return context.make_tuple(builder, kind, parts)

    return kind(x, types.int64), emit


@intrinsic  # type: ignore[untyped-decorator]
def store_pack(typing_context: Any, x: Any, i: Any, pack: Any) -> Any:
    """Write a pack from ``x[i]`` on."""
    kind = _pack_type(x)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _pack_address(context, builder, kind, *arguments[:2])
        vector = address.type.pointee(ir.Undefined)
        for j in range(kind.count):
            part = builder.extract_value(arguments[2], j)
            vector = builder.insert_element(vector, part, ir.IntType(32)(j))
        builder.store(vector, address, align=PACK_BYTES)

    return types.void(x, types.int64, kind), emit
