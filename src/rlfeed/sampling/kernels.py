"""The compiled loops. They check no bounds: `Store` has checked the index, and callers keep the arrays alive.

Each has one signature for any data, so it is compiled once and then loaded from disk.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from rlfeed.batch import Array

F = TypeVar("F", bound=Callable[..., Any])
ROW_BITS = 32
"""A row's code is `slot << ROW_BITS | row`. Code 0 is a row of zeros, for padding."""
_LANES = 512
_BLOCK = 64
_BYTE_POINTER = ir.IntType(8).as_pointer()


def _compiled(function: F) -> F:
    options = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # neither the install nor the user's cache folder is writable
        return cast(F, numba.njit(**options)(function))


def _inlined(function: F) -> F:
    return cast(F, numba.njit(inline="always")(function))


@intrinsic  # type: ignore[untyped-decorator]
def _load(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.IntType(64).as_pointer()))

    return numba.int64(numba.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        int32 = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [_BYTE_POINTER, int32, int32, int32])
        function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTE_POINTER], kind)
        builder.call(function, [builder.inttoptr(args[0], _BYTE_POINTER), int32(0), int32(3), int32(1)])

    return numba.void(numba.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def _copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        pointers = [builder.inttoptr(address, _BYTE_POINTER) for address in args[:2]]
        function = builder.module.declare_intrinsic("llvm.memcpy", [_BYTE_POINTER, _BYTE_POINTER, args[2].type])
        builder.call(function, [*pointers, args[2], ir.IntType(1)(0)])

    return numba.void(numba.int64, numba.int64, numba.int64), generate


@_inlined
def _mix(value: Any) -> Any:
    """SplitMix64's output function."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@_inlined
def _scramble(value: Any, key: Any) -> Any:
    value = np.uint32(np.uint32(value ^ key) * np.uint32(0x9E3779B1))
    return np.uint32(np.uint32(value ^ (value >> np.uint32(15))) * np.uint32(0x85EBCA6B))


@_compiled
def shuffle(positions: Array, size: int, seed: int, out: Array) -> None:
    """Position `epoch * size + i` -> the i-th of a permutation of range(size) that the seed and the epoch choose.

    A Feistel network over a grid just larger than `size`. A result outside `size` goes through it again.
    """
    bits = 2
    while 1 << (2 * bits) < size:
        bits += 1
    height, mask = np.uint32(max(4, ((size - 1) >> bits) + 1)), np.uint32((1 << bits) - 1)
    rounds = 3 if size > 4096 else 12  # a small grid mixes slowly
    drop = np.uint32(32 - bits)
    high, low, places = np.empty(_LANES, np.uint32), np.empty(_LANES, np.uint32), np.empty(_LANES, np.int64)
    done = 0
    while done < len(positions):
        epoch, count = positions[done] // size, 0
        base = epoch * size
        while count < min(_LANES, len(positions) - done) and 0 <= positions[done + count] - base < size:
            index = positions[done + count] - base
            high[count], low[count], places[count] = index >> bits, index & mask, done + count
            count += 1
        done += count
        while count:
            key = _mix(_mix(np.uint64(seed)) + np.uint64(epoch))
            for _ in range(rounds):
                key = _mix(key + np.uint64(0x9E3779B97F4A7C15))
                first, second = np.uint32(key), np.uint32(key >> np.uint64(32))
                for lane in range(count):
                    step = np.uint32((np.uint64(_scramble(low[lane], first)) * np.uint64(height)) >> np.uint64(32))
                    row = np.uint32(high[lane] + step)
                    row = min(row, np.uint32(row - height))
                    high[lane] = row
                    low[lane] = np.uint32(low[lane] + np.uint32(_scramble(row, second) >> drop)) & mask
            outside = 0
            for lane in range(count):
                index = np.int64(high[lane]) << bits | np.int64(low[lane])
                out[np.uint64(places[lane])] = index
                if index >= size:
                    high[outside], low[outside], places[outside] = high[lane], low[lane], places[lane]
                    outside += 1
            count = outside


@_compiled
def uniforms(positions: Array, seed: int, stream: int, out: Array) -> None:
    """A number in [0, 1) that depends on nothing but the seed, the stream and the position."""
    key = _mix(_mix(np.uint64(seed)) + np.uint64(stream))
    for i in range(len(positions)):
        bits = _mix(key + np.uint64(positions[i]) * np.uint64(0x9E3779B97F4A7C15))
        out[i] = np.int64(bits >> np.uint64(11)) * 2.0**-53


@_compiled
def divide(values: Array, starts: Array, guide: Array, shift: int, parts: Array, rests: Array) -> None:
    """The part between two `starts` that each value lies in, and how far in. `guide[v >> shift]` is not past it."""
    for i in range(len(values)):
        parts[i] = guide[np.uint64(values[i] >> shift)]
    for i in range(len(values)):
        part = np.uint64(parts[i])
        part += np.uint64(starts[part + np.uint64(1)] <= values[i])
        while starts[part + np.uint64(1)] <= values[i]:
            part += np.uint64(1)
        parts[i], rests[i] = part, values[i] - starts[part]


@_compiled
def locate(episodes: Array, runs: Array, episode: Array, t: Array, rows: Array, nexts: Array, endings: Array) -> None:
    """Steps `t[i, :]` of `episode[i]` -> their rows, their successors' rows, and ending bits. A negative t pads.

    A row of `runs` is (the code of t = 0, the last t, the code of the last step's successor, ending bits).
    A row of `episodes` is the same for its first run, but ends with that run's number and how many follow it.
    """
    width = len(t) // len(episode)
    for i in range(len(episode)):
        e = np.uint64(episode[i])
        base, last, after, more = episodes[e, 0], episodes[e, 1], episodes[e, 2], episodes[e, 3]
        for j in range(np.uint64(i * width), np.uint64((i + 1) * width)):
            step = t[j]
            if 0 <= step < last:
                rows[j], nexts[j], endings[j] = base + step, base + step + 1, 0
            elif step < 0:
                rows[j], nexts[j], endings[j] = 0, 0, 0
            elif more < 4:
                rows[j], nexts[j], endings[j] = base + last, after, more
            else:
                low, high = (more >> 2) & 0x7FFFFFFF, more >> 33
                while low < high:
                    middle = (low + high) >> 1
                    low, high = (middle + 1, high) if runs[middle, 1] < step else (low, middle)
                is_last = step >= runs[low, 1]
                rows[j] = runs[low, 0] + min(step, runs[low, 1])
                nexts[j], endings[j] = (runs[low, 2], runs[low, 3]) if is_last else (rows[j] + 1, 0)


@_inlined
def _address(rows: int, index: int, bases: int, width: int) -> Any:
    code = _load(rows + 8 * index)
    return _load(bases + 8 * (code >> ROW_BITS)) + (code & 0xFFFFFFFF) * width


@_inlined
def _copy_rows(rows: int, bases: int, width: int, out: int, start: int, stop: int, ahead: int, size: int) -> None:
    """Two moves of a constant `size` cover any width up to twice that, with no call to memcpy."""
    for i in range(start, stop):
        later = _address(rows, i + ahead, bases, width)
        _prefetch(later)
        if size > 4:
            _prefetch(later + width - 1)
        if size > 32:
            _prefetch(later + 64)
        source, target = _address(rows, i, bases, width), out + i * width
        _copy(target, source, size)
        _copy(target + width - size, source + width - size, size)


@_inlined
def _copy_stretches(rows: int, bases: int, width: int, out: int, start: int, stop: int, ahead: int) -> None:
    """One memcpy for each stretch of adjacent rows."""
    while start < stop:
        code, end = _load(rows + 8 * start), start + 1
        while end < stop and _load(rows + 8 * end) == code + end - start:
            end += 1
        later = _address(rows, start + ahead, bases, width)
        for offset in range(0, min((end - start) * width + 63, 512), 64):
            _prefetch(later + offset)
        _copy(out + start * width, _address(rows, start, bases, width), (end - start) * width)
        start = end


@_compiled
def gather(jobs: Array, samples: int, out: Array, adjacent: bool) -> None:
    """A job is (the address of its row codes, rows a sample, the address of its slots' addresses, row bytes, out offset).

    All columns advance together, a block of samples at a time, and prefetch the next block: so `new_obs`
    finds the lines that `obs` has just loaded. `adjacent` says that rows mostly follow each other.
    """
    block = _BLOCK * 64 if adjacent and jobs[:, 1].max() == 1 else max(1, _BLOCK // jobs[:, 1].max())
    for first in range(0, samples, block):
        for job in range(len(jobs)):
            rows, count, bases, width = jobs[job, 0], jobs[job, 1], jobs[job, 2], jobs[job, 3]
            target = np.int64(out.ctypes.data) + jobs[job, 4]
            start, stop = first * count, min(first + block, samples) * count
            ahead = min(block * count, samples * count - stop)
            if adjacent or width > 128 or width < 4:
                _copy_stretches(rows, bases, width, target, start, stop, ahead)
            elif width >= 64:
                _copy_rows(rows, bases, width, target, start, stop, ahead, 64)
            elif width >= 32:
                _copy_rows(rows, bases, width, target, start, stop, ahead, 32)
            elif width >= 16:
                _copy_rows(rows, bases, width, target, start, stop, ahead, 16)
            elif width >= 8:
                _copy_rows(rows, bases, width, target, start, stop, ahead, 8)
            else:
                _copy_rows(rows, bases, width, target, start, stop, ahead, 4)


@_compiled
def accumulate_backwards(values: Array, starts: Array, gamma: float) -> None:
    """Rewards [steps, width] become returns to go, in place, within each stretch between two `starts`."""
    for part in range(len(starts) - 1):
        for row in range(starts[part + 1] - 2, starts[part] - 1, -1):
            for column in range(values.shape[1]):
                values[row, column] += gamma * values[row + 1, column]
