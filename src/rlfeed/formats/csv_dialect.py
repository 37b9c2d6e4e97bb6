"""How a CSV file is written: its delimiter, its decimal mark, and where its header is."""

from __future__ import annotations

import codecs
import csv
import functools
import io
import re
from collections import Counter
from dataclasses import dataclass

from rlfeed.config import CsvOptions
from rlfeed.errors import ConfigError, DataError

_DELIMITERS = ",;\t|"
_SAMPLE_LINES = 40
_COMMA_NUMBER = re.compile(r"\s*[-+]?\d*,\d+([eE][-+]?\d+)?\s*")
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2},\d{3}\s*")
_NUMBER = re.compile(r"[-+]?[\d.,]+([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    decimal: str | None
    """None if the sample can't tell."""
    names: tuple[str, ...]
    lines_before_data: int


@functools.lru_cache(maxsize=16)
def find_dialect(head: bytes, complete: bool, options: CsvOptions) -> Dialect:
    """`head` is the start of the file, and `complete` says whether that is all of it."""
    lines = _decode(head, options.encoding, complete)
    sample = "".join(lines[options.skip_rows or 0 :][:_SAMPLE_LINES])
    delimiter, quote = options.delimiter or _delimiter(sample), options.quote or '"'
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote)
    try:
        rows = [(row, reader.line_num) for row in reader][options.skip_rows or 0 :]
    except csv.Error as error:
        raise DataError(f"is not readable as CSV: {error}") from None
    header = 0 if options.skip_rows is not None else _header_row([row for row, _ in rows])
    if header >= len(rows):
        raise DataError("has no header row")
    names = tuple(name.strip() for name in rows[header][0])
    names = (*(name.removeprefix("# ") for name in names[:1]), *names[1:])
    if all(_NUMBER.fullmatch(name) for name in names if name):
        raise DataError(f"has no header row: it starts with {delimiter.join(names)[:60]!r}")
    cells = [cell for row, _ in rows[header + 1 :] for cell in row]
    commas = [cell for cell in cells if "," in cell and _COMMA_NUMBER.fullmatch(cell)]
    if delimiter == "," and any("." in cell and _NUMBER.fullmatch(cell) for cell in cells):
        commas = []  # beside decimal points, "1,10" is a pair
    decimal = options.decimal or ("," if not all(map(_THOUSANDS.fullmatch, commas)) else None)
    return Dialect(delimiter, quote, decimal, names, rows[header][1])


def _decode(head: bytes, encoding: str, complete: bool) -> list[str]:
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(head, complete).removeprefix("\ufeff")
        if "\0" in text:
            raise UnicodeError("it has zero bytes, as UTF-16 does")
    except LookupError:
        raise ConfigError(f"Unknown `csv_options.encoding` {encoding!r}.") from None
    except UnicodeError as error:
        raise DataError(f"is not {encoding} text ({error}). Save it so, or set `csv_options.encoding`.") from None
    lines = io.StringIO(text, newline="").readlines()
    return lines if complete or len(lines) < 2 else lines[:-1]


def _delimiter(sample: str) -> str:
    present = [mark for mark in _DELIMITERS if mark in sample]
    if len(present) < 2:
        return present[0] if present else ","
    import clevercsv

    # Digits are all alike to the detector, and long runs of them only slow it. Commas between digits
    # may be decimal marks, so a delimiter must also show in a line of words: the header.
    worded = "".join(line for line in sample.splitlines() if len(re.findall(r"[^\W\d]{2}", line)) > 1)
    counts = {
        mark: max(line.count(mark) for line in sample.splitlines() if line in worded or not worded) for mark in present
    }
    candidates = [mark for mark in present if counts[mark]] or present
    found = clevercsv.Sniffer().sniff(re.sub(r"\d{4,}", "1234", sample)[:8192], delimiters=candidates)
    if found is None or not found.delimiter:
        raise DataError(f"could be divided by any of {candidates}. Set `csv_options.delimiter`.")
    return str(found.delimiter)


def _header_row(rows: list[list[str]]) -> int:
    """The first row that is about as full as the data rows are. A title above it fills few cells."""
    filled = [sum(1 for cell in row if cell.strip()) for row in rows]
    usual = Counter(count for count in filled if count > 1).most_common(1)
    if not usual:
        return next((row for row, count in enumerate(filled) if count), len(rows))
    width = len(rows[len(filled) - 1 - filled[::-1].index(usual[0][0])])
    least = max(2, usual[0][0] - 1)
    fitting = (row for row, count in enumerate(filled) if count >= least and not rows[row][0].startswith("# "))
    first = next(fitting, 0)
    if first and filled[first - 1] >= least and all(_NUMBER.fullmatch(cell.strip()) for cell in rows[first]):
        return first - 1  # NumPy writes its header as a comment
    return next((row for row in range(first, len(rows)) if filled[row] >= least and len(rows[row]) >= width - 1), first)
