"""Moving vectors to and from C-contiguous arrays, addressed by flat offset.

Half-precision arrays, which numba cannot type, come as uint16 (float16) and int16 (bfloat16). They
are widened to float32 on the way in and rounded to nearest on the way out.
"""

from typing import Any

from llvmlite import ir
from numba import types

from .. import private
from ._vector import I32, LANES, Vector, broadcast, call_llvm, coerce, constant, intrinsic, mangle

_I16, _I64 = ir.IntType(16), ir.IntType(64)
_FLOAT16, _BFLOAT16 = types.uint16, types.int16


def _vector_of(array: Any) -> Vector:
    if array.dtype == types.boolean:  # stored as bytes
        return Vector(types.uint8)
    return Vector(types.float32 if array.dtype in (_FLOAT16, _BFLOAT16) else array.dtype)


def _words(value: int) -> Any:
    return constant(I32, [value] * LANES)


def _floats(value: float) -> Any:
    return constant(ir.FloatType(), [value] * LANES)


def _widen(builder: Any, stored: Any, dtype: Any) -> Any:
    # float16 is converted with integer steps: on a processor without half instructions, LLVM's
    # conversion calls a runtime function that numba does not link.
    if dtype not in (_FLOAT16, _BFLOAT16):
        return stored
    floats = _floats(0).type
    high = builder.shl(builder.zext(stored, _words(0).type), _words(16))
    if dtype == _BFLOAT16:
        return builder.bitcast(high, floats)
    sign = builder.and_(high, _words(-(1 << 31)))
    size = builder.lshr(builder.xor(high, sign), _words(3))
    special = builder.icmp_signed(">=", size, _words(31 << 23))
    normal = builder.add(size, builder.select(special, _words(224 << 23), _words(112 << 23)))
    subnormal = builder.fmul(builder.sitofp(size, floats), _floats(2.0**-37))
    small = builder.icmp_signed("<", size, _words(1 << 23))
    size = builder.select(small, builder.bitcast(subnormal, size.type), normal)
    return builder.bitcast(builder.or_(size, sign), floats)


def _drop_bits(builder: Any, bits: Any, count: int) -> Any:
    """Shift right by `count`, rounding to nearest and ties to even."""
    odd = builder.and_(builder.lshr(bits, _words(count)), _words(1))
    nudged = builder.add(builder.add(bits, _words((1 << count - 1) - 1)), odd)
    return builder.lshr(nudged, _words(count))


def _narrow(builder: Any, value: Any, dtype: Any) -> Any:
    if dtype not in (_FLOAT16, _BFLOAT16):
        return value
    bits = builder.bitcast(value, _words(0).type)
    if dtype == _BFLOAT16:
        half = _drop_bits(builder, bits, 16)
    else:
        size = builder.and_(bits, _words((1 << 31) - 1))
        normal = _drop_bits(builder, builder.sub(size, _words(112 << 23)), 13)
        # Adding 0.5 leaves a subnormal's rounded significand in the lowest bits.
        shifted = builder.fadd(builder.bitcast(size, value.type), _floats(0.5))
        subnormal = builder.sub(builder.bitcast(shifted, bits.type), _words(126 << 23))
        half = builder.select(builder.icmp_signed("<", size, _words(113 << 23)), subnormal, normal)
        half = builder.select(builder.icmp_signed(">", half, _words(0x7C00)), _words(0x7C00), half)
        half = builder.or_(half, builder.lshr(builder.xor(bits, size), _words(16)))
    half = builder.select(builder.fcmp_unordered("!=", value, value), _words(0x7FFF), half)
    return builder.trunc(half, ir.VectorType(_I16, LANES))


