"""What a user's loader function returns -> fragments."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from rlfeed.batch import Key, flatten, label, nest
from rlfeed.config import Config
from rlfeed.dtypes import blanks, least_type, nullable
from rlfeed.errors import ConfigError, DataError
from rlfeed.formats.base import FRAGMENT_BYTES, Fragment, Reading
from rlfeed.formats.cells import Columns
from rlfeed.formats.episodes import episode_fragments, flat_fragments, per_step
from rlfeed.formats.tables import require_distinct, table_fragments

_KINDS = "a Ray dataset, an Arrow table, a DataFrame, a dict of arrays or an iterable of episode dicts"


def find_loader(config: Config) -> Callable[[], Any]:
    if callable(config.loader_fn):
        return config.loader_fn
    module, _, name = str(config.loader_fn).partition(":")
    if not module or not name:
        raise ConfigError(f"`loader_fn` must be a function or 'module:function', not {config.loader_fn!r}.")
    sys.path.insert(0, config.folder)
    try:
        function: Callable[[], Any] = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"Can't find the loader function {config.loader_fn!r}: {error}") from error
    finally:
        sys.path.remove(config.folder)
    return function


def loaded_fragments(loaded: Any, reading: Reading) -> Iterator[Fragment]:
    """`loaded` is a table, a dict of arrays, or an iterable of tables or of episode dicts."""
    reading.unit = "row"
    if isinstance(loaded, Mapping):
        yield from _array_fragments(loaded, 0, reading)
        return
    if not _is_table(loaded) and (not isinstance(loaded, Iterable) or isinstance(loaded, str | bytes)):
        raise DataError(f"returned a {type(loaded).__name__}. It must return {_KINDS}.", reading.name)
    rows = 0
    for number, item in enumerate([loaded] if _is_table(loaded) else loaded):
        if isinstance(item, Mapping):
            reading.unit = "episode"
            for columns in reading.isolate([number], lambda _, item=item: [_columns(item, reading)]):  # type: ignore[misc]
                yield from episode_fragments(columns.leaves, number, reading)
        elif _is_table(item):
            yield from _table_fragments(item, rows, reading)
            rows += len(item)
        else:
            raise DataError(f"gave a {type(item).__name__}. It must return {_KINDS}.", reading.name)


def _is_table(value: Any) -> bool:
    return isinstance(value, pa.Table | pa.RecordBatch) or (isinstance(value, Sized) and hasattr(value, "columns"))


def _table_fragments(table: Any, rows_before: int, reading: Reading) -> Iterator[Fragment]:
    if hasattr(table, "iloc"):  # pandas, whose cells may be arrays of any shape
        require_distinct(list(table.columns), reading)
        cells = {name: table.index.get_level_values(name).to_numpy() for name in table.index.names if name is not None}
        cells |= {name: series.to_numpy() for name, series in table.items()}
        yield from _array_fragments(cells, rows_before, reading)
        return
    try:
        table = table if isinstance(table, pa.Table | pa.RecordBatch) else pa.table(table)
    except (pa.ArrowException, TypeError, ValueError) as error:
        raise DataError(f"gave a {type(table).__name__} that Arrow can't take: {error}", reading.name) from None
    step = max(1, FRAGMENT_BYTES * len(table) // max(1, table.nbytes))
    for start in range(0, len(table), step):
        yield from table_fragments(table.slice(start, step), rows_before + start + 1, reading)


def _array_fragments(arrays: Mapping[str, Any], rows_before: int, reading: Reading) -> Iterator[Fragment]:
    if reading.config.record_is != "episode":
        return _row_fragments(arrays, rows_before, reading)
    leaves = flatten(arrays)  # episodes differ in length, so each is decoded alone
    rows = range(max((len(leaf) for leaf in leaves.values() if _has_rows(leaf)), default=0))
    alone = (nest({key: leaf[row : row + 1] for key, leaf in leaves.items() if _has_rows(leaf)}) for row in rows)
    return (part for row, own in enumerate(alone) for part in _row_fragments(own, rows_before + row, reading))


def _has_rows(value: Any) -> bool:
    return isinstance(value, list | range) or getattr(value, "ndim", 0) > 0


def _row_fragments(arrays: Mapping[str, Any], rows_before: int, reading: Reading) -> Iterator[Fragment]:
    columns = _columns(arrays, reading)
    leaves, steps = per_step(columns.leaves, reading)
    for fragment in flat_fragments(leaves, range(steps)):
        fragment.missing = {key: mask[fragment.records - 1] for key, mask in columns.missing.items() if key in leaves}
        fragment.records += rows_before
        yield fragment


def _columns(arrays: Mapping[str, Any], reading: Reading) -> Columns:
    columns = Columns(reading.config)
    for key, value in flatten(arrays).items():
        try:
            _add(columns, key, value)
        except (TypeError, RuntimeError) as error:  # a tensor that NumPy can't see as it is
            raise DataError(f"column {label(key)!r} can't be read as an array: {error}") from None
    return columns


def _add(columns: Columns, key: Key, value: Any) -> None:
    if hasattr(value, "mask") and np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        dtype = nullable(key, value.dtype, least_type(value.compressed()))
        value = np.where(value.mask, blanks((), dtype), value.data.astype(dtype))
    if hasattr(value, "__array__"):
        value = np.asarray(value)
        if value.ndim and value.dtype.kind in "OUS":
            value = value.tolist()
    if isinstance(value, list | range):
        columns.add(key, value)
    elif value is not None:
        columns.leaves[key] = value
