"""Sixteen-lane vectors for Numba. LLVM maps them to whatever SIMD the CPU has."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from hf_gptq_qat.kernels.jit import emit_widen

LANES = 16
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
def field(_: Any, words: Any, shift: Any, mask: Any) -> Any:
    """`(words >> shift) & mask`, as floats."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        shifted = builder.lshr(values[0], _splat(builder, values[1]))
        return builder.sitofp(builder.and_(shifted, _splat(builder, values[2])), FLOATS.llvm)

    return FLOATS(WORDS, types.int64, types.int64), emit


@intrinsic
def multiply_add(_: Any, left: Any, right: Any, addend: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fadd(builder.fmul(values[0], values[1], flags=["contract"]), values[2], flags=["contract"])

    return FLOATS(FLOATS, FLOATS, FLOATS), emit


@intrinsic
def add_up(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        scalar = ir.FloatType()
        shape = ir.FunctionType(scalar, [scalar, FLOATS.llvm])
        reduce = builder.module.declare_intrinsic(f"llvm.vector.reduce.fadd.v{LANES}f32", fnty=shape)
        return builder.call(reduce, [scalar(-0.0), values[0]], fastmath=["reassoc"])

    return types.float32(FLOATS), emit
