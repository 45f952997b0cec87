"""SIMD values for Numba kernels.

Left to itself the compiler will not vectorise a float minimum or sum without `fastmath`, and
`fastmath` deletes the add-then-subtract that rounds. These are LLVM's own portable vectors, so the
same kernel becomes AVX-512, AVX2, NEON or scalar code.
"""

# Numba types this code.
# mypy: ignore-errors

import operator

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from truetally.kernels import cpu_features

BYTES = 64 if "+avx512bw" in cpu_features() else 32
LANES = BYTES // 4
LINE = 32  # 16-bit codes in a cache line
SPARE = (1 << 16) - LINE  # the codes from here on are NaN, in bfloat16 and in float16


class Vector(types.Type):
    """`LANES` floats or unsigned integers, or `BYTES` bytes."""

    def __init__(self, element):
        self.element = element
        self.lanes = BYTES if element == types.uint8 else LANES
        self.floating = isinstance(element, types.Float)
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager, vector):
        element = manager.lookup(vector.element).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


FLOATS, BITS, DOUBLES = Vector(types.float32), Vector(types.uint32), Vector(types.float64)


def _define(function, on_floats, on_integers):
    """Give vectors a binary operator, as the named LLVM instructions."""

    @type_callable(function)
    def _(context):
        return lambda a, b: a if isinstance(a, Vector) and a == b else None

    @lower_builtin(function, Vector, Vector)
    def _(context, builder, signature, args):
        return getattr(builder, on_floats if signature.args[0].floating else on_integers)(*args)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv", None)
_define(operator.and_, None, "and_")
_define(operator.or_, None, "or_")
_define(operator.lshift, None, "shl")
_define(operator.rshift, None, "lshr")


def _address(context, builder, signature, args, pointee):
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.bitcast(builder.gep(data, [args[1]]), pointee.as_pointer())


def _call(builder, name, result, args):
    signature = ir.FunctionType(result, [arg.type for arg in args])
    declared = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(declared, args)


def _shuffle(builder, a, b, order):
    return builder.shuffle_vector(
        a, b, ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
    )


def _compare(builder, vector, relation, a, b):
    return (builder.fcmp_ordered if vector.floating else builder.icmp_unsigned)(relation, a, b)


@intrinsic
def load(_, array, index):
    """Read a vector from `index` on, unchecked. An array of uint16 is read as bfloat16."""
    bfloat16 = array.dtype == types.uint16
    result = FLOATS if bfloat16 else Vector(array.dtype)

    def generate(context, builder, signature, args):
        stored = context.get_value_type(Vector(array.dtype))
        value = builder.load(_address(context, builder, signature, args, stored), align=1)
        if not bfloat16:
            return value
        wide = context.get_value_type(BITS)
        shifted = builder.shl(builder.zext(value, wide), ir.Constant(wide, [16] * LANES))
        return builder.bitcast(shifted, context.get_value_type(FLOATS))

    return result(array, types.intp), generate


@intrinsic
def store(_, array, index, vector):
    """Write a vector's bytes from `index` on, unchecked."""

    def generate(context, builder, signature, args):
        builder.store(args[2], _address(context, builder, signature, args, args[2].type), align=1)

    return types.void(array, types.intp, vector), generate


@intrinsic
def interleave(_, source, first, second, result, index):
    """Read `BYTES` from `first` and from `second` on, and write their elements in turns."""
    lanes = 8 * BYTES // source.dtype.bitwidth

    def generate(context, builder, signature, args):
        def address(array, offset, vector):
            data = context.make_array(signature.args[array])(context, builder, args[array]).data
            return builder.bitcast(builder.gep(data, [args[offset]]), vector.as_pointer())

        vector = ir.VectorType(context.get_value_type(source.dtype), lanes)
        a, b = (builder.load(address(0, offset, vector), align=1) for offset in (1, 2))
        both = _shuffle(builder, a, b, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])
        builder.store(both, address(3, 4, both.type), align=1)

    return types.void(source, types.intp, types.intp, result, types.intp), generate


def _shorts(numbers):
    return ir.Constant(ir.VectorType(ir.IntType(16), LINE), np.broadcast_to(numbers, LINE).tolist())


def _line(context, builder, signature, args):
    """Load a line of 16-bit floats. Return their codes, and those of their magnitudes."""
    codes = builder.load(_address(context, builder, signature, args, _shorts(0).type), align=1)
    return codes, builder.and_(codes, _shorts(0x7FFF))


@intrinsic
def extreme_codes(_, codes, index):
    """Return the codes of a line's amax and amin, which is 0 if it holds only zeros."""

    def generate(context, builder, signature, args):
        (_, sizes), short = _line(context, builder, signature, args), ir.IntType(16)
        peak = _call(builder, f"llvm.vector.reduce.umax.v{LINE}i16", short, [sizes])
        wrapped = builder.sub(sizes, _shorts(1))
        least = _call(builder, f"llvm.vector.reduce.umin.v{LINE}i16", short, [wrapped])
        found = peak, builder.add(least, ir.Constant(short, 1))
        return context.make_tuple(builder, signature.return_type, found)

    return types.UniTuple(types.uint16, 2)(codes, types.intp), generate


@intrinsic
def spread_zeros(_, codes, index, result):
    """Copy a line, with each zero as `SPARE` plus its place, and no NaN beyond `SPARE` − 1."""

    def generate(context, builder, signature, args):
        line, sizes = _line(context, builder, signature, args)
        last, spare = _shorts(SPARE - 1), _shorts(range(SPARE, SPARE + LINE))
        line = builder.select(builder.icmp_unsigned("<", line, last), line, last)
        line = builder.select(builder.icmp_unsigned("==", sizes, _shorts(0)), spare, line)
        data = context.make_array(result)(context, builder, args[2]).data
        builder.store(line, builder.bitcast(data, line.type.as_pointer()), align=1)

    return types.void(codes, types.intp, result), generate


