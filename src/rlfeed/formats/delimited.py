"""CSV and TSV, a row a step."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from rlfeed import arrow
from rlfeed.batch import Array
from rlfeed.config import CsvOptions
from rlfeed.dtypes import narrowed
from rlfeed.errors import DataError, brief
from rlfeed.formats import pickles
from rlfeed.formats.base import FRAGMENT_BYTES, Format, Fragment, Reading, Split
from rlfeed.formats.cells import Columns
from rlfeed.formats.csv_dialect import Dialect, find_dialect
from rlfeed.formats.json_parser import LineParser
from rlfeed.formats.roles import find_roles
from rlfeed.formats.tables import add_arrow, require_distinct
from rlfeed.sources.files import HEAD_BYTES, SourceFile
from rlfeed.sources.lines import line_blocks

_FLAG_WORDS = {"true": True, "false": False, "yes": True, "no": False, "y": True, "n": False, "t": True, "f": False}
_FLAG_WORDS |= {"np.true_": True, "np.false_": False}
_NULL_WORDS = arrow.from_texts([b"", b"null", b"none", b"na", b"n/a", b"#n/a"])
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "nan": "NaN", "inf": "Infinity"}
_NUMPY_SPACING = re.compile(r"(?<=[\w.\]])\s+(?=[-+\w.\[])")
_PYTHON_SPELLING = re.compile(r"\b(True|False|None|nan|inf)\b|(?<=\d)\.(?!\d)|,\s*(?=\])")


class Csv(Format):
    suffixes = (".csv", ".tsv", ".tab")
    reads_ranges = True

    def parts(self, file: SourceFile, split_bytes: int) -> int:
        # A line that ends inside quotes, or text that isn't UTF-8, has to be read from the start.
        head = file.head()
        plain = b"\0" not in head and b"\n" in head and not any(line.count(b'"') % 2 for line in head.split(b"\n")[:-1])
        return math.ceil(file.size / split_bytes) if plain else 1

    def read(self, split: Split, reading: Reading) -> Iterator[Fragment]:
        reading.unit = "row"
        options, size = reading.config.csv_options, HEAD_BYTES
        while len(head := split.file.head(size)) == size and head.count(b"\n") < 4 and size < 2**26:
            size *= 8
        dialect = find_dialect(head, len(head) < size, options)
        skip = 0 if split.part else dialect.lines_before_data
        reading.own_records += skip
        types: dict[str, pa.DataType] = {}
        for block in _blocks(split, dialect, options):
            table, numbers = _parse(block, skip, types, dialect, reading)
            skip = 0
            for fragment in reading.isolate(numbers, functools.partial(_typed, table, numbers, dialect, reading)):
                types = _types_of(fragment, dialect, reading)
                yield fragment


def _types_of(fragment: Fragment, dialect: Dialect, reading: Reading) -> dict[str, pa.DataType]:
    """The columns that held plain numbers or flags. Arrow can convert those as it parses the next block."""
    kinds = {"f": pa.float64(), "i": pa.int64(), "b": pa.bool_()}
    ids = find_roles(filter(None, dialect.names), reading.config).get("eps_id")
    leaves = {
        str(n): fragment.columns.get((name,))
        for n, name in enumerate(dialect.names)
        if not ids or name not in ids.names
    }
    return {
        n: kinds[v.dtype.kind] for n, v in leaves.items() if v is not None and v.ndim == 1 and v.dtype.kind in kinds
    }


def _blocks(split: Split, dialect: Dialect, options: CsvOptions) -> Iterator[Any]:
    """UTF-8 blocks of whole rows."""
    if options.encoding.lower().replace("-", "") not in ("utf8", "utf8sig", "ascii", "latin1", "cp1252"):
        if not split.part:
            with split.file.open() as stream:
                yield _as_utf8(stream.read(), options.encoding)
        return
    if options.multiline:
        if split.part:
            return
        split = Split(split.file)
    span, held = split.share(split.file.size), b""
    for block in line_blocks(split.file, span.start, span.stop, FRAGMENT_BYTES):
        data = held + (block if options.encoding == "utf-8" else _as_utf8(block, options.encoding))
        is_open = dialect.quote.encode() in data and data.count(dialect.quote.encode()) % 2
        held = data if is_open and len(data) < split.file.limits.line_bytes else b""
        if not held:
            yield data
    if held and split.parts > 1:
        raise DataError("has a line break inside quotes. Set `csv_options: {multiline: true}`.")
    if held:
        yield held


def _as_utf8(data: bytes | memoryview, encoding: str) -> bytes:
    try:
        return str(data, encoding).encode()
    except UnicodeError as error:
        raise DataError(f"is not {encoding} text throughout: {error}") from None


def _parse(
    block: bytes, skip: int, types: dict[str, pa.DataType], dialect: Dialect, reading: Reading
) -> tuple[Any, Array]:
    """The block's rows and each one's number. Columns are text, but for those that fit their `types`."""
    names = [f"{position}" for position in range(len(dialect.names))]
    bad: list[Any] = []

    def note(row: Any) -> str:
        bad.append(row)
        return "skip"

    try:
        table = csv.read_csv(
            pa.BufferReader(block if block.endswith(b"\n") else block + b"\n"),
            csv.ReadOptions(use_threads=False, block_size=len(block) + 16, skip_rows=skip, column_names=names),
            csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=note,
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()) | types,
                null_values=[""],
                strings_can_be_null=True,
                decimal_point=dialect.decimal or ".",
            ),
        )
    except pa.ArrowInvalid as error:
        if types:
            return _parse(block, skip, {}, dialect, reading)
        hint = " Save it as UTF-8, or set `csv_options.encoding`." if "UTF8" in str(error) else ""
        raise DataError(f"is not readable as CSV: {error}.{hint}") from None
    first = reading.own_records - skip
    numbers = np.arange(len(table) + len(bad)) + reading.own_records + 1
    reading.own_records += len(numbers)
    for row in bad:
        if row.text.strip(f" \t\x1a{dialect.delimiter}"):
            cause = f"has {row.actual_columns} cells but the header has {row.expected_columns}: {brief(row.text)}"
            reading.refuse(first + row.number, cause)
    numbers = np.setdiff1d(numbers, [first + row.number for row in bad], assume_unique=True) if bad else numbers
    if all(column.null_count for column in table.columns):
        filled = np.any([arrow.numbers(column.combine_chunks().is_valid()) for column in table.columns], axis=0)
        table, numbers = table.take(arrow.from_numpy(np.flatnonzero(filled))), numbers[filled]
    return table.combine_chunks(), numbers


def _typed(table: pa.Table, numbers: Array, dialect: Dialect, reading: Reading, span: slice) -> list[Fragment]:
    named = [name for name in dialect.names if name]
    require_distinct(named, reading)
    roles = {name: role for role, source in find_roles(named, reading.config).items() for name in source.names}
    columns = Columns(reading.config, text=True)
    for position, (name, cells) in enumerate(zip(dialect.names, table[span].columns, strict=True)):
        name = name or f"column_{position + 1}"
        if name not in reading.config.exclude and cells.null_count < len(cells):
            _add_column(columns, name, cells.chunk(0), roles.get(name), dialect)
    columns.leaves = {key: narrowed(leaf) for key, leaf in columns.leaves.items()}
    return [columns.fragment(numbers[span])]


def _add_column(columns: Columns, name: str, cells: pa.Array, role: str | None, dialect: Dialect) -> None:
    if cells.type != pa.string():
        return add_arrow(columns, (name,), cells)
    if columns.config.dtypes.get(name) == "object" and not str(cells.drop_null()[0]).startswith(("[", "{")):
        return columns.add((name,), cells.to_pylist())
    if (values := _numbers(cells, role, dialect.decimal)) is not None:
        return add_arrow(columns, (name,), values)
    cells = pc.utf8_trim_whitespace(cells)
    words = pc.utf8_lower(cells)
    present = pc.if_else(pc.is_in(words, _NULL_WORDS), pa.nulls(len(cells), pa.string()), cells)
    if (values := _numbers(present, role, dialect.decimal)) is not None:
        return add_arrow(columns, (name,), values)
    distinct = set(pc.utf8_lower(present).drop_null().unique().to_pylist())
    if distinct <= {"true", "false"} or (role in ("terminateds", "truncateds") and distinct <= _FLAG_WORDS.keys()):
        return columns.add((name,), [_FLAG_WORDS.get(word) for word in words.to_pylist()])
    texts = present.to_pylist()
    first = next(text for text in texts if text)
    # Spreadsheets write a negative number as (2.5). A tuple has a comma.
    if first[0] in "[{" or (first[0] == "(" and "," in first) or first.startswith(("array(", "tensor(")):
        parser = LineParser()
        return columns.add((name,), [text and _literal(text, parser, role) for text in texts])
    if role not in (None, "eps_id", "agent", "t") and not pickles.is_packed(first):
        _refuse_numbers_in(name, texts, role)
    return columns.add((name,), cells.to_pylist())


def _numbers(cells: pa.Array, role: str | None, decimal: str | None) -> pa.Array | None:
    is_id = role == "eps_id"
    if is_id and pc.any(pc.match_substring_regex(cells, r"^0[\dxX]|\.\d*[1-9]\d*0$")).as_py():
        return None  # 007 and 7 are different ids, and so are 1.10 and 1.1
    if decimal == ",":
        if pc.any(pc.match_substring(cells, ",")).as_py() and pc.any(pc.match_substring(cells, ".")).as_py():
            return None
        cells = pc.replace_substring(cells, ",", ".")
    for kind in (pa.int64(), pa.uint64(), pa.float64()):
        try:
            cells[:8].cast(kind)  # a cast that fails is slow, so try a few cells first
            values = cells.cast(kind)
        except pa.ArrowInvalid:
            continue
        inexact = is_id and kind == pa.float64() and (pc.max(pc.abs(values)).as_py() or 0) > 2**53
        return None if inexact else values
    return None


def _refuse_numbers_in(name: str, texts: list[str | None], role: str | None) -> None:
    """Text may be a named action, but text that is nearly a number is a fault."""
    for text in texts:
        if text and re.fullmatch(r"[-+]?[\d.]*,[\d.,]+", text):
            raise DataError(
                f"column {name!r} holds {text!r}, whose comma may mark decimals or thousands. "
                "Set `csv_options.decimal` to ',' for the first, or save it without separators."
            )
        if text and (role not in ("obs", "new_obs", "actions") or re.match(r"[-+\u2212(#$€£]|\d", text)):
            raise DataError(f"column {name!r} holds {brief(text)}, which is not a number")


def _literal(text: str, parser: LineParser, role: str | None) -> Any:
    """An array or dict written in a cell, as JSON, Python or NumPy prints it."""
    try:
        return parser.parse(text.encode())
    except DataError:
        if "..." in text and role:
            raise DataError(f"holds {brief(text)}: NumPy left out the middle when it printed this array") from None
    if text.startswith("(") and "," not in text:
        return text
    spelled = re.sub(r"\b(?:array|tensor|np\.\w+)\(([^()]*?)(?:,\s*(?:dtype|device)=[\w.:']+)*\)", r"\1", text)
    spelled = _NUMPY_SPACING.sub(",", spelled.translate(str.maketrans("()';", '[]",')))
    spelled = _PYTHON_SPELLING.sub(lambda m: _PYTHON_WORDS.get(m[0], ".0" if m[0] == "." else ""), spelled)
    try:
        return parser.parse(spelled.encode())
    except DataError:
        if role:
            raise DataError(f"holds {brief(text)}, which is not an array of numbers") from None
        return text
