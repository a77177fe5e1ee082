"""A 16-lane vector type for numba, with arithmetic and operations across lanes.

LLVM's own vectoriser gives up on float maxima, short rows and strided access, and prefers half
the machine's width. Explicit vectors have none of those limits, and LLVM splits them to fit any
processor. A scalar beside a vector takes the vector's element type, so literals never widen it.
Nothing is reassociated or contracted: results are the same on every machine, `fma` aside.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import lower_builtin, models, register_model, type_callable

from .. import private

LANES = 16
I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc, unused-ignore]
    """The numba type of `LANES` numbers or booleans."""

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(name=f"Vector({element})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """numba's `intrinsic`, with a type that the checker knows."""
    function: Callable[..., Any] = numba_intrinsic(definition)
    return function


def constant(element: Any, values: Sequence[Any]) -> Any:
    return ir.Constant(ir.VectorType(element, len(values)), [element(value) for value in values])


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, constant(I32, [0] * LANES))


def coerce(context: Any, builder: Any, value: Any, source: Any, target: Vector) -> Any:
    """Convert a scalar or a vector to the vector type `target`."""
    if not isinstance(source, Vector):
        return broadcast(builder, context.cast(builder, value, source, target.element))
    old, new, result = source.element, target.element, context.get_value_type(target)
    if old == new:
        return value
    if old in types.real_domain and new in types.real_domain:
        return (builder.fpext if new.bitwidth > old.bitwidth else builder.fptrunc)(value, result)
    if new in types.real_domain:
        return (builder.sitofp if old.signed else builder.uitofp)(value, result)
    if old in types.real_domain:
        return (builder.fptosi if new.signed else builder.fptoui)(value, result)
    if new.bitwidth > old.bitwidth:
        return (builder.sext if old.signed else builder.zext)(value, result)
    return builder.trunc(value, result)


def mangle(vector: Any) -> str:
    """Return the suffix by which LLVM's overloaded intrinsics name an IR vector type."""
    return f"v{LANES}{vector.element.intrinsic_name}"