def _addresses(context: Any, builder: Any, kind: Any, array: Any, offsets: Any, mask: Any) -> Any:
    """Return the address at each of a vector of int64 offsets."""
    record = private.array_record(context, builder, kind, array)
    _check_bounds(context, builder, record, offsets, mask)
    step = broadcast(builder, _I64(kind.dtype.bitwidth // 8))
    base = broadcast(builder, builder.ptrtoint(record.data, _I64))
    pointers = ir.VectorType(record.data.type, LANES)
    return builder.inttoptr(builder.add(base, builder.mul(offsets, step)), pointers)


def _check_bounds(context: Any, builder: Any, record: Any, offsets: Any, mask: Any) -> None:
    """Honour `NUMBA_BOUNDSCHECK`, which by itself covers only ordinary indexing."""
    if private.checks_bounds(context):
        outside = builder.icmp_unsigned(">=", offsets, broadcast(builder, record.nitems))
        bits = builder.bitcast(builder.and_(outside, mask), _I16)
        with builder.if_then(builder.icmp_unsigned("!=", bits, _I16(0)), likely=False):
            private.emit_raise(context, builder, IndexError, "vector is out of bounds")


def _span(context: Any, builder: Any, kind: Any, array: Any, start: Any, stop: Any) -> Any:
    """Return a pointer to the vector at `start`, its type, whether it is whole, and its mask."""
    record = private.array_record(context, builder, kind, array)
    count = builder.sub(stop, start)
    mask = builder.icmp_signed(
        "<", constant(I32, range(LANES)), broadcast(builder, builder.trunc(count, I32))
    )
    offsets = builder.add(broadcast(builder, start), constant(_I64, range(LANES)))
    _check_bounds(context, builder, record, offsets, mask)
    stored = ir.VectorType(context.get_data_type(kind.dtype), LANES)
    pointer = builder.bitcast(builder.gep(record.data, [start]), stored.as_pointer())
    return pointer, stored, builder.icmp_signed(">=", count, _I64(LANES)), mask


@intrinsic
def load(_: Any, array: Any, start: Any, stop: Any, fill: Any) -> Any:
    """Read the vector at `start`. Lanes from `stop` on are not touched, and hold `fill`."""
    result = _vector_of(array)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer, stored, whole, mask = _span(context, builder, array, *args[:3])
        slot = private.allocate_on_stack(builder, context.get_value_type(result))
        # Masked moves are nearly free with AVX-512 and slow elsewhere, so only tails use them.
        with builder.if_else(whole) as (then, otherwise):
            with then:
                builder.store(_widen(builder, builder.load(pointer, align=1), array.dtype), slot)
            with otherwise:
                name = f"llvm.masked.load.{mangle(stored)}.p0"
                tail = call_llvm(builder, name, stored, [pointer, I32(1), mask, stored(None)])
                filler = coerce(context, builder, args[3], fill, result)
                builder.store(
                    builder.select(mask, _widen(builder, tail, array.dtype), filler), slot
                )
        return builder.load(slot)

    return result(array, types.intp, types.intp, fill), lower


@intrinsic
def store(_: Any, array: Any, start: Any, stop: Any, value: Any) -> Any:
    """Write a vector or a repeated scalar at `start`, leaving out the lanes from `stop` on."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer, stored, whole, mask = _span(context, builder, array, *args[:3])
        vector = coerce(context, builder, args[3], value, _vector_of(array))
        vector = _narrow(builder, vector, array.dtype)
        with builder.if_else(whole) as (then, otherwise):
            with then:
                builder.store(vector, pointer, align=1)
            with otherwise:
                name = f"llvm.masked.store.{mangle(stored)}.p0"
                call_llvm(builder, name, ir.VoidType(), [vector, pointer, I32(1), mask])

    return types.none(array, types.intp, types.intp, value), lower


def _indexed(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    offsets = coerce(context, builder, args[2], signature.args[2], Vector(types.int64))
    offsets = builder.add(offsets, broadcast(builder, args[1]))
    return _addresses(context, builder, signature.args[0], args[0], offsets, args[3])


@intrinsic
def gather(_: Any, array: Any, base: Any, offsets: Any, mask: Any) -> Any:
    """Read ``array[base + offsets]`` where `mask` holds, and 0 elsewhere."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointers = _indexed(context, builder, signature, args)
        stored = ir.VectorType(context.get_data_type(array.dtype), LANES)
        name = f"llvm.masked.gather.{mangle(stored)}.v{LANES}p0"
        values = call_llvm(builder, name, stored, [pointers, I32(1), args[3], stored(None)])
        return _widen(builder, values, array.dtype)

    return _vector_of(array)(array, types.intp, offsets, mask), lower


@intrinsic
def scatter(_: Any, array: Any, base: Any, offsets: Any, mask: Any, value: Any) -> Any:
    """Write `value` to ``array[base + offsets]`` where `mask` holds."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = _indexed(context, builder, signature, args)
        vector = coerce(context, builder, args[4], value, _vector_of(array))
        vector = _narrow(builder, vector, array.dtype)
        name = f"llvm.masked.scatter.{mangle(vector.type)}.v{LANES}p0"
        call_llvm(builder, name, ir.VoidType(), [vector, pointers, I32(1), args[3]])

    return types.none(array, types.intp, offsets, mask, value), lower


@intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Start fetching the cache line at `offset`, which need not be in bounds."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        data = private.array_record(context, builder, array, args[0]).data
        pointer = builder.bitcast(builder.gep(data, [args[1]]), private.VOID_POINTER)
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), [pointer, I32(0), I32(3), I32(1)])

    return types.none(array, types.intp), lower


@intrinsic
def copy_run(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    """Copy `count` elements between arrays of one dtype, at flat offsets that are in bounds."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> None:
        target_data = private.array_record(context, builder, target, args[0]).data
        source_data = private.array_record(context, builder, source, args[2]).data
        into, out_of = builder.gep(target_data, [args[1]]), builder.gep(source_data, [args[3]])
        itemsize = context.get_abi_sizeof(context.get_data_type(source.dtype))
        private.copy_memory(builder, into, out_of, args[4], itemsize)

    return types.none(target, types.intp, source, types.intp, types.intp), lower


@intrinsic
def load_transposed(_: Any, array: Any, starts: Any) -> Any:
    """Read a vector at each of `starts`. Lane `j` of result `i` is ``array[starts[j] + i]``."""
    result = types.UniTuple(_vector_of(array), LANES)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        rows = []
        for j in range(LANES):
            start = builder.sext(builder.extract_element(args[1], I32(j)), _I64)
            stop = builder.add(start, _I64(LANES))
            pointer, *_ = _span(context, builder, array, args[0], start, stop)
            rows.append(builder.load(pointer, align=1))
        # Interleaving each row with the one half the matrix below, four times over, transposes it.
        half = LANES // 2
        zips = [
            constant(I32, [k + i // 2 + i % 2 * LANES for i in range(LANES)]) for k in (0, half)
        ]
        for _ in range(4):
            rows = [
                builder.shuffle_vector(rows[j], rows[j + half], z)
                for j in range(half)
                for z in zips
            ]
        return context.make_tuple(builder, result, rows)

    return result(array, starts), lower
