"""How loratwin's functions are compiled and cached, by numba's public means alone."""

import hashlib
import operator
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    models,
    register_jitable,
    register_model,
    type_callable,
)

from loratwin.core.progress import note

Function = TypeVar("Function", bound=Callable[..., Any])
# The files whose functions and constants are compiled into the kernels of other files.
SHARED_SOURCES = ("compiled.py", "profile/step_time.py", "twin/**/*.py", "workload/*.py")
KERNELS: list[Any] = []
FEW = 16
# To mypy, the results of these conversions are plain integers.
int64, uint64 = cast(Callable[[Any], int], np.int64), cast(Callable[[Any], int], np.uint64)


def kernel(function: Function) -> Function:
    """An entry point that Python calls, cached on disk. `cli/precompile.py` must reach it."""
    # numba names its files after the function, and misses a change in a callee's file.
    function.__qualname__ += f"_{_digest_of_shared_sources()}"
    try:
        KERNELS.append(numba.njit(function, nogil=True, error_model="numpy", cache=True))
    except RuntimeError:  # no folder that it could cache in is writable
        KERNELS.append(numba.njit(function, nogil=True, error_model="numpy"))
    return cast(Function, KERNELS[-1])


def inlined(function: Function) -> Function:
    """A piece of a kernel. To Python, it stays the function that it was."""
    return register_jitable(forceinline=True, error_model="numpy")(function)


def pasted(function: Function) -> Function:
    """For kernels alone: a piece that returns records in a tuple, which a compiled call cannot."""
    return cast(Function, numba.njit(inline="always")(function))


@cache
def callback(function: Callable[[Any], float], record: np.dtype) -> Any:
    """Compiled for `call_at`, which takes its `address`. A ValueError says why it cannot be."""
    if "print" in function.__code__.co_names:
        raise ValueError("it cannot print")  # it would wait for ever for Python's lock
    try:
        return numba.cfunc(types.float64(numba.from_dtype(record)), error_model="numpy")(function)
    except KeyError as error:
        raise ValueError(f"there is no attribute {error}") from None
    except numba.NumbaError as error:
        raise ValueError(next(filter(str.strip, str(error).splitlines()[1:]), "")[:200]) from None


@cache
def _digest_of_shared_sources() -> str:
    folder = Path(__file__).parent
    sources = sorted(path for pattern in SHARED_SOURCES for path in folder.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]


@cache
def _announce() -> None:
    note("Compiling the twin. This takes about 30 s, once.")


class Span(types.Type):
    """A contiguous array as a bare address and shape. It has `len`, and indices from 0 up.

    numba counts the references to each array at each call, which would take most of the twin's
    time. A span has none to count.
    """

    def __init__(self, dtype: Any, ndim: int) -> None:
        self.dtype, self.ndim = dtype, ndim
        super().__init__(f"Span({dtype}, {ndim})")

    @property
    def item(self) -> Any:
        return Span(self.dtype, self.ndim - 1) if self.ndim > 1 else self.dtype


@register_model(Span)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span: Span) -> None:
        sizes = [(f"size_{axis}", types.intp) for axis in range(span.ndim)]
        super().__init__(manager, span, [("data", types.CPointer(span.dtype)), *sizes])


@type_callable(len)
def _type_len(context: Any) -> Any:
    return lambda span: types.intp if isinstance(span, Span) else None


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    return lambda span, index: span.item if isinstance(span, Span) else None


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda span, index, value: types.none if isinstance(span, Span) else None


