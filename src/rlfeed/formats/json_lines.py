"""JSON: a record a line, one array of records, or pretty-printed records one after another."""

from __future__ import annotations

import codecs
import io
import json
import math
import re
import sys
from collections.abc import Iterator, Sequence, Set
from typing import Any

import numpy as np
import orjson

from rlfeed.errors import DataError
from rlfeed.formats.base import Format, Fragment, Reading, Split
from rlfeed.formats.json_parser import (
    LONG_LINE_BYTES,
    SCAN_FROM_BYTES,
    LineParser,
    explain,
    load_scanner,
    scanner_is_loaded,
)
from rlfeed.formats.records import record_fragments
from rlfeed.sources.files import SourceFile
from rlfeed.sources.lines import BLOCK_BYTES, line_blocks

_DOCUMENT = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{[ \t]*\r?\n|\{[^\n]*[,\[{]\s*\n[ \t]+[^{\s])")
_BETWEEN_RECORDS = re.compile(r"\s*")


class Json(Format):
    suffixes = (".json", ".jsonl", ".ndjson")
    magic = (b'{"', b"{\n", b"{\r", b"{ ", b"[{", b"[\n", b"[\r")
    reads_ranges = True

    def accompanies(self, name: str, neighbours: Set[str]) -> bool:
        # LeRobot keeps descriptions beside its tables.
        root, found, _ = name.rpartition("/meta/")
        return bool(found) and f"{root}/meta/info.json" in neighbours

    def prepare(self, files: Sequence[SourceFile]) -> None:
        is_large = sum(file.size for file in files) >= SCAN_FROM_BYTES // (16 if "numba" in sys.modules else 1)
        if is_large and b"\n" not in max(files, key=lambda file: file.size).head(LONG_LINE_BYTES):
            load_scanner()

    def parts(self, file: SourceFile, split_bytes: int) -> int:
        return 1 if _DOCUMENT.match(file.head(4096)) else math.ceil(file.size / split_bytes)

    def read(self, split: Split, reading: Reading) -> Iterator[Fragment]:
        if split.parts == 1 and _DOCUMENT.match(split.file.head(4096)):
            yield from _read_document(split.file, reading)
            return
        reading.unit = "line"
        parser, span = LineParser(scanner_is_loaded()), split.share(split.file.size)
        for block in line_blocks(split.file, span.start, span.stop):
            lines = _lines(block)
            numbers = np.arange(len(lines)) + reading.own_records + 1
            reading.own_records += len(lines)
            records, kept = _parse(lines, numbers, parser, reading)
            yield from record_fragments(records, kept, reading, text=True)


def _lines(block: memoryview) -> list[Any]:
    data: Any = block.obj
    if data.find(b"\n", 0, LONG_LINE_BYTES) >= 0:  # a copy of a short line is cheaper than a view
        return io.BytesIO(block).readlines()
    lines, start, size = [], 0, len(block)
    while start < size:
        end = data.find(b"\n", start, size) + 1 or size
        lines.append(block[start:end])
        start = end
    return lines


def _parse(lines: list[Any], numbers: Any, parser: LineParser, reading: Reading) -> tuple[list[Any], Any]:
    if max(map(len, lines)) < LONG_LINE_BYTES:
        try:
            return list(map(orjson.loads, lines)), numbers
        except orjson.JSONDecodeError:
            pass
    records, kept = [], []
    for number, line in zip(numbers, lines, strict=True):
        try:
            records.append(parser.parse(line))
            kept.append(number)
        except DataError as error:
            if bytes(line).removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
                reading.refuse(number, error.cause)
    return records, np.array(kept, np.int64)


def _read_document(file: SourceFile, reading: Reading) -> Iterator[Fragment]:
    count = 0
    for records in _Document(file).batches():
        yield from record_fragments(records, np.arange(len(records)) + count + 1, reading, text=True)
        count += len(records)


class _Document:
    """Reads records that are not a line each, holding about one of them in memory at a time."""

    def __init__(self, file: SourceFile) -> None:
        self._file, self._text, self._lines_before = file, "", 0
        self._in_array = self._wants_comma = False

    def batches(self) -> Iterator[list[Any]]:
        decode = codecs.getincrementaldecoder("utf-8-sig")().decode
        with self._file.open() as stream:
            at_end = False
            while not at_end:
                # Doubling keeps the repeated tries at one long record linear in all.
                data = stream.read(max(BLOCK_BYTES, len(self._text)))
                at_end = not data
                try:
                    self._text += decode(data, at_end)
                except UnicodeDecodeError:
                    raise DataError("is not UTF-8 text. Save it as UTF-8.", self._file.name) from None
                yield self._take_records(at_end)
                if len(self._text) > self._file.limits.line_bytes:
                    raise self._error("has a record longer than `limits.line_bytes`", 0)
        if self._in_array:
            raise self._error("is cut short: the array of records has no closing bracket", 0)

    def _take_records(self, at_end: bool) -> list[Any]:
        text, records, position = self._text, [], 0
        decoder = json.JSONDecoder()
        while (position := _BETWEEN_RECORDS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
            if self._is_punctuation(text[position]):
                position += 1
                continue
            try:
                record, position = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                if at_end or (error.pos < len(text) - 16 and not error.msg.startswith("Unterminated")):
                    raise self._error(explain(error).partition(" `on_error")[0], error.pos) from None
                break
            except (RecursionError, ValueError) as error:
                raise self._error(f"is nested too deeply or not valid JSON: {error}", position) from None
            records.append(record)
            self._wants_comma = self._in_array
        self._lines_before += text.count("\n", 0, position)
        self._text = text[position:]
        return records

    def _is_punctuation(self, mark: str) -> bool:
        if mark == ("]" if self._in_array else "["):
            self._in_array = not self._in_array
        elif mark != "," or not self._wants_comma:
            return False
        self._wants_comma = False
        return True

    def _error(self, cause: str, position: int) -> DataError:
        return DataError(cause, self._file.name, self._lines_before + self._text.count("\n", 0, position) + 1, "line")
