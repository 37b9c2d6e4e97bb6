"""Python values, one a row -> arrays. JSON, msgpack, pickles and loader functions all come through here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.config import Config
from rlfeed.dtypes import blanks, narrowed
from rlfeed.errors import DataError, brief
from rlfeed.formats import pickles
from rlfeed.formats.base import DEFAULT_POLICY, Fragment

MAX_DEPTH = 64
_NUMBERS = {int, float, bool}
_NoneType = type(None)


class Columns:
    """Collects the leaves of one fragment. If `text`, plain floats have no declared width."""

    def __init__(self, config: Config, text: bool = False) -> None:
        self.config, self.text = config, text
        self.leaves: dict[Key, Array] = {}
        self.missing: dict[Key, Array] = {}

    def fragment(self, records: Array, policy: str = DEFAULT_POLICY) -> Fragment:
        return Fragment(self.leaves, records, self.missing, policy, tabular=True)

    def is_opaque(self, key: Key) -> bool:
        """True for a column that is kept as one Python value a step, whatever it holds."""
        return len(key) == 1 and (key[0] == "infos" or self.config.dtypes.get(str(key[0])) == "object")

    def add(self, key: Key, cells: Sequence[Any]) -> None:
        """Add the leaves under `key`, from one cell a row. Raises DataError if the cells don't agree."""
        if key[0] in self.config.exclude or not len(cells):
            return
        check_depth(key)
        kinds = set(map(type, cells))
        if _NoneType in kinds and not self.is_opaque(key):
            present = np.fromiter((cell is not None for cell in cells), bool, len(cells))
            with self.rows(present):
                self.add(key, [cell for cell in cells if cell is not None])
        elif kinds == {str} and pickles.is_packed(cells[0]):
            with in_column(key):
                blobs = pickles.inflate(cells, self.config.limits.array_bytes)
            self.add_pickled(key, blobs)
        elif self.is_opaque(key):
            self.leaves[key] = objects(cells)
        elif all(issubclass(kind, dict) for kind in kinds):
            for name in dict.fromkeys(chain.from_iterable(cells)):
                self.add((*key, str(name)), [cell.get(name) for cell in cells])
        elif kinds == {list} and self.config.record_is == "episode" and all(map(_is_dict_a_step, cells)):
            for name in dict.fromkeys(name for cell in cells for step in cell for name in step):
                self.add((*key, str(name)), [[step.get(name) for step in cell] for cell in cells])
        elif kinds == {tuple}:
            self._add_members(key, cells)
        else:
            self._add_values(key, cells, kinds)

    def add_pickled(self, key: Key, blobs: Sequence[bytes]) -> None:
        with in_column(key):
            alike = None if self.is_opaque(key) else pickles.unpickle_alike(blobs)
            cells = [] if alike else list(map(pickles.unpickle, blobs))
        self.leaves |= {key + rest: leaf for rest, leaf in (alike or {}).items()}
        text, self.text = self.text, False
        self.add(key, cells)
        self.text = text

    @contextmanager
    def rows(self, present: Array) -> Iterator[None]:
        """Leaves added inside hold only the `present` rows. The others become missing cells."""
        before = set(self.leaves)
        yield
        for key in self.leaves.keys() - before:
            values, absent = self.leaves[key], ~present
            self.leaves[key] = blanks((len(present), *values.shape[1:]), values.dtype)
            self.leaves[key][present] = values
            absent[present] = self.missing.get(key, False)
            self.missing[key] = absent

    def _add_members(self, key: Key, cells: Sequence[Any]) -> None:
        if len(set(map(len, cells))) > 1:
            raise _disagreement(key, cells)
        for position, members in enumerate(zip(*cells, strict=True)):
            self.add((*key, position), members)

    def _add_values(self, key: Key, cells: Sequence[Any], kinds: set[type]) -> None:
        if all(issubclass(kind, str | bytes) for kind in kinds):
            self.leaves[key] = objects(cells)
        elif (values := numbers(cells, kinds)) is not None:
            self.leaves[key] = narrowed(values) if self.text else values
        elif kinds == {list} and _is_tuple(cells[0]):
            self._add_members(key, cells)
        elif kinds == {list} and all(isinstance(item, str) for cell in cells for item in cell):
            self.leaves[key] = objects(cells)
        elif kinds == {int}:
            self.leaves[key] = objects(cells)  # too large for 64 bits
        else:
            raise _disagreement(key, cells)


def numbers(cells: Sequence[Any], kinds: set[type]) -> Array | None:
    """Equally shaped numbers as one array, with null as NaN. None for anything else."""
    if kinds == {bool}:
        return np.frombuffer(bytes(cells), bool)
    if kinds == {np.ndarray} and all(cell.dtype == object and cell.ndim for cell in cells):  # pandas' nested lists
        cells, kinds = list(map(list, cells)), {list}
    if kinds == {list} and len(widths := set(map(len, cells))) == 1:
        inner = list(chain.from_iterable(cells))
        values = numbers(inner, set(map(type, inner))) if inner else np.zeros(0, np.float32)
        if values is None or values.ndim >= 32:
            return None
        return values.reshape(len(cells), widths.pop(), *values.shape[1:])
    for dtype in (np.int64, np.uint64) if kinds == {int} else ():
        try:
            return np.fromiter(cells, dtype, len(cells))
        except OverflowError:
            continue
    if kinds == {int} or any(issubclass(kind, str | bytes | dict) for kind in kinds):
        return None
    try:
        values = np.array(cells, np.float64 if kinds <= _NUMBERS | {_NoneType} else None)
    except (ValueError, TypeError, OverflowError):
        return None
    return values if values.dtype.kind in "biufMm" else None


def objects(cells: Sequence[Any]) -> Array:
    return np.fromiter(cells, object, len(cells))


def check_depth(key: Key) -> None:
    if len(key) > MAX_DEPTH:
        raise DataError(f"column {key[0]!r} is nested more than {MAX_DEPTH} levels deep")


@contextmanager
def in_column(key: Key) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"column {label(key)!r} {error.cause}") from None


def _shape(cell: Any) -> Any:
    if isinstance(cell, list | tuple):
        return (len(cell), *_shape(cell[0])) if cell else (0,)
    return ("dict",) if isinstance(cell, dict) else ("text",) if isinstance(cell, str) else np.shape(cell)


def _is_dict_a_step(cell: list[Any]) -> bool:
    return set(map(type, cell)) == {dict}


def _is_tuple(cell: list[Any]) -> bool:
    """JSON writes a tuple space as a list. It shows in members that differ in shape."""
    shapes = set(map(_shape, cell))
    return ("dict",) in shapes or (len(shapes) > 1 and ("text",) not in shapes)


def _disagreement(key: Key, cells: Sequence[Any]) -> DataError:
    odd = next((cell for cell in cells if _shape(cell) != _shape(cells[0])), None)
    found = f"{brief(cells[0])}, which is no array of numbers"
    if odd is not None:
        found = f"both {brief(cells[0])} and {brief(odd)}, which differ in shape or type"
    return DataError(
        f"column {label(key)!r} holds {found}. To keep such values as they are, set dtypes: {{{key[0]}: object}}."
        + " If a row holds an episode, set `record_is: episode`." * (odd is not None)
    )