@lower_builtin(len, Span)
def _len(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.extract_value(values[0], 1)


@lower_builtin(operator.getitem, Span, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    span = signature.args[0]
    address, *sizes = _row(context, builder, signature, values)
    if sizes:
        return _struct(context, builder, span.item, [address, *sizes])
    return context.unpack_value(builder, span.dtype, address)


@lower_builtin(operator.setitem, Span, types.Integer, types.Number)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> None:
    number = context.cast(builder, values[2], signature.args[2], signature.args[0].item)
    builder.store(number, _row(context, builder, signature, values)[0])


@lower_builtin(operator.setitem, Span, types.Integer, types.Record)
def _set_record(context: Any, builder: Any, signature: Any, values: Any) -> None:
    address = _row(context, builder, signature, values)[0]
    context.pack_value(builder, signature.args[2], values[2], address)


def _row(context: Any, builder: Any, signature: Any, values: Any) -> list:
    """The address and the shape of `span[index]`, for arguments that begin with those two."""
    span, offset = values[0], context.cast(builder, values[1], signature.args[1], types.intp)
    sizes = [builder.extract_value(span, 1 + axis) for axis in range(1, signature.args[0].ndim)]
    for size in sizes:
        offset = builder.mul(offset, size)
    return [builder.gep(builder.extract_value(span, 0), [offset], inbounds=True), *sizes]


def _struct(context: Any, builder: Any, kind: Any, members: list) -> Any:
    struct = context.get_value_type(kind)(ir.Undefined)
    for place, member in enumerate(members):
        struct = builder.insert_value(struct, member, place)
    return struct


@intrinsic
def _as_spans(typing_context: Any, arrays: Any) -> Any:
    _announce()  # numba types only what it has not found in its cache
    if any(array.layout != "C" for array in arrays):
        return None
    spans = types.NamedTuple([Span(a.dtype, a.ndim) for a in arrays], arrays.instance_class)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        members = []
        for place, (kind, span) in enumerate(zip(arrays, spans, strict=True)):
            value = builder.extract_value(values[0], place)
            array = context.make_array(kind)(context, builder, value)
            sizes = [builder.extract_value(array.shape, axis) for axis in range(kind.ndim)]
            members.append(_struct(context, builder, span, [array.data, *sizes]))
        return _struct(context, builder, spans, members)

    return spans(arrays), emit


@intrinsic
def _prefetch(typing_context: Any, record: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, i32 = builder.bitcast(values[0], ir.IntType(8).as_pointer()), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [address.type, i32, i32, i32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, i32(0), i32(3), i32(1)])  # to read, all levels, data

    return types.void(record), emit


@intrinsic
def _sum_of_few(typing_context: Any, span: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        i32 = ir.IntType(32)
        vector = ir.VectorType(i32, FEW)
        address = builder.bitcast(_row(context, builder, signature, values)[0], vector.as_pointer())
        counts = builder.insert_element(vector(None), builder.trunc(values[2], i32), i32(0))
        counts = builder.shuffle_vector(counts, counts, vector(None))
        is_wanted = builder.icmp_signed("<", vector(list(range(FEW))), counts)
        wanted = builder.select(is_wanted, builder.load(address, align=4), vector(None))
        name, kind = f"llvm.vector.reduce.add.v{FEW}i32", ir.FunctionType(i32, [vector])
        return builder.call(builder.module.declare_intrinsic(name, (), kind), [wanted])

    return types.int32(span, types.intp, types.intp), emit


@intrinsic
def _trailing_zeros(typing_context: Any, bits: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(0))

    return types.int64(types.uint64), emit


@intrinsic
def _call_at(typing_context: Any, address: Any, record: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = ir.FunctionType(ir.DoubleType(), [values[1].type])
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), [values[1]])

    return types.float64(address, record), emit


# Calls a `callback`, by its address, with a record, so that it can be written after the twin.
call_at = cast(Callable[[int, Any], float], _call_at)
# A named tuple of a kernel's arrays with a span for each, which is valid until the kernel returns.
as_spans = cast(Callable[[Any], Any], _as_spans)
# Of an int32 span, `span[start : start + min(count, FEW)].sum()` in a few vector instructions.
# It reads FEW numbers, whatever the count.
sum_of_few = cast(Callable[[Any, int, int], int], _sum_of_few)
# Starts bringing a record into the CPU's cache, without waiting for it.
prefetch_record = cast(Callable[[Any], None], _prefetch)
trailing_zeros = cast(Callable[[int], int], _trailing_zeros)
