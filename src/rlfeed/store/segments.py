"""Segments: Arrow IPC files with a row a step."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from rlfeed import arrow
from rlfeed.batch import Array, Key, label
from rlfeed.dtypes import blanks, concatenate, joint_type
from rlfeed.errors import StoreError
from rlfeed.meters import Meter
from rlfeed.store.folder import Folder
from rlfeed.store.index import Runs, offsets
from rlfeed.store.manifest import SegmentEntry
from rlfeed.store.schema import Spec, layout_of

SEGMENT_BYTES = 32 * 2**20
RECORD: Key = ("_record",)
"""Counts up with the source's records within a run. The run says where it starts."""


@dataclass
class Piece:
    """Rows on their way into a segment. The `row` and `successor` of its runs count from its own start."""

    policy: str
    columns: dict[Key, Array]
    successors: dict[Key, Array]
    """Under the keys of `obs`. Empty if the source stores no `new_obs`."""
    records: Array
    runs: Runs

    @property
    def nbytes(self) -> int:
        leaves = (*self.columns.values(), *self.successors.values(), self.records)
        return sum(leaf.nbytes * (16 if leaf.dtype == object else 1) for leaf in leaves)


def signature(columns: dict[Key, Array]) -> frozenset[Any]:
    """Equal for columns that can be joined end to end."""
    kinds = {"i": "f", "u": "f", "b": "f"}
    return frozenset((k, v.shape[1:], kinds.get(v.dtype.kind, v.dtype.kind)) for k, v in columns.items())