@intrinsic
def pointer(_, address):
    """Turn an integer into what `numba.carray` takes."""

    def generate(context, builder, signature, args):
        return builder.inttoptr(args[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.intp), generate


@intrinsic
def prefetch(_, address):
    """Ask for a cache line that may be read soon. Any address is harmless."""

    def generate(context, builder, signature, args):
        line = builder.inttoptr(args[0], context.get_value_type(types.voidptr))
        read, into_l2, data = (ir.Constant(ir.IntType(32), flag) for flag in (0, 2, 1))
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), [line, read, into_l2, data])

    return types.void(types.intp), generate


def _filler(vector):
    def fill(_, number):
        def generate(context, builder, signature, args):
            value = context.cast(builder, args[0], number, vector.element)
            blank = ir.Constant(context.get_value_type(vector), None)
            first = builder.insert_element(blank, value, ir.Constant(ir.IntType(32), 0))
            return _shuffle(builder, first, first, [0] * vector.lanes)

        return vector(number), generate

    return intrinsic(fill)


def _converter(result, instruction):
    def convert(_, vector):
        def generate(context, builder, signature, args):
            return getattr(builder, instruction)(args[0], context.get_value_type(result))

        return result(vector), generate

    return intrinsic(convert)


def _chooser(relation):
    def choose(_, a, b):
        def generate(context, builder, signature, args):
            return builder.select(_compare(builder, a, relation, *args), *args)

        return a(a, a), generate

    return intrinsic(choose)


def _comparison(relation):
    def compare(_, a, b):
        result = BITS if a.floating else a

        def generate(context, builder, signature, args):
            holds = _compare(builder, a, relation, *args)
            return builder.sext(holds, context.get_value_type(result))

        return result(a, a), generate

    return intrinsic(compare)


def _counter_of(vector):
    """AVX-512 compares into a mask, whose bits are quick to count. Elsewhere each lane counts."""
    return types.int64 if BYTES == 64 else BITS if vector.floating else vector


@intrinsic
def counter(_, vector):
    """Return a count of nothing, to which `count_below` or `count_equal` of such vectors adds."""

    def generate(context, builder, signature, args):
        return ir.Constant(context.get_value_type(signature.return_type), None)

    return _counter_of(vector)(vector), generate


@intrinsic
def counted(_, count):
    """Return a `counter` as a number. One of bytes may have been added to at most 255 times."""

    def generate(context, builder, signature, args):
        if count == types.int64:
            return args[0]
        lanes = args[0]
        if count != BITS:
            lanes = builder.zext(lanes, ir.VectorType(ir.IntType(32), count.lanes))
        name = f"llvm.vector.reduce.add.v{count.lanes}i32"
        return builder.zext(_call(builder, name, ir.IntType(32), [lanes]), ir.IntType(64))

    return types.int64(count), generate


def _counting(relation):
    def count(_, a, b):
        def generate(context, builder, signature, args):
            holds = _compare(builder, a, relation, *args)
            if BYTES < 64:
                return builder.zext(holds, context.get_value_type(signature.return_type))
            mask = builder.bitcast(holds, ir.IntType(a.lanes))
            return builder.ctpop(builder.zext(mask, ir.IntType(64)) if a.lanes < 64 else mask)

        return _counter_of(a)(a, a), generate

    return intrinsic(count)


def _alternator(first):
    def alternate(_, a, b):
        def generate(context, builder, signature, args):
            return _shuffle(builder, *args, list(range(first, 2 * LANES, 2)))

        return a(a, a), generate

    return intrinsic(alternate)


def _reducer(relation):
    """Reduce across lanes by halving: to the extreme under `relation`, or else to the sum."""

    def reduce(_, vector):
        def generate(context, builder, signature, args):
            value, width = args[0], vector.lanes
            while width := width // 2:
                a = _shuffle(builder, value, value, list(range(width)))
                b = _shuffle(builder, value, value, list(range(width, 2 * width)))
                if relation:
                    value = builder.select(_compare(builder, vector, relation, a, b), a, b)
                else:
                    value = (builder.fadd if vector.floating else builder.add)(a, b)
            return builder.extract_element(value, ir.Constant(ir.IntType(32), 0))

        return vector.element(vector), generate

    return intrinsic(reduce)


@intrinsic
def multiply_add(_, a, b, c):
    """Return a·b + c, fused where the processor can."""

    def generate(context, builder, signature, args):
        return _call(builder, f"llvm.fmuladd.v{LANES}f{a.element.bitwidth}", args[0].type, args)

    return a(a, a, a), generate


# One number in every lane.
floats, words, doubles = _filler(FLOATS), _filler(BITS), _filler(DOUBLES)
octets = _filler(Vector(types.uint8))

as_bits, as_floats = _converter(BITS, "bitcast"), _converter(FLOATS, "bitcast")
widen = _converter(DOUBLES, "fpext")

# Both give their second operand if either is NaN.
maximum, minimum = _chooser(">"), _chooser("<")

# All ones where it holds, and what to add to a `counter` for that.
below = _comparison("<")
count_below, count_equal = _counting("<"), _counting("==")

# Every other lane of two vectors laid end to end.
evens, odds = _alternator(0), _alternator(1)

total, largest, smallest = _reducer(None), _reducer(">"), _reducer("<")