def call_llvm(builder: Any, name: str, result: Any, args: Sequence[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(private.declare_function(builder.module, signature, name), args)


def _common(*operands: Any) -> Vector | None:
    """Return the widest vector type among `operands`, if all are vectors or scalars."""
    vectors = [operand for operand in operands if isinstance(operand, Vector)]
    if vectors and all(isinstance(x, Vector | types.Number | types.Boolean) for x in operands):
        return max(vectors, key=lambda vector: getattr(vector.element, "bitwidth", 1))
    return None


def _define_operator(function: Any, for_floats: str, for_signed: str, for_unsigned: str) -> None:
    compares = not for_signed.isidentifier()

    def typer(a: Any, b: Any) -> Vector | None:
        common = _common(a, b)
        return Vector(types.boolean) if common and compares else common

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        common = _common(*signature.args)
        assert common is not None
        a, b = (
            coerce(context, builder, *x, common) for x in zip(args, signature.args, strict=True)
        )
        if common.element in types.real_domain:
            name = for_floats
            compare = builder.fcmp_unordered if name == "!=" else builder.fcmp_ordered
        elif getattr(common.element, "signed", False):
            name, compare = for_signed, builder.icmp_signed
        else:
            name, compare = for_unsigned, builder.icmp_unsigned
        return compare(name, a, b) if compares else getattr(builder, name)(a, b)

    type_callable(function)(lambda _: typer)
    lower_builtin(function, Vector, Vector)(lower)
    for scalar in (types.Number, types.Boolean):
        lower_builtin(function, Vector, scalar)(lower)
        lower_builtin(function, scalar, Vector)(lower)


for _name, _instructions in {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", "sdiv", "udiv"),
    "and": ("and_", "and_", "and_"),
    "or": ("or_", "or_", "or_"),
    "xor": ("xor", "xor", "xor"),
    "lshift": ("shl", "shl", "shl"),
    "rshift": ("ashr", "ashr", "lshr"),
}.items():
    _define_operator(getattr(operator, f"__{_name}__"), *_instructions)
    _define_operator(getattr(operator, f"__i{_name}__"), *_instructions)
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _define_operator(getattr(operator, _name), _symbol, _symbol, _symbol)


@intrinsic
def lanes(_: Any) -> Any:
    """Return the int32 vector 0, 1, ..., 15."""
    return Vector(types.int32)(), lambda *_: constant(I32, range(LANES))


@intrinsic
def convert(_: Any, value: Any, like: Any) -> Any:
    """Convert a scalar or vector to a vector with the elements of `like`, a dtype or a vector."""
    target = like if isinstance(like, Vector) else Vector(like.dtype)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return coerce(context, builder, args[0], value, target)

    return target(value, like), lower


@intrinsic
def reinterpret(_: Any, value: Any, dtype: Any) -> Any:
    """Read the same bits as another element type of the same width."""
    target = Vector(dtype.dtype)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return target(value, dtype), lower


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    """Take `a` where `mask` holds and `b` elsewhere. One of the two may be a scalar."""
    common: Any = _common(a, b)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.select(
            args[0],
            coerce(context, builder, args[1], a, common),
            coerce(context, builder, args[2], b, common),
        )

    return common(mask, a, b), lower


def _llvm_math(name: str, *operands: Any) -> Any:
    common: Any = _common(*operands)

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        args = [coerce(context, builder, *x, common) for x in zip(args, operands, strict=True)]
        return call_llvm(builder, f"llvm.{name}.{mangle(args[0].type)}", args[0].type, args)

    return common(*operands), lower


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, fused where the processor can."""
    return _llvm_math("fmuladd", a, b, c)


@intrinsic
def absolute(_: Any, x: Any) -> Any:
    return _llvm_math("fabs", x)


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return _llvm_math("sqrt", x)


@intrinsic
def libm_exp(_: Any, x: Any) -> Any:
    return _llvm_math("exp", x)


@intrinsic
def libm_log(_: Any, x: Any) -> Any:
    return _llvm_math("log", x)


def _fold(x: Any, combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Reduce a vector by combining neighbours, then neighbouring pairs, and so on."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = args[0]
        for distance in (1, 2, 4, 8):
            partners = constant(I32, [lane ^ distance for lane in range(LANES)])
            value = combine(builder, value, builder.shuffle_vector(value, value, partners))
        return builder.extract_element(value, I32(0))

    return x.element(x), lower


@intrinsic
def total(_: Any, x: Any) -> Any:
    """Sum float lanes pairwise."""
    return _fold(x, lambda builder, a, b: builder.fadd(a, b))


@intrinsic
def largest(_: Any, x: Any) -> Any:
    """Return the maximum of float lanes that hold no NaN."""
    return _fold(x, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b))


@intrinsic
def running_total(_: Any, x: Any) -> Any:
    """Return inclusive prefix sums of float lanes, by doubling shifts (Hillis and Steele)."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = args[0]
        for distance in (1, 2, 4, 8):
            sources = constant(I32, range(LANES - distance, 2 * LANES - distance))
            value = builder.fadd(value, builder.shuffle_vector(value.type(None), value, sources))
        return value

    return x(x), lower


@intrinsic
def flipped(_: Any, x: Any) -> Any:
    """Reverse the order of the lanes."""

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.shuffle_vector(args[0], args[0], constant(I32, range(LANES)[::-1]))

    return x(x), lower


@intrinsic
def lane(_: Any, x: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.extract_element(args[0], builder.and_(args[1], args[1].type(LANES - 1)))

    return x.element(x, types.intp), lower


def _count_bits(mask: Any, name: str, *flags: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.IntType(LANES))
        count = call_llvm(builder, f"llvm.{name}.i{LANES}", bits.type, [bits, *flags])
        return builder.zext(count, context.get_value_type(types.intp))

    return types.intp(mask), lower


@intrinsic
def leading_false(_: Any, mask: Any) -> Any:
    """Count the lanes before the first true one: its index, or `LANES` if there is none."""
    return _count_bits(mask, "cttz", private.FALSE_BIT)


@intrinsic
def trailing_false(_: Any, mask: Any) -> Any:
    """Count the lanes after the last true one, or `LANES` if there is none."""
    return _count_bits(mask, "ctlz", private.FALSE_BIT)
