"""What Numba lacks for our kernels: raw tensor memory, 16-bit floats, and torch's own threads."""

import ctypes
import struct
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

# Numba has no 16-bit floats, so their bits travel as integers and the sign tells the two formats apart.
STORAGE = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}

_FLOAT, _INT16, _INT32 = ir.FloatType(), ir.IntType(16), ir.IntType(32)

# Numba's `prange` would start a second thread pool, whose idle workers spin against torch's. This
# function of torch's stable C interface (torch/csrc/stable/c/shim.h) runs a kernel on torch's pool.
_parallel_for = ctypes.CDLL(str(min(Path(torch.__file__).parent.glob("lib/*torch_cpu.*")))).torch_parallel_for
_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_char_p]
_PACK = [struct.Struct(f"{count}q").pack for count in range(16)]


def kernel(*, fastmath: bool) -> Callable[[Callable[..., None]], Any]:
    """Compile `function(begin, end, arguments)` at its first `launch`, and cache it on disk.

    No sooner, since LLVM ends the process at an instruction that this CPU lacks.
    """
    signature = types.void(types.int64, types.int64, types.CPointer(types.int64))
    flags = {"reassoc", "contract", "nsz"} if fastmath else False  # NaN and infinity must still propagate
    compiler = numba.cfunc(signature, fastmath=flags, error_model="numpy", cache=True)
    return lambda function: cache(lambda: compiler(function))


def launch(compiled: Any, count: int, *arguments: int) -> None:
    """Share `range(count)` between torch's threads. The arguments are sizes and addresses."""
    if _parallel_for(0, count, 1, compiled().address, _PACK[len(arguments)](*arguments)):
        raise RuntimeError("torch could not run a kernel on its threads")


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    """An address as a pointer, for `numba.carray`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(types.voidptr))

    return types.voidptr(address), emit


@intrinsic
def keep(_: Any, array: Any) -> Any:
    """Numba frees an array after its last use, which a raw address is not. This is."""
    return types.void(array), lambda *_: None


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Ask for the cache line at `address`, which need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = builder.inttoptr(values[0], context.get_value_type(types.voidptr))
        shape = ir.FunctionType(ir.VoidType(), [target.type, _INT32, _INT32, _INT32])
        read, keep, data = _INT32(0), _INT32(3), _INT32(1)
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=shape), [target, read, keep, data])

    return types.void(address), emit


def emit_widen(builder: Any, value: Any, stored: Any) -> Any:
    """LLVM code that turns a scalar or a vector from a `STORAGE` array into float32."""

    def alike(element: Any) -> Any:
        return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element

    if stored == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(value, alike(_INT32)), alike(_INT32)(16)), alike(_FLOAT))
    if stored == types.int16:
        return builder.fpext(builder.bitcast(value, alike(ir.HalfType())), alike(_FLOAT))
    return value


@intrinsic
def widen(_: Any, stored: Any) -> Any:
    """An element of a `STORAGE` array as float32."""
    return types.float32(stored), lambda context, builder, signature, values: emit_widen(builder, values[0], stored)


@intrinsic
def narrow(_: Any, value: Any, array: Any) -> Any:
    """A float32 as an element of the `STORAGE` array `array`, rounded to nearest even as torch does."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if array.dtype == types.uint16:
            bits = builder.bitcast(values[0], _INT32)
            odd = builder.and_(builder.lshr(bits, _INT32(16)), _INT32(1))
            rounded = builder.add(builder.add(bits, _INT32(0x7FFF)), odd)
            return builder.trunc(builder.lshr(rounded, _INT32(16)), _INT16)
        if array.dtype == types.int16:
            return builder.bitcast(builder.fptrunc(values[0], ir.HalfType()), _INT16)
        return values[0]

    return array.dtype(types.float32, array), emit
