"""The compiled loops. They check no bounds: `Store` has checked the index, and callers keep the arrays alive.

All but `unpacker` serve any data with one signature.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rlfeed.batch import Array
from rlfeed.compiled import compiled, copy, inlined, load, prefetch, scatter_row

ROW_BITS = 32
"""A row's code is `slot << ROW_BITS | row`. Code 0 is a row of zeros, for padding."""
UNUSUAL = 2**40
_ROWS_AHEAD = 16
_PREFETCHED_BYTES = 2304
_LANES = 512
_BLOCK = 64


@inlined
def _mix(value: Any) -> Any:
    """SplitMix64's output function."""
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@inlined
def _scramble(value: Any, key: Any) -> Any:
    value = np.uint32(np.uint32(value ^ key) * np.uint32(0x9E3779B1))
    return np.uint32(np.uint32(value ^ (value >> np.uint32(15))) * np.uint32(0x85EBCA6B))


@inlined
def _feistel(values: Array, count: Any, high: Array, low: Array, bits: int, height: Any, key: Any, rounds: int) -> None:
    """Permutes `values` within range(height << bits), in loops that the compiler turns into vector code."""
    mask, drop = np.uint32((1 << bits) - 1), np.uint32(32 - bits)
    for lane in range(count):
        high[lane], low[lane] = values[lane] >> bits, values[lane] & mask
    for _ in range(rounds):
        key = _mix(key + np.uint64(0x9E3779B97F4A7C15))
        first, second = np.uint32(key), np.uint32(key >> np.uint64(32))
        for lane in range(count):
            step = np.uint32((np.uint64(_scramble(low[lane], first)) * np.uint64(height)) >> np.uint64(32))
            row = np.uint32(high[lane] + step)
            high[lane] = min(row, np.uint32(row - height))
        for lane in range(count):
            low[lane] = np.uint32(low[lane] + np.uint32(_scramble(high[lane], second) >> (drop & np.uint32(31)))) & mask
    for lane in range(count):
        values[lane] = np.int64(high[lane]) << bits | np.int64(low[lane])


@compiled
def shuffle(positions: Array, size: int, seed: int, out: Array) -> None:
    """Rising positions `epoch * size + i` -> the i-th of a permutation of range(size) by the seed and the epoch.

    A Feistel network over a grid just larger than `size`. A result outside `size` goes through it again.
    """
    bits = 2
    while 1 << (2 * bits) < size:
        bits += 1
    height = np.uint32(max(4, ((size - 1) >> bits) + 1))
    rounds = 3 if size > 4096 else 12  # a small grid mixes slowly
    high, low = np.empty(_LANES, np.uint32), np.empty(_LANES, np.uint32)
    values, places = np.empty(_LANES, np.int64), np.empty(_LANES, np.uint64)
    done = 0
    while done < len(positions):
        epoch, count = positions[done] // size, min(_LANES, len(positions) - done)
        if positions[done + count - 1] >= (epoch + 1) * size:
            count = 1
            while positions[done + count] < (epoch + 1) * size:
                count += 1
        source, target, key = positions[done:], out[done:], _mix(_mix(np.uint64(seed)) + np.uint64(epoch))
        done += count
        for lane in range(count):
            values[lane], places[lane] = source[lane] - epoch * size, lane
        while count:
            _feistel(values, count, high, low, bits, height, key, rounds)
            outside = np.uint64(0)
            for lane in range(count):
                target[places[lane]] = values[lane]
                if values[lane] >= size:
                    values[outside], places[outside] = values[lane], places[lane]
                    outside += np.uint64(1)
            count = np.int64(outside)


@compiled
def uniforms(positions: Array, seed: int, stream: int, out: Array) -> None:
    """A number in [0, 1) that depends on nothing but the seed, the stream and the position."""
    key = _mix(_mix(np.uint64(seed)) + np.uint64(stream))
    for i in range(len(positions)):
        bits = _mix(key + np.uint64(positions[i]) * np.uint64(0x9E3779B97F4A7C15))
        out[i] = np.int64(bits >> np.uint64(11)) * 2.0**-53


@compiled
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


@compiled
def spread(episodes: Array, starts: Array, lengths: Array, episode: Array, t: Array) -> None:
    """The episode and the t of each step, for `lengths` steps from `starts` on in each of `episodes`."""
    done = np.uint64(0)
    for i in range(len(episodes)):
        number, start = episodes[i], starts[i]
        for step in range(lengths[i]):
            episode[done + np.uint64(step)], t[done + np.uint64(step)] = number, start + step
        done += np.uint64(lengths[i])


@inlined
def _run_holding(head: int, runs: int, step: int) -> Any:
    """The address of the run that holds a step at or past the end of its episode's first run."""
    more = load(head + 24)
    low, high = (more >> 2) & 0x7FFFFFFF, more >> 33
    while low < high:
        middle = (low + high) >> 1
        if load(runs + 32 * middle + 8) < step:
            low = middle + 1
        else:
            high = middle
    return head if more < 4 else runs + 32 * low


@compiled
def locate(episodes: Array, runs: Array, episode: Array, t: Array, rows: Array, nexts: Array, endings: Array) -> None:
    """Steps `t[i, :]` of `episode[i]` -> their rows, their successors' rows, and ending bits. A negative t pads.

    A row of `runs` is (the code of t = 0, the last t, the code of the last step's successor, ending bits).
    A row of `episodes` is the same for its first run, but ends with that run's number and how many follow it.
    """
    width, heads, tails = len(t) // len(episode), np.int64(episodes.ctypes.data), np.int64(runs.ctypes.data)
    for i in range(len(episode)):
        head = heads + 32 * episode[i]
        base, last = load(head), load(head + 8)
        for column in range(width):
            j = np.uint64(i * width + column)
            step = t[j]
            row, after, ending = base + step, base + step + 1, 0
            if step < 0:
                row, after = 0, 0
            elif step >= last:
                run = _run_holding(head, tails, step)
                row = load(run) + min(step, load(run + 8))
                after = row + 1
                if step >= load(run + 8):
                    after, ending = load(run + 16), load(run + 24)
            rows[j], nexts[j], endings[j] = row, after, ending


