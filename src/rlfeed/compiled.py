"""What the Numba kernels share: how they are compiled, and raw memory access. Importing this imports Numba."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic as _intrinsic

F = TypeVar("F", bound=Callable[..., Any])
_POINTER, _INT32, _INT64 = ir.IntType(8).as_pointer(), ir.IntType(32), ir.IntType(64)


class _QuickCache(FunctionCache):  # type: ignore[misc]
    """Numba's own imports SciPy and all that it could compile, for half a second. Running needs only its allocator."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        rtsys.initialize(context)
        return self._load_overload(signature, context)


def compiled(function: F) -> F:
    """Compiled on first use, and from then on loaded from disk."""
    kernel = numba.njit(nogil=True, error_model="numpy")(function)
    with suppress(RuntimeError):  # neither the install nor the user's cache folder is writable
        kernel._cache = _QuickCache(function)
    return cast(F, kernel)


def inlined(function: F) -> F:
    return cast(F, numba.njit(inline="always")(function))


def _instruction(function: Callable[..., Any]) -> Callable[..., Any]:
    return cast("Callable[..., Any]", _intrinsic(prefer_literal=True)(function))


def _emit_load(builder: Any, address: Any) -> Any:
    return builder.load(builder.inttoptr(address, _INT64.as_pointer()), align=1)


def _emit_copy(builder: Any, target: Any, source: Any, size: Any) -> None:
    pointers = [builder.inttoptr(address, _POINTER) for address in (target, source)]
    function = builder.module.declare_intrinsic("llvm.memcpy", [_POINTER, _POINTER, _INT64])
    builder.call(function, [*pointers, size, ir.IntType(1)(0)])


@_instruction
def load(_: Any, address: Any) -> Any:
    """The int64 at an address."""
    return numba.int64(numba.int64), lambda context, builder, signature, args: _emit_load(builder, *args)


@_instruction
def load_byte(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(args[0], _POINTER)), _INT64)

    return numba.int64(numba.int64), generate


@_instruction
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    kind = numba.void(numba.int64, numba.int64, numba.int64)
    return kind, lambda context, builder, signature, args: _emit_copy(builder, *args)


@_instruction
def prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_POINTER, _INT32, _INT32, _INT32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_POINTER], kind)
        builder.call(function, [builder.inttoptr(args[0], _POINTER), _INT32(0), _INT32(3), _INT32(1)])

    return numba.void(numba.int64), generate


@_instruction
def scatter_row(_: Any, row: Any, targets: Any, index: Any, layout: Any) -> Any:
    """Copy each field of a row to item `index` of its target. `layout` is a constant: the widths, as text."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        source = args[0]
        for field, width in enumerate(map(int, layout.literal_value.split())):
            target = _emit_load(builder, builder.add(args[1], _INT64(8 * field)))
            _emit_copy(builder, builder.add(target, builder.mul(args[2], _INT64(width))), source, _INT64(width))
            source = builder.add(source, _INT64(width))

    return numba.void(numba.int64, numba.int64, numba.int64, layout), generate


@_instruction
def high_product(_: Any, a: Any, b: Any) -> Any:
    """The upper 64 bits of a 128-bit product."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = ir.IntType(128)
        return builder.trunc(builder.lshr(builder.mul(*(builder.zext(arg, wide) for arg in args)), wide(64)), _INT64)

    return numba.uint64(numba.uint64, numba.uint64), generate


@_instruction
def leading_zeros(_: Any, value: Any) -> Any:
    return numba.int64(numba.uint64), lambda context, builder, signature, args: builder.ctlz(*args, ir.IntType(1)(0))


@_instruction
def as_float(_: Any, bits: Any) -> Any:
    return numba.float64(numba.uint64), lambda context, builder, signature, args: builder.bitcast(
        *args, ir.DoubleType()
    )
