"""A compiled pass over one long JSON line that lifts out its arrays of numbers and its packed strings.

What remains is small, and goes to a real parser. Anything unusual is left in it, so this only has to be
right about what it does accept. The line must end with a newline: no loop passes one. In the parts that read
numbers, positions are addresses.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from rlfeed.batch import Array
from rlfeed.compiled import as_float, compiled, copy, high_product, inlined, leading_zeros, load, load_byte

TEXT, INTEGERS, FLOATS, NARROW_FLOATS, FLAGS = range(5)
MOST_DIMENSIONS = 8
MARK = b'"\\u0001"'
"""Stands in the remainder for each value that was lifted out."""
_MARK = np.frombuffer(MARK, np.uint8)
_LEAST_LIFTED = 64
_LEAST_POWER, _GREATEST_POWER = -80, 60
_QUOTE, _BACKSLASH, _COMMA, _OPEN, _CLOSE, _SPACE, _MINUS, _PLUS, _POINT, _ZERO = b'"\\,[] -+.0'
_NOTHING = -1


def _word(text: bytes) -> int:
    return int.from_bytes(text, "little")


_TRUE, _FALSE, _NAN, _INFINITY, _PACKED = map(_word, (b"true", b"false", b"NaN", b"Infinity", b"BCJNG"))


def _power_of_ten(exponent: int) -> tuple[int, int, int]:
    """10^exponent as its leading 128 bits, rounded down, and the power of two of its leading bit."""
    scaled: int = (10**exponent << 512) if exponent >= 0 else (1 << 512) // 10**-exponent
    leading = scaled >> (scaled.bit_length() - 128)
    return leading >> 64, leading % 2**64, (scaled.bit_length() - 513) % 2**64


_POWERS = np.array([_power_of_ten(exponent) for exponent in range(_LEAST_POWER, _GREATEST_POWER + 1)], np.uint64)


@inlined
def _is_word(position: int, word: int, length: int) -> Any:
    matched = 0
    while matched < length and load_byte(position + matched) == (word >> 8 * matched) & 0xFF:
        matched += 1
    return matched == length


@inlined
def _digits(position: int, end: int, value: Any) -> tuple[int, Any]:
    """Append the digits at `position` to `value`, eight at a time where there are as many."""
    while position + 8 <= end:
        word = np.uint64(load(position))
        eight = word - np.uint64(0x3030303030303030)
        if (eight | (word + np.uint64(0x4646464646464646))) & np.uint64(0x8080808080808080):
            break
        eight = (eight * np.uint64(10) + (eight >> np.uint64(8))) & np.uint64(0x00FF00FF00FF00FF)
        eight = (eight * np.uint64(100) + (eight >> np.uint64(16))) & np.uint64(0x0000FFFF0000FFFF)
        value = value * np.uint64(10**8) + (
            (eight * np.uint64(10000) + (eight >> np.uint64(32))) & np.uint64(0xFFFFFFFF)
        )
        position += 8
    while _ZERO <= load_byte(position) <= _ZERO + 9:
        value = value * np.uint64(10) + np.uint64(load_byte(position) - _ZERO)
        position += 1
    return position, value


@inlined
def _nearest_float(digits: Any, exponent: int) -> Any:
    """digits * 10^exponent, correctly rounded (Eisel and Lemire's method), or NaN where that takes more work."""
    if digits == 0 or not _LEAST_POWER <= exponent <= _GREATEST_POWER:
        return 0.0 if digits == 0 else np.nan
    zeros, power = leading_zeros(digits), np.uint64(exponent - _LEAST_POWER)
    digits = digits << np.uint64(zeros)
    carried = high_product(digits, _POWERS[power, 1])
    low = digits * _POWERS[power, 0] + carried
    high = high_product(digits, _POWERS[power, 0]) + np.uint64(low < carried)
    spare = np.uint64(10) + (high >> np.uint64(63))
    half = np.uint64(1) << (spare - np.uint64(1))
    # The product is short by under two in its last place, so only one at the halfway point is in doubt.
    rest = high & (half + half - np.uint64(1))
    if (rest == half and low == 0) or (rest == half - np.uint64(1) and low >= np.uint64(0xFFFFFFFFFFFFFFFD)):
        return np.nan
    scale = np.int64(_POWERS[power, 2]) + np.int64(spare) - zeros + 1075
    return as_float(
        (np.uint64(scale) << np.uint64(52)) + (((high >> (spare - np.uint64(1))) + np.uint64(1)) >> np.uint64(1))
    )


@inlined
def _scalar(position: int, end: int) -> tuple[int, int, int, float]:
    """The position after a number or a flag, its kind or _NOTHING, and its value as an integer and as a float."""
    negative = load_byte(position) == _MINUS
    sign, start = 1 - 2 * np.int64(negative), position + np.int64(negative)
    position, digits = _digits(start, end, np.uint64(0))
    count, exponent, kind, value = position - start, 0, INTEGERS, 0.0
    if count == 0:
        kind = _NOTHING
        if _is_word(start, _FALSE, 5) and not negative:
            position, kind = start + 5, FLAGS
        elif _is_word(start, _TRUE, 4) and not negative:
            position, kind, digits = start + 4, FLAGS, np.uint64(1)
        elif _is_word(start, _NAN, 3) and not negative:
            position, kind, value = start + 3, FLOATS, np.nan
        elif _is_word(start, _INFINITY, 8):
            position, kind, value = start + 8, FLOATS, np.inf
    else:
        valid = count == 1 or load_byte(start) != _ZERO
        if load_byte(position) == _POINT:
            first = position + 1
            position, digits = _digits(first, end, digits)
            kind, exponent, valid = FLOATS, first - position, valid and position > first
            count += position - first
            while count > 19 and (load_byte(start) == _ZERO or load_byte(start) == _POINT):
                count, start = count - np.int64(load_byte(start) == _ZERO), start + 1
        if load_byte(position) | 32 == ord("e"):
            lowers = load_byte(position + 1) == _MINUS
            first = position + 1 + np.int64(lowers or load_byte(position + 1) == _PLUS)
            position, written = _digits(first, end, np.uint64(0))
            exponent += -np.int64(written) if lowers else np.int64(written)
            kind, valid = FLOATS, valid and 0 < position - first < 5
        if kind == FLOATS:
            value = _nearest_float(digits, exponent)
        if not valid or count > 19 or value != value or (kind == INTEGERS and np.int64(digits) < 0):
            kind = _NOTHING
    return position, kind, sign * np.int64(digits), sign * value


@compiled
def _array(position: int, end: int, numbers: Array, start: int, entry: Array) -> int:
    """Read a rectangular array into `numbers` and describe it in `entry`. Returns the position after it, or 0."""
    floats, shape, counts = numbers.view(np.float64), entry[4:], np.zeros(MOST_DIMENSIONS, np.int64)
    shape[:] = 0
    depth, dimensions, size, kind, narrow = 0, 0, start, _NOTHING, True
    while True:
        while load_byte(position) == _OPEN or load_byte(position) == _SPACE:
            depth, position = depth + np.int64(load_byte(position) == _OPEN), position + 1
        dimensions = dimensions or depth
        position, own, integer, value = _scalar(position, end)
        if own == _NOTHING or depth != dimensions or depth > MOST_DIMENSIONS:
            return 0
        if own != kind:
            if kind != _NOTHING and (own == FLAGS or kind == FLAGS):
                return 0
            for earlier in range(start, size if kind == INTEGERS else start):
                floats[earlier] = np.float64(numbers[earlier])
                narrow &= np.float32(floats[earlier]) == floats[earlier]
            value, kind = (np.float64(integer), kind) if own == INTEGERS and kind == FLOATS else (value, own)
        if kind == FLOATS:
            floats[np.uint64(size)] = value
            narrow &= np.float32(value) == value or value != value
        else:
            numbers[np.uint64(size)] = integer
        size += 1
        counts[np.uint64(depth - 1)] += 1
        while load_byte(position) != _COMMA:
            if load_byte(position) == _CLOSE:
                depth -= 1
                if shape[depth] and shape[depth] != counts[depth]:
                    return 0
                shape[depth], counts[depth] = counts[depth], 0
                if depth == 0:
                    entry[0], entry[1], entry[2] = NARROW_FLOATS if kind == FLOATS and narrow else kind, start, size
                    entry[3] = dimensions
                    return position + 1
                counts[depth - 1] += 1
            elif load_byte(position) != _SPACE:
                return 0
            position += 1
        position += 1


@compiled
def _string_end(line: Array, position: int) -> tuple[int, bool]:
    """The position after the string whose content starts here, and whether that is printable ASCII with no escapes."""
    is_plain = True
    while position < len(line):
        if position + 128 <= len(line):
            special, stretch = False, line[position : position + 128]
            for byte in range(128):  # compiles to vector comparisons
                special |= (stretch[byte] == _QUOTE) | (stretch[byte] == _BACKSLASH) | (np.int8(stretch[byte]) < _SPACE)
            if not special:
                position += 128
                continue
        stop = min(position + 128, len(line))
        while position < stop:
            if line[position] == _QUOTE:
                return position + 1, is_plain
            is_plain &= line[position] != _BACKSLASH and np.int8(line[position]) >= _SPACE
            position += 2 if line[position] == _BACKSLASH else 1
    return len(line), False


@compiled
def lift(line: Array, remainder: Array, numbers: Array, entries: Array) -> tuple[int, int]:
    """Returns the bytes in `remainder` and the rows in `entries`: (kind, start, stop, dimensions, shape...).

    `remainder` must be as long as the line, and `numbers` half as long. Nothing inside a list is lifted.
    """
    position = written = lifted = used = lists = 0
    first, last = np.int64(line.ctypes.data), np.int64(line.ctypes.data) + len(line)
    while position < len(line):
        end, has_room = position + 1, lists == 0 and lifted < len(entries)
        is_lifted = False
        if line[position] == _QUOTE:
            end, is_plain = _string_end(line, position + 1)
            is_lifted = (
                has_room and is_plain and end - position >= _LEAST_LIFTED and _is_word(first + position + 1, _PACKED, 5)
            )
            if is_lifted:
                entries[lifted, 0], entries[lifted, 1], entries[lifted, 2] = TEXT, position + 1, end - 1
        elif line[position] == _OPEN:
            after = _array(first + position, last, numbers, used, entries[lifted]) - first if has_room else 0
            is_lifted = after - position >= _LEAST_LIFTED
            end, used, lists = (after, entries[lifted, 2], 0) if is_lifted else (end, used, lists + 1)
        elif line[position] == _CLOSE:
            lists -= 1
        if is_lifted:
            for byte in range(len(_MARK)):
                remainder[written + byte] = _MARK[byte]
            written, lifted = written + len(_MARK), lifted + 1
        else:
            copy(np.int64(remainder.ctypes.data) + written, first + position, end - position)
            written += end - position
        position = end
    return written, lifted
