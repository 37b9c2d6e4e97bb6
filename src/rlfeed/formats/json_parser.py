"""Parses one line of JSON as Python writes it, with long lists of numbers going straight into arrays."""

from __future__ import annotations

import json
import math
from contextlib import suppress
from typing import Any

import numpy as np
import orjson
import simdjson

from rlfeed.batch import Array
from rlfeed.dtypes import narrowed
from rlfeed.errors import DataError

LONG_LINE_BYTES = 8192
# The fast parsers refuse NaN and Infinity. These numbers take their place while a line is parsed.
_STAND_INS = {b"NaN": 1.3579246801357913e-303, b"Infinity": 2.4681357902468024e-303}
_MEANINGS = dict(zip(_STAND_INS.values(), (math.nan, math.inf), strict=True))
_MEANINGS[-_STAND_INS[b"Infinity"]] = -math.inf


class LineParser:
    def __init__(self) -> None:
        self._parser = simdjson.Parser()
        self._has_stand_ins = False

    def parse(self, line: bytes | memoryview) -> Any:
        """Raises DataError for a line that is not JSON."""
        try:
            return orjson.loads(line) if len(line) < LONG_LINE_BYTES else self._parse_long(line)
        except (ValueError, RuntimeError):
            return parse_slowly(bytes(line))

    def _parse_long(self, line: bytes | memoryview) -> Any:
        try:
            document, self._has_stand_ins = self._parser.parse(line), False  # type: ignore[arg-type]
        except ValueError:
            document, self._has_stand_ins = self._parser.parse(_with_stand_ins(bytes(line))), True
        return self._convert(document)

    def _convert(self, element: Any) -> Any:
        if isinstance(element, simdjson.Object):
            return {key: self._convert(element[key]) for key in element}
        if isinstance(element, simdjson.Array):
            if (values := _as_array(element)) is not None:
                return narrowed(self._restore_array(values))
            items = element.as_list()
            if items and items[0] is False and _are_flags(items):
                with suppress(TypeError):  # 0.0 equals False too
                    return np.frombuffer(bytes(items), bool)  # type: ignore[arg-type]
            element = items
        return _restore(element) if self._has_stand_ins else element

    def _restore_array(self, values: Array) -> Array:
        if self._has_stand_ins and values.dtype.kind == "f":
            values = values.copy()
            for stand_in, meaning in _MEANINGS.items():
                values[values == stand_in] = meaning
        return values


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


def _as_array(element: Any) -> Array | None:
    """Equally shaped numbers as an array, else None."""
    shape, first = [], element
    while isinstance(first, simdjson.Array) and len(first) and len(shape) < 32:
        shape.append(len(first))
        first = first[0]
    if type(first) not in (int, float):
        return None
    for code, dtype in (("i", np.int64), ("u", np.uint64), ("d", np.float64))[0 if type(first) is int else 2 :]:
        try:
            values = np.frombuffer(element.as_buffer(of_type=code), dtype)
            # The buffer is flat, so it can't show rows that are too long and too short by as much.
            regular = values.size == math.prod(shape) and _is_regular(element, shape[1:])
        except (TypeError, ValueError):
            continue
        return values.reshape(shape) if regular else None
    return None


def _are_flags(items: list[Any]) -> bool:
    # Counting is quick only for the value that the list is full of.
    others = len(items) - items.count(False)
    return not others or others == list(filter(None, items)).count(True)


def _is_regular(element: Any, inner: list[int]) -> bool:
    if not inner:
        return True
    if set(map(len, element)) != {inner[0]}:
        return False
    return len(inner) == 1 or all(_is_regular(row, inner[1:]) for row in element)


def _with_stand_ins(line: bytes) -> bytes:
    if b'\\"' in line:
        raise ValueError("can't tell text from numbers by counting quotes")
    parts = line.split(b'"')
    for token, number in _STAND_INS.items():
        parts[::2] = [part.replace(token, b" %r " % number).replace(b"- ", b"-") for part in parts[::2]]
    return b'"'.join(parts)


def _restore(value: Any) -> Any:
    if isinstance(value, list):
        return [_restore(item) for item in value]
    if isinstance(value, dict):
        return {key: _restore(item) for key, item in value.items()}
    return _MEANINGS.get(value, value) if type(value) is float else value