@inlined
def _address(rows: int, index: int, bases: int, width: int) -> Any:
    code = load(rows + 8 * index)
    return load(bases + 8 * (code >> ROW_BITS)) + (code & 0xFFFFFFFF) * width


@inlined
def _copy_rows(rows: int, bases: int, width: int, out: int, start: int, stop: int, ahead: int, size: int) -> None:
    """Two moves of a constant `size` cover any width up to twice that, with no call to memcpy."""
    for i in range(start, stop):
        later = _address(rows, i + ahead, bases, width)
        prefetch(later)
        if size > 4:
            prefetch(later + width - 1)
        if size > 32:
            prefetch(later + 64)
        source, target = _address(rows, i, bases, width), out + i * width
        copy(target, source, size)
        copy(target + width - size, source + width - size, size)


@inlined
def _copy_stretches(rows: int, bases: int, width: int, out: int, start: int, stop: int, ahead: int) -> None:
    """One memcpy for each stretch of adjacent rows."""
    while start < stop:
        code, end = load(rows + 8 * start), start + 1
        while end + 8 <= stop and load(rows + 8 * end + 56) == code + end - start + 7:
            differences = 0
            for lane in range(8):  # one vector comparison
                differences |= (load(rows + 8 * (end + lane)) - lane) ^ (code + end - start)
            if differences:
                break
            end += 8
        while end < stop and load(rows + 8 * end) == code + end - start:
            end += 1
        later = _address(rows, start + ahead, bases, width)
        for offset in range(0, min((end - start) * width + 63, _PREFETCHED_BYTES), 64):
            prefetch(later + offset)
        copy(out + start * width, _address(rows, start, bases, width), (end - start) * width)
        start = end


@compiled
def gather(jobs: Array, samples: int, out: Array, adjacent: bool) -> None:
    """A job is (where its row codes are, rows a sample, where its slots' addresses are, row bytes, out offset).

    All columns advance together, a block of samples at a time, and prefetch the next block: so `new_obs`
    finds the lines that `obs` has just loaded. `adjacent` says that rows mostly follow each other.
    """
    most = 1
    for job in range(len(jobs)):  # with `ndarray.max`, loading this kernel would import SciPy
        most = max(most, jobs[job, 1])
    block = _BLOCK * 64 if adjacent and most == 1 else max(1, _BLOCK // most)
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


@functools.cache
def unpacker(widths: tuple[int, ...], stride: int) -> Callable[[int, Array, Array], None]:
    """A kernel that copies rows of the table at an address to an array a field, at the addresses in `targets`.

    This one is compiled for each layout of a row: with constant widths it takes a third less time.
    """

    def unpack(table: int, rows: Array, targets: Array) -> None:
        count, places = len(rows), np.int64(targets.ctypes.data)
        for i in range(count):
            later = table + rows[np.uint64(min(i + _ROWS_AHEAD, count - 1))] * stride
            for offset in range(0, stride, 64):
                prefetch(later + offset)
            scatter_row(table + rows[i] * stride, places, i, layout)

    layout = " ".join(map(str, widths))
    return compiled(unpack)


@compiled
def screen(values: Array, width: int, scales: Array, extremes: Array, scores: Array) -> None:
    """One pass over rows of `width` values, laid end to end, for `check`.

    `scales` is (least usual value, greatest usual value, 1 / usual change), and `extremes` the least and greatest
    so far. Both repeat their columns for several rows, so that the loop is long enough for vector code.
    A row's score is the sum of its squared changes from the row before, each in usual changes and at most 10,
    plus UNUSUAL if it has a value outside the usual ones.
    """
    low, high, weight, least, most = scales[0], scales[1], scales[2], extremes[0], extremes[1]
    own, scored = np.empty(len(low), np.int32), np.uint64(0)
    for start in range(0, len(values), len(low)):
        now = values[start : start + len(low)]
        before = values[start - width :] if start else np.concatenate((now[:width], now))
        unusual = False
        for i in range(len(now)):
            change = abs(now[i] - before[i]) * weight[i]
            change = change if change < np.float32(10) else np.float32(10)
            own[i] = np.int32(change * change)
            unusual |= (not now[i] >= low[i]) | (not now[i] <= high[i])
        for i in range(len(now)):
            least[i] = now[i] if now[i] < least[i] else least[i]
        for i in range(len(now)):
            most[i] = now[i] if now[i] > most[i] else most[i]
        for row in range(0, len(now), width):
            score = 0
            for i in range(np.uint64(row), np.uint64(row + width)):
                score += own[i]
            for i in range(row, row + width * unusual):
                score |= UNUSUAL * (not low[i] <= now[i] <= high[i])
            scores[scored] = score
            scored += np.uint64(1)


@compiled
def accumulate_backwards(values: Array, starts: Array, gamma: float) -> None:
    """Rewards [steps, width] become returns to go, in place, within each stretch between two `starts`."""
    for part in range(len(starts) - 1):
        for row in range(starts[part + 1] - 2, starts[part] - 1, -1):
            for column in range(values.shape[1]):
                values[row, column] += gamma * values[row + 1, column]
