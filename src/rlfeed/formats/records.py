"""Parsed records -> fragments. A record is an RLlib SampleBatch or MultiAgentBatch, or one step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.config import Config
from rlfeed.dtypes import concatenate
from rlfeed.errors import DataError, brief
from rlfeed.formats import pickles
from rlfeed.formats.base import DEFAULT_POLICY, Fragment, Reading
from rlfeed.formats.cells import Columns, check_depth, in_column
from rlfeed.formats.roles import FLAGS, find_roles

BATCH_TYPES = ("SampleBatch", "MultiAgentBatch")
# Columns that can't be tuples come first: they give the number of steps that the others are read by.
_COUNTING = ("rewards", "t", "eps_id", "terminateds", "dones", "obs")
_PER_SEQUENCE = ("seq_lens", "state_in_", "state_in")
Record = dict[str, Any]


def record_fragments(records: Sequence[Any], numbers: Array, reading: Reading, text: bool) -> Iterator[Fragment]:
    return reading.isolate(numbers, lambda span: _decode(records[span], numbers[span], reading, text))


def _decode(records: Sequence[Any], numbers: Array, reading: Reading, text: bool) -> Iterator[Fragment]:
    if set(map(type, records)) != {dict}:
        raise DataError(f"is not a JSON object: {brief(records[0])}")
    start = 0
    for names, group in groupby(records, tuple):
        alike = list(group)
        own = numbers[start : start + len(alike)]
        start += len(alike)
        if names == ("value",):
            yield from _decode([record["value"] for record in alike], own, reading, text)
        elif "policy_batches" in names and alike[0]["policy_batches"] is not None:
            yield from _multi_agent(alike, own, reading, text)
        elif _is_batch(alike[0], reading.config):
            yield from _SampleBatches(reading, text).decode(alike, own, DEFAULT_POLICY)
        elif start == len(alike) and not any(_is_batch(record, reading.config) for record in records[start:]):
            # Rows may leave out keys, and are still one table.
            yield from _rows(records, numbers, reading, text)
            return
        else:
            yield from _rows(alike, own, reading, text)


def _is_batch(record: Record, config: Config) -> bool:
    if isinstance(kind := record.get("type"), str) and kind in BATCH_TYPES:
        return True
    # Without a type, columns show in that a step's own numbers are lists. A row may have [reward].
    counted = [record[name] for name in _COUNTING[:-1] if name in record]
    if config.record_is or not counted or min(map(_length, counted)) < 2:
        return False
    # One flag or counter for the whole record, or a final observation, is no SampleBatch's.
    lengths = {role: _length(record[source.names[0]]) for role, source in find_roles(record, config).items()}
    return all(lengths.get(role, 1) for role in (*FLAGS, "last", "t")) and lengths.get("obs") != len(counted[0]) + 1


def _length(value: Any) -> int:
    return len(value) if isinstance(value, list | np.ndarray) else 0


def _is_whole_frame(record: Record) -> bool:
    """True for a table as pandas writes it unless asked for records: by column and index, or beside its header."""
    if "data" in record and record.keys() <= {"columns", "index", "schema", "data"}:
        return True
    columns = list(record.values())
    return set(map(type, columns)) == {dict} and all(c and all(map(str.isdigit, map(str, c))) for c in columns)


def _rows(records: Sequence[Record], numbers: Array, reading: Reading, text: bool) -> Iterator[Fragment]:
    if text and numbers.tolist() == [1] and not reading.config.record_is and _is_whole_frame(records[0]):
        raise DataError("holds a whole table in one record. Save it with `to_json(path, orient='records')`.")
    policies = [record.get("module_id") for record in records] if "module_id" in records[0] else [None]
    if len(names := dict.fromkeys(map(str, policies))) > 1:
        for name in names:
            own = [row for row, policy in enumerate(policies) if str(policy) == name]
            yield from _rows([records[row] for row in own], numbers[own], reading, text)
        return
    columns = Columns(reading.config, text)
    for name in dict.fromkeys(chain.from_iterable(records)):
        columns.add((name,), [record.get(name) for record in records])
    yield columns.fragment(numbers, str(policies[0] or DEFAULT_POLICY))


def _multi_agent(records: list[Record], numbers: Array, reading: Reading, text: bool) -> Iterator[Fragment]:
    batches = [record["policy_batches"] for record in records]
    if not all(isinstance(batch, dict) for batch in batches):
        raise DataError("`policy_batches` must map each policy to its columns")
    for policy in dict.fromkeys(chain.from_iterable(batches)):
        own = [row for row, batch in enumerate(batches) if batch.get(policy)]
        columns = [batches[row][policy] for row in own]
        if own and (set(map(type, columns)) != {dict} or len(set(map(tuple, columns))) > 1):
            raise DataError(f"the batch of policy {policy!r} is not a set of columns")
        if own:
            yield from _SampleBatches(reading, text).decode(columns, numbers[own], policy)


class _SampleBatches:
    """Joins the columns of SampleBatches that have the same keys."""

    def __init__(self, reading: Reading, text: bool) -> None:
        self._reading, self._columns = reading, Columns(reading.config, text)
        self._steps: list[int] | None = None
        self._counted_by = ""

    def decode(self, batches: list[Record], numbers: Array, policy: str) -> Iterator[Fragment]:
        names = [name for name in batches[0] if name != "type" and name not in self._reading.config.exclude]
        for name in sorted(names, key=lambda name: _COUNTING.index(name) if name in _COUNTING else 99):
            cells = list(map(itemgetter(name), batches))
            if name.rstrip("0123456789") in _PER_SEQUENCE and "seq_lens" in names:
                self._reading.notes.add(f"Column {name!r} is left out: it has a row a sequence, not a step.")
            else:
                self._add((name,), cells)
        if self._steps is None:
            raise DataError("is a batch with no columns")
        leaves = self._columns.leaves
        in_order = {key: leaves[key] for name in names for key in leaves if key[0] == name}
        if sum(self._steps):
            declared = self._reading.config.record_is == "episode"
            yield Fragment(in_order, np.repeat(numbers, self._steps), self._columns.missing, policy, declared)

    def _add(self, key: Key, cells: list[Any]) -> None:
        check_depth(key)
        kinds = set(map(type, cells))
        if kinds == {str} and pickles.is_packed(cells[0]):
            self._add_packed(key, cells)
        elif kinds == {dict}:
            if any(cell.keys() != cells[0].keys() for cell in cells):
                raise DataError(f"column {label(key)!r} changes its keys")
            for name in cells[0]:
                self._add((*key, str(name)), [cell[name] for cell in cells])
        elif kinds == {list} or (kinds <= {list, np.ndarray, tuple} and all(getattr(c, "ndim", 1) for c in cells)):
            self._add_sequences(key, cells, kinds)
        elif kinds <= {str, int, float, bool, type(None)} and self._steps and key[0] not in (*_COUNTING, "actions"):
            # One value for the whole line.
            self._columns.add(key, [c for c, steps in zip(cells, self._steps, strict=True) for _ in range(steps)])
        elif kinds == {int} and key == ("eps_id",) and self._steps:
            self._columns.add(key, np.repeat(np.array(cells, object), self._steps).tolist())
        elif kinds != {type(None)}:
            raise DataError(f"column {label(key)!r} is neither a list nor packed: {brief(cells[0])}")

    def _add_packed(self, key: Key, cells: list[str]) -> None:
        with in_column(key):
            blobs = pickles.inflate(cells, self._reading.config.limits.array_bytes)
            alike = pickles.unpickle_alike(blobs)
            if alike and min(leaf.ndim for leaf in alike.values()) < 2:
                alike = None
            values = [] if alike else list(map(pickles.unpickle, blobs))
        for rest, leaf in (alike or {}).items():
            self._count(key + rest, [leaf.shape[1]] * len(cells))
            self._columns.leaves[key + rest] = leaf.reshape(-1, *leaf.shape[2:])
        if values:
            text, self._columns.text = self._columns.text, False
            self._add(key, values)
            self._columns.text = text

    def _add_sequences(self, key: Key, cells: list[Any], kinds: set[type]) -> None:
        lengths = list(map(len, cells))
        if kinds == {tuple} or self._is_component_first(key, cells, lengths):
            if len(set(lengths)) > 1:
                raise DataError(f"column {label(key)!r} changes its number of components")
            for position in range(lengths[0]):
                self._add((*key, position), [cell[position] for cell in cells])
            return
        if key == ("infos",) and not any(lengths):
            return
        self._count(key, lengths)
        if np.ndarray not in kinds or self._columns.is_opaque(key):
            self._columns.add(key, list(chain.from_iterable(cells)))
        elif kinds == {np.ndarray} and all(cell.dtype.kind in "biuf" for cell in cells):
            if len({cell.shape[1:] for cell in cells}) > 1:
                raise DataError(f"column {label(key)!r} changes its shape")
            self._columns.leaves[key] = concatenate(cells)
        else:
            lists = [cell.tolist() if isinstance(cell, np.ndarray) else cell for cell in cells]
            self._columns.add(key, list(chain.from_iterable(lists)))

    def _is_component_first(self, key: Key, cells: list[Any], lengths: list[int]) -> bool:
        """JSON holds an unflattened tuple as a list of its components, each with a row a step."""
        if self._steps is None or not lengths[0] or len(set(lengths)) > 1 or self._columns.is_opaque(key):
            return False
        if lengths == self._steps:
            # As many components as steps: only components of different shapes can tell.
            first = cells[0]
            if not isinstance(first, list) or len({_depth(member) for member in first}) == 1:
                return False
        elif lengths[0] > 16 and lengths[0] - self._steps[0] in (-1, 1):
            return False
        return all(_rows_in(m) == steps for cell, steps in zip(cells, self._steps, strict=True) for m in cell)

    def _count(self, key: Key, lengths: list[int]) -> None:
        if self._steps is None:
            self._steps, self._counted_by = lengths, label(key)
        elif lengths != self._steps:
            raise DataError(
                f"columns of unequal length: {self._counted_by!r} has {self._steps[0]} rows "
                f"and {label(key)!r} has {lengths[0]}"
            )


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if isinstance(value, list) and value else 0


def _rows_in(component: Any) -> int | None:
    while isinstance(component, dict) and component:
        component = next(iter(component.values()))
    return len(component) if isinstance(component, list | np.ndarray) else None