class _Filling:
    """A segment that is being filled. Rows are copied in as they come, so that their memory is used again at once."""

    def __init__(self, first: Piece) -> None:
        self.nbytes, self._rows, self._pieces = 0, 0, list[Piece]()
        self._capacity = len(first.records) * (2 + SEGMENT_BYTES // first.nbytes)
        self._columns = {key: leaf[:0] for key, leaf in first.columns.items()}

    def add(self, piece: Piece) -> None:
        start, self._rows = self._rows, self._rows + len(piece.records)
        for key, leaf in piece.columns.items():
            held = self._columns[key]
            dtype = joint_type([held[:start], leaf])
            if len(held) < self._rows or dtype != held.dtype:
                self._columns[key] = np.empty((max(self._capacity, 2 * start, self._rows), *leaf.shape[1:]), dtype)
                self._columns[key][:start] = held[:start]
            self._columns[key][start : self._rows] = leaf
        self.nbytes += piece.nbytes
        self._pieces.append(replace(piece, columns={}))

    def joined(self) -> Piece:
        pieces, columns = self._pieces, {key: leaf[: self._rows] for key, leaf in self._columns.items()}
        successors = {
            key: np.concatenate([piece.successors[key] for piece in pieces], dtype=columns[key].dtype, casting="unsafe")
            for key in pieces[0].successors
        }
        runs = Runs.concat([piece.runs for piece in pieces])
        stored = runs["successor"] >= 0
        runs = runs.replace(row=offsets(runs["length"])[:-1], successor=np.where(stored, np.cumsum(stored) - 1, -1))
        return Piece(pieces[0].policy, columns, successors, concatenate([piece.records for piece in pieces]), runs)


class SegmentWriter:
    """Gathers pieces into segments, and writes each in the background while the next one fills."""

    def __init__(self, folder: Folder, compress: bool, meter: Meter) -> None:
        self._folder, self._compress, self._meter = folder, compress, meter
        self._open: dict[Any, _Filling] = {}
        self._pool = ThreadPoolExecutor(1)
        self._written: list[Future[tuple[SegmentEntry, Runs]]] = []

    def add(self, piece: Piece) -> None:
        kind = (piece.policy, signature(piece.columns), bool(piece.successors))
        if kind not in self._open:
            self._open[kind] = _Filling(piece)
        self._open[kind].add(piece)
        if sum(filling.nbytes for filling in self._open.values()) >= SEGMENT_BYTES:
            self._submit(max(self._open, key=lambda kind: self._open[kind].nbytes))

    def backlog(self) -> int:
        """1 while a segment is being written."""
        return int(bool(self._written) and not self._written[-1].done())

    def finish(self) -> tuple[list[SegmentEntry], Runs | None]:
        for kind in list(self._open):
            self._submit(kind)
        written = [future.result() for future in self._written]
        runs = [runs.replace(segment=np.full(len(runs), number)) for number, (_, runs) in enumerate(written)]
        return [entry for entry, _ in written], Runs.concat(runs) if runs else None

    def __enter__(self) -> SegmentWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown()

    def _submit(self, kind: Any) -> None:
        if self._written:
            self._written[-1].result()
        self._written.append(self._pool.submit(self._write, self._open.pop(kind)))

    def _write(self, filling: _Filling) -> tuple[SegmentEntry, Runs]:
        with self._meter.timing():
            piece = filling.joined()
            table = _to_table(piece)
            file = self._folder.create("segments", lambda stream: arrow.write_table(stream, table, self._compress))
        self._meter.count(len(table), file.size)
        entry = SegmentEntry(
            **file.model_dump(),
            rows=len(table),
            successors=int((piece.runs["successor"] >= 0).sum()),
            compressed=self._compress,
            layout=layout_of(piece.policy, piece.columns, piece.successors),
        )
        return entry, piece.runs


def _to_table(piece: Piece) -> pa.Table:
    fields, arrays = [], []

    def add(key: Key, values: Array, wrap: Callable[[pa.Array], pa.Array] = lambda array: array) -> None:
        array, metadata = arrow.from_objects(values) if values.dtype == object else (arrow.from_numpy(values), None)
        arrays.append(wrap(array))
        fields.append(pa.field(label(key), arrays[-1].type, metadata=metadata))

    for key, values in piece.columns.items():
        add(key, values)
    if piece.successors:
        stored = np.zeros(len(piece.records), bool)
        stored[(piece.runs["row"] + piece.runs["length"] - 1)[piece.runs["successor"] >= 0]] = True
        validity, counts = arrow.bitmap(stored), offsets(stored)
    for key, values in piece.successors.items():
        # A list, unlike a fixed-size one, takes no room for the rows that are null.
        bounds = pa.py_buffer((counts * math.prod(values.shape[1:])).astype(np.int32))
        add(
            ("new_obs", *key[1:]),
            values.reshape(-1),
            lambda flat, b=bounds: pa.Array.from_buffers(
                pa.list_(flat.type), len(stored), [validity, b], children=[flat]
            ),  # type: ignore[misc]
        )
    add(RECORD, piece.records)
    return pa.Table.from_batches([pa.RecordBatch.from_arrays(arrays, schema=pa.schema(fields))])


class Segment:
    """A memory-mapped segment. Every array that it gives has exactly the rows that its entry declares."""

    def __init__(self, entry: SegmentEntry, data: pa.Buffer, name: str) -> None:
        self.entry, self._name = entry, name
        self._leaves = {leaf.key: (position, leaf) for position, leaf in enumerate(entry.layout.leaves)}
        self._observed = [key for key in self._leaves if key[0] == "obs"]
        self._arrays: dict[tuple[Key, bool, Spec | None], Array] = {}
        try:
            self._batch = arrow.read_batch(data)
            if len(self._batch) != entry.rows:
                raise ValueError(f"it has {len(self._batch)} rows, not {entry.rows}")
        except (pa.ArrowException, ValueError, OSError) as error:
            raise self._damaged(error) from None

    def array(self, key: Key, successors: bool = False, spec: Spec | None = None) -> Array:
        """A leaf's rows, or its stored successors. With a `spec`, in that type, and blank if it is absent."""
        if (key, successors, spec) not in self._arrays:
            try:
                self._arrays[key, successors, spec] = self._load(key, successors, spec)
            except (pa.ArrowException, ValueError, IndexError) as error:
                raise self._damaged(error) from None
        return self._arrays[key, successors, spec]

    def objects(self, key: Key, successors: bool, rows: Array) -> Array:
        """Some rows of a leaf of text or other objects."""
        if key not in self._leaves:
            return blanks((len(rows),), np.dtype(object))
        try:
            array, field = self._column(key, successors)
            array = array.values if successors else array
            if (key, successors, None) not in self._arrays:
                if not (pa.types.is_large_string(array.type) or pa.types.is_large_binary(array.type)):
                    raise ValueError(f"it holds {array.type} values, not text")
                array.validate(full=True)
                self._arrays[key, successors, None] = rows[:0]
            return arrow.to_objects(array.take(arrow.from_numpy(rows)), field)
        except (pa.ArrowException, ValueError, IndexError) as error:
            raise self._damaged(error) from None

    def _load(self, key: Key, successors: bool, spec: Spec | None) -> Array:
        rows = self.entry.successors if successors else self.entry.rows
        if key == RECORD:
            return arrow.to_numpy(self._batch.column(self._batch.num_columns - 1), np.dtype(np.uint32), (rows,))
        if spec is not None and (key not in self._leaves or not rows):
            return _on_disk(blanks((), spec.dtype), (rows, *spec.shape), spec.dtype)
        leaf = self._leaves[key][1]
        values = arrow.to_numpy(self._column(key, successors)[0], np.dtype(leaf.dtype), (rows, *leaf.shape))
        return values if spec is None or spec.dtype == values.dtype else _on_disk(values, values.shape, spec.dtype)

    def _column(self, key: Key, successors: bool) -> tuple[pa.Array, pa.Field]:
        position = len(self._leaves) + self._observed.index(key) if successors else self._leaves[key][0]
        return self._batch.column(position), self._batch.schema.field(position)

    def _damaged(self, error: Exception) -> StoreError:
        return StoreError(f"is damaged: {error}. `rlfeed verify` checks the whole store.", self._name)


def _on_disk(values: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A converted copy. A large one lies in a nameless file, so that it can be paged out like a segment."""
    copy = np.empty(shape, dtype)
    np.copyto(copy, values, casting="unsafe")
    if copy.nbytes < 2**20:
        return copy
    with tempfile.NamedTemporaryFile(prefix="rlfeed-") as file:
        file.write(copy.reshape(-1).view(np.uint8).data)
        file.flush()
        return np.frombuffer(arrow.map_file(file.name), dtype).reshape(shape)
