"""The episode index: a table of runs, and a table of the episodes that they make up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from rlfeed import arrow
from rlfeed.batch import Array

TERMINATED, TRUNCATED, ENDS, CLOSING, DECLARED, TEXT_ID, STARTS = (1 << bit for bit in range(7))
"""A run's flags. A CLOSING run is one row that holds only its episode's final observation."""
NO_SUCCESSOR, STORED_SUCCESSOR, FOREIGN_SUCCESSOR = range(3)
ENDINGS = ("unfinished", "terminated", "truncated", "terminated")
"""By an episode's TERMINATED and TRUNCATED bits."""


class _Table:
    """Equally long columns: NumPy arrays of fixed types, and Arrow arrays of text."""

    numbers: ClassVar[dict[str, Any]]
    texts: ClassVar[tuple[str, ...]] = ()

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = {name: np.asarray(columns[name], dtype) for name, dtype in self.numbers.items()}
        self._columns |= {name: columns[name] for name in self.texts}

    def __getitem__(self, name: str) -> Any:
        return self._columns[name]

    def __len__(self) -> int:
        return len(self._columns["length"])

    def replace(self, **columns: Any) -> Self:
        return type(self)(self._columns | columns)

    def take(self, rows: Array) -> Self:
        if len(rows) == len(self) and (np.diff(rows) == 1).all():
            return self
        positions = arrow.from_numpy(rows)
        return type(self)({n: c.take(positions if n in self.texts else rows) for n, c in self._columns.items()})

    @classmethod
    def concat(cls, tables: Sequence[Self]) -> Self:
        if len(tables) == 1:
            return tables[0]
        numbers = {name: np.concatenate([table[name] for table in tables]) for name in cls.numbers}
        return cls(numbers | {name: pa.concat_arrays([table[name] for table in tables]) for name in cls.texts})

    def to_arrow(self) -> pa.Table:
        arrays = [c if name in self.texts else arrow.from_numpy(c) for name, c in self._columns.items()]
        return pa.Table.from_batches([pa.RecordBatch.from_arrays(arrays, list(self._columns))])

    @classmethod
    def from_arrow(cls, batch: pa.RecordBatch) -> Self:
        columns = {n: arrow.to_numpy(batch[n], np.dtype(dtype), (len(batch),)) for n, dtype in cls.numbers.items()}
        for name in cls.texts:
            batch[name].validate(full=True)
        return cls(columns | {name: batch[name] for name in cls.texts})


class Runs(_Table):
    """A run is adjacent rows of one segment, from one file, that surely follow each other in one episode.

    Besides its place, each keeps the evidence that joins runs into episodes, so that an append can
    join old runs to new ones without reading any steps.
    """

    numbers: ClassVar[dict[str, Any]] = {
        "segment": np.int32,
        "row": np.int32,
        "length": np.int32,
        "successor": np.int32,  # which of the segment's stored `new_obs` follows the last row, or -1
        "source": np.int32,
        "record": np.int64,
        "last_record": np.int64,
        "position": np.int64,  # orders the runs of one record
        "t": np.float64,  # of the first row, or NaN
        "first_obs": np.uint64,  # hashes, and 0 for none
        "final_obs": np.uint64,
        "reward": np.float64,
        "checksum": np.uint32,
        "flags": np.uint8,
    }
    texts = ("id", "agent")

    def has(self, flag: int) -> Array:
        found: Array = (self["flags"] & flag) != 0
        return found

    def steps(self) -> Array:
        return np.where(self.has(CLOSING), 0, self["length"]).astype(np.int64)


class EpisodeTable(_Table):
    """A row an episode. Its runs stand together and in order in the table of runs."""

    numbers: ClassVar[dict[str, Any]] = {
        "length": np.int64,
        "return": np.float64,
        "ending": np.uint8,
        "successor": np.uint8,
        "first_run": np.int64,
        "runs": np.int64,
    }

    def runs_of(self, numbers: Array) -> Array:
        return ranges(self["first_run"][numbers], self["runs"][numbers])


def offsets(lengths: Array) -> Array:
    """Where each of these stretches starts when they are laid end to end, and then the total."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=starts[1:])
    return starts


def ranges(starts: Array, lengths: Array) -> Array:
    """`arange(start, start + length)` for each pair, end to end."""
    bounds = offsets(lengths)
    joined: Array = np.repeat(starts - bounds[:-1], lengths) + np.arange(bounds[-1])
    return joined


def changes(*columns: Array) -> Array:
    """True for the first row, and for each that differs from the one before in any column."""
    changed = np.zeros(len(columns[0]), bool)
    changed[:1] = True
    for column in columns:
        changed[1:] |= column[1:] != column[:-1]
    return changed


def among(values: Array, pool: Array) -> Array:
    """`np.isin` for hashes, on which its own table is ten times slower than sorting."""
    found, order = np.zeros(len(values), bool), np.argsort(values)
    if len(pool):
        pool, values = np.sort(pool), values[order]
        found[order] = pool.take(np.searchsorted(pool, values), mode="clip") == values
    return found


def codes(texts: pa.Array) -> Array:
    """Equal numbers for equal texts, from 1 in order of first appearance. Null is 0."""
    if texts.null_count == len(texts):
        return np.zeros(len(texts), np.int32)
    indices = texts.dictionary_encode(null_encoding="encode").indices
    numbers: Array = (arrow.numbers(indices) + 1) * arrow.numbers(texts.is_valid())
    return numbers
