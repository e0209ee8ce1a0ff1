"""Sixteen-lane vectors for Numba. LLVM maps them to whatever SIMD the CPU has."""

from itertools import product
from typing import Any

import torch
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, register_model

from hf_gptq_qat.kernels.jit import emit_widen

LANES = 16
BAND, PANEL = 8, 2 * LANES  # the rows and columns of a product that are summed at once
PAIR_OFFSET = 128  # from here to twice this, bfloat16 counts in ones
_INT32 = ir.IntType(32)


class Vector(types.Type):
    def __init__(self, name: str, element: Any) -> None:
        super().__init__(name)
        self.llvm = ir.VectorType(element, LANES)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


FLOATS, WORDS = Vector("floats", ir.FloatType()), Vector("words", _INT32)


def _stretch(builder: Any, vector: Any) -> Any:
    sources = [lane * vector.type.count // LANES for lane in range(LANES)]
    return builder.shuffle_vector(vector, vector, WORDS.llvm(sources))


def _splat(builder: Any, integer: Any) -> Any:
    single = builder.insert_element(ir.VectorType(_INT32, 1)(None), builder.trunc(integer, _INT32), _INT32(0))
    return _stretch(builder, single)


@intrinsic
def zeros(_: Any) -> Any:
    return FLOATS(), lambda *_: FLOATS.llvm(None)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, start: Any, count: Any) -> Any:
    """`count` elements from flat position `start`, each repeated to fill the lanes. `count` is a constant."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.gep(context.make_array(array)(context, builder, values[0]).data, [values[1]])
        shape = ir.VectorType(context.get_data_type(array.dtype), count.literal_value)
        loaded = builder.load(builder.bitcast(first, shape.as_pointer()), align=1, typ=shape)
        return emit_widen(builder, _stretch(builder, loaded), array.dtype)

    return (WORDS if array.dtype == types.int32 else FLOATS)(array, types.int64, count), emit


@intrinsic
def field(_: Any, words: Any, shift: Any, mask: Any, offset: Any) -> Any:
    """`(words >> shift) & mask | offset`, as floats."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifted = builder.lshr(values[0], _splat(builder, values[1]))
        masked = builder.and_(shifted, _splat(builder, values[2]))
        return builder.sitofp(builder.or_(masked, _splat(builder, values[3])), FLOATS.llvm)

    return FLOATS(WORDS, types.int64, types.int64, types.int64), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(builder.fmul(values[0], values[1], flags=["contract"]), values[2], flags=["contract"])

    return FLOATS(FLOATS, FLOATS, FLOATS), emit


@intrinsic
def pair_field(_: Any, words: Any, shift: Any) -> Any:
    """From each half of a word, the 4-bit code at `shift`, as the bfloat16 `PAIR_OFFSET + code`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        codes = builder.and_(builder.lshr(values[0], _splat(builder, values[1])), WORDS.llvm(0x000F000F))
        return builder.or_(codes, WORDS.llvm(0x43004300))

    return WORDS(WORDS, types.int64), emit


def _emit_pairs(builder: Any, *values: Any) -> Any:
    # llvmlite cannot name LLVM's bfloat, which the intrinsic takes.
    binding.initialize_native_asmparser()
    shape = ir.FunctionType(FLOATS.llvm, [WORDS.llvm, WORDS.llvm, FLOATS.llvm])
    return builder.asm(shape, "vdpbf16ps $2, $1, $0", "=v,v,v,0", values, side_effect=False)


@intrinsic
def multiply_add_pairs(_: Any, left: Any, right: Any, addend: Any) -> Any:
    """Each lane holds two bfloat16s, and gains both their products. Only where `multiplies_pairs`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_pairs(builder, *values)

    return FLOATS(WORDS, WORDS, FLOATS), emit


@intrinsic
def add_band(_: Any, out_at: Any, out_width: Any, left_at: Any, strides: Any, right_at: Any, steps: Any) -> Any:
    """Add `left @ right` to `[BAND, PANEL]` floats. `left` is `[BAND, steps]` pairs, and `right` `[steps, PANEL]`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        out_at, out_width, left_at, strides, right_at, steps = values
        (row_stride, step_stride), number = cgutils.unpack_tuple(builder, strides), steps.type

        def cell(address: Any, row: Any, width: Any, column: Any, kind: Any) -> Any:
            words = builder.add(builder.mul(row, width), column)
            return builder.inttoptr(builder.add(address, builder.shl(words, number(2))), kind.as_pointer())

        # Unrolled here, so that every sum has a register of its own.
        places = product(range(BAND), range(0, PANEL, LANES))
        sums = {place: cgutils.alloca_once_value(builder, FLOATS.llvm(None)) for place in places}
        with cgutils.for_range(builder, steps) as loop:
            step = builder.mul(loop.index, step_stride)
            for (row, column), total in sums.items():
                left = _splat(builder, builder.load(cell(left_at, number(row), row_stride, step, _INT32)))
                right = builder.load(cell(right_at, loop.index, number(PANEL), number(column), WORDS.llvm), align=4)
                builder.store(_emit_pairs(builder, left, right, builder.load(total)), total)
        for (row, column), total in sums.items():
            out = cell(out_at, number(row), out_width, number(column), FLOATS.llvm)
            builder.store(builder.fadd(builder.load(out, align=4), builder.load(total)), out, align=4)

    size = types.int64
    return types.void(size, size, size, types.UniTuple(size, 2), size, size), emit


def multiplies_pairs() -> bool:
    features = config.CPU_FEATURES if config.CPU_FEATURES is not None else get_host_cpu_features()
    return "+avx512bf16" in features.split(",") and torch.backends.cpu.get_cpu_capability() == "AVX512"


@intrinsic
def add_up(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = ir.FloatType()
        shape = ir.FunctionType(scalar, [scalar, FLOATS.llvm])
        reduce = builder.module.declare_intrinsic(f"llvm.vector.reduce.fadd.v{LANES}f32", fnty=shape)
        return builder.call(reduce, [scalar(-0.0), values[0]], fastmath=["reassoc"])

    return types.float32(FLOATS), emit
