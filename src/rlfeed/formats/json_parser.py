"""Parses one line of JSON as Python writes it."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from rlfeed.errors import DataError

LONG_LINE_BYTES = 8192
SCAN_FROM_BYTES = 64 * 2**20
"""With less than this in long lines, loading the compiled scanner takes more time than it saves."""
_MOST_LIFTED = 4096


def scanner_is_loaded() -> bool:
    return "rlfeed.formats.json_scan" in sys.modules


def load_scanner() -> None:
    LineParser(scan=True).parse(b" " * LONG_LINE_BYTES + b"0")


class LineParser:
    """With `scan`, a long line's lists of numbers go straight into arrays."""

    def __init__(self, scan: bool = False) -> None:
        self._scan = scan
        self._remainder, self._numbers = np.empty(0, np.uint8), np.empty(0, np.int64)

    def parse(self, line: bytes | memoryview) -> Any:
        """Raises DataError for a line that is not JSON."""
        try:
            return self._parse_long(line) if self._scan and len(line) >= LONG_LINE_BYTES else orjson.loads(line)
        except (ValueError, RecursionError):  # orjson refuses the NaN that Python writes, too
            return parse_slowly(bytes(line))

    def _parse_long(self, line: bytes | memoryview) -> Any:
        from rlfeed.formats import json_scan

        line = line if line[-1:] == b"\n" else bytes(line) + b"\n"
        if len(self._remainder) < len(line):
            self._remainder, self._numbers = np.empty(2 * len(line), np.uint8), np.empty(len(line), np.int64)
            self._entries = np.empty((_MOST_LIFTED, 4 + json_scan.MOST_DIMENSIONS), np.int64)
        size, count = json_scan.lift(np.frombuffer(line, np.uint8), self._remainder, self._numbers, self._entries)
        remainder = self._remainder[:size].tobytes()
        if remainder.count(json_scan.MARK) != count:
            raise ValueError("the line holds the mark itself")
        types = {json_scan.INTEGERS: np.int64, json_scan.FLOATS: np.float64, json_scan.NARROW_FLOATS: np.float32}

        def lifted(kind: int, start: int, stop: int, dimensions: int, *shape: int) -> Any:
            if kind == json_scan.TEXT:
                return str(line[start:stop], "ascii")
            values = self._numbers[start:stop].reshape(shape[:dimensions])
            dtype = np.dtype(types.get(kind, bool))
            return (values.view(np.float64) if dtype.kind == "f" else values).astype(dtype)

        values = iter([lifted(*entry) for entry in self._entries[:count].tolist()])
        record = _put_back(orjson.loads(remainder), values)
        if next(values, None) is not None:
            raise ValueError("a key is repeated")
        return record


def _put_back(value: Any, lifted: Iterator[Any]) -> Any:
    if type(value) is dict:
        return {key: _put_back(member, lifted) for key, member in value.items()}
    return next(lifted) if value == "\x01" else value


def parse_slowly(line: bytes) -> Any:
    try:
        return json.loads(decode_text(line))
    except json.JSONDecodeError as error:
        raise DataError(explain(error)) from None
    except RecursionError:
        raise DataError("is nested too deeply") from None
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"is not valid JSON: {error}") from None


def decode_text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8.") from None


def explain(error: json.JSONDecodeError) -> str:
    if "\0" in error.doc[:8]:
        return "is not UTF-8 text (it has zero bytes, as UTF-16 does). Save it as UTF-8."
    if error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated"):
        return "is cut short: the JSON ends in the middle of a record. `on_error: skip` leaves it out."
    near = error.doc[max(0, error.pos - 20) : error.pos + 20]
    return f"is not valid JSON: {error.msg} at column {error.colno}, near {near!r}"
