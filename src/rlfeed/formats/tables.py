"""Arrow tables -> fragments. A row is a step, a SampleBatch, or one of RLlib's stored episodes."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rlfeed import arrow
from rlfeed.batch import Array, Key, label
from rlfeed.errors import DataError
from rlfeed.formats import pickles
from rlfeed.formats.base import DEFAULT_POLICY, Fragment, Reading
from rlfeed.formats.cells import Columns, check_depth, in_column, objects
from rlfeed.formats.records import BATCH_TYPES, record_fragments
from rlfeed.formats.rllib_episodes import stored_episode_fragments

_PICKLED = "ray.data.arrow_pickled_object"
_VARIABLE_TENSOR = "ray.data.arrow_variable_shaped_tensor"


def table_fragments(table: pa.Table | pa.RecordBatch, first_row: int, reading: Reading) -> Iterator[Fragment]:
    """The fragments of a table whose first row has the number `first_row`."""
    require_distinct(table.schema.names, reading)
    for batch in table.to_batches() if isinstance(table, pa.Table) else [table]:
        numbers = np.arange(first_row, first_row + len(batch))
        first_row += len(batch)
        if len(batch):
            yield from _batch_fragments(batch, numbers, reading)


def require_distinct(names: list[Any], reading: Reading) -> None:
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise DataError(f"has two columns named {twice!r}", reading.name)


def _batch_fragments(batch: pa.RecordBatch, numbers: Array, reading: Reading) -> Iterator[Fragment]:
    names = batch.schema.names
    if names == ["item"] and _is_bytes(batch[0].type):
        return stored_episode_fragments(batch[0].to_pylist(), numbers, reading)
    if names == ["value"] or ("type" in names and _python_values(batch["type"][:1])[0] in BATCH_TYPES):
        cells = [_python_values(batch.column(i), batch.schema.field(i)) for i in range(len(names))]
        rows = [{n: v for n, v in zip(names, row, strict=True) if v is not None} for row in zip(*cells, strict=True)]
        return record_fragments(rows, numbers, reading, text=False)
    return reading.isolate(numbers, lambda span: _steps(batch[span], numbers[span], reading))


def _steps(batch: pa.RecordBatch, numbers: Array, reading: Reading) -> Iterator[Fragment]:
    policies: list[Any] = [None]
    if "module_id" in batch.schema.names and batch["module_id"].null_count < len(batch):
        policies = batch["module_id"].unique().to_pylist()
    for policy in policies:
        rows, own = batch, numbers
        if len(policies) > 1:
            mask = pc.is_in(batch["module_id"], pa.array([policy], batch["module_id"].type))
            rows, own = batch.filter(mask), numbers[arrow.numbers(mask)]
        columns = Columns(reading.config)
        for field, values in zip(rows.schema, rows.columns, strict=True):
            if field.name not in reading.config.exclude and not field.name.startswith("__index_level_"):
                add_arrow(columns, (field.name,), values, field)
        yield columns.fragment(own, str(policy or DEFAULT_POLICY))


def add_arrow(columns: Columns, key: Key, values: pa.Array, field: pa.Field | None = None) -> None:
    """Add the leaves of one Arrow column."""
    check_depth(key)
    extension, shape = _extension(values, field)
    if isinstance(values, pa.ExtensionArray):
        values = values.storage  # Ray's own scalars would unpickle
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    kind = values.type
    if values.null_count == len(values):
        return
    if values.null_count and not columns.is_opaque(key):
        with columns.rows(arrow.numbers(values.is_valid())):
            add_arrow(columns, key, values.drop_null(), _tagged(kind, extension, shape))
    elif extension == _PICKLED and not values.null_count:
        columns.add_pickled(key, values.to_pylist())
    elif columns.is_opaque(key) or extension == _VARIABLE_TENSOR:
        with in_column(key):
            cells = _python_values(values, _tagged(kind, extension, shape))
        columns.add(key, cells)
    elif pa.types.is_struct(kind):
        for child, member in zip(kind, values.flatten(), strict=True):
            add_arrow(columns, (*key, child.name), member, child)
    elif (array := _numbers(values)) is not None:
        if shape is not None and math.prod(shape) != math.prod(array.shape[1:]):
            raise DataError(f"column {label(key)!r} declares shape {shape} but holds {array.shape[1:]}")
        array = array.view(bool) if extension == "arrow.bool8" else array
        columns.leaves[key] = array if shape is None else array.reshape(len(array), *shape)
    elif pa.types.is_temporal(kind) or pa.types.is_map(kind):
        columns.leaves[key] = objects(_python_values(values))
    else:
        with in_column(key):
            cells = _python_values(values)
        columns.add(key, cells)


def _numbers(values: pa.Array) -> Array | None:
    """Equally shaped numbers as one array, else None."""
    kind = values.type
    if _is_list(kind):
        if values.null_count or (items := _equally_long(values)) is None or (inner := _numbers(items)) is None:
            return None
        return inner.reshape(len(values), len(items) // len(values), *inner.shape[1:])
    if pa.types.is_decimal(kind):
        try:  # databases export their integers so
            values = values.cast(pa.float64() if kind.scale else pa.int64())
        except pa.ArrowInvalid:
            return None
    elif not pa.types.is_primitive(kind) or pa.types.is_null(kind) or pa.types.is_time(kind):
        return None
    array = arrow.numbers(values)
    return None if array.dtype == object else array


def _equally_long(lists: pa.Array) -> pa.Array | None:
    """The lists' items end to end, if there are lists and all have one length."""
    if not len(lists):
        return None
    if pa.types.is_fixed_size_list(lists.type):
        return lists.flatten()
    bounds = arrow.numbers(lists.offsets)
    widths = bounds[1:] - bounds[:-1]
    return lists.values.slice(bounds[0], bounds[-1] - bounds[0]) if (widths == widths[0]).all() else None


def _python_values(values: pa.Array, field: pa.Field | None = None) -> list[Any]:
    """`to_pylist`, but with pickles going through the allow-list and struct padding dropped."""
    extension, shape = _extension(values, field)
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    kind, valid = values.type, values.is_valid().to_pylist()
    if extension == _PICKLED:
        return [blob and pickles.unpickle(blob) for blob in values.to_pylist()]
    if extension == _VARIABLE_TENSOR:
        return [cell and np.array(cell["data"]).reshape(cell["shape"]) for cell in values.to_pylist()]
    if pa.types.is_map(kind):
        entries = _python_values(values.cast(pa.list_(pa.struct([kind.key_field, kind.item_field]))))
        return [
            row and {entry[kind.key_field.name]: entry.get(kind.item_field.name) for entry in row} for row in entries
        ]
    if pa.types.is_struct(kind):
        members = [(f.name, _python_values(v, f)) for f, v in zip(kind, values.flatten(), strict=True)]
        return [
            {name: cells[row] for name, cells in members if cells[row] is not None} if ok else None
            for row, ok in enumerate(valid)
        ]
    if _is_list(kind):
        if (array := _numbers(values)) is not None:
            return list(array if shape is None else array.reshape(len(array), *shape))
        items = iter(_python_values(values.flatten(), kind.value_field))
        lengths = pc.list_value_length(values).to_pylist()
        return [None if length is None else [next(items) for _ in range(length)] for length in lengths]
    if kind.num_fields:
        raise DataError(f"has the unsupported type {kind}")
    return list(values.to_pylist())


def _extension(values: pa.Array, field: pa.Field | None) -> tuple[str | None, tuple[int, ...] | None]:
    """The extension type's name and tensor shape, whether or not its owner has registered it."""
    if isinstance(values.type, pa.BaseExtensionType):
        if getattr(values.type, "permutation", None) not in (None, list(range(len(getattr(values.type, "shape", ()))))):
            raise DataError("holds permuted tensors, which are not supported")
        shape = None if values.type.extension_name == _VARIABLE_TENSOR else getattr(values.type, "shape", None)
        return values.type.extension_name, shape and tuple(shape)
    metadata = (field is not None and field.metadata) or {}
    name = metadata.get(b"ARROW:extension:name", b"").decode(errors="replace") or None
    described = metadata.get(b"ARROW:extension:metadata")
    if not described or "tensor" not in (name or "") or name == _VARIABLE_TENSOR:
        return name, None
    return name, tuple(pickles.unpickle(described) if described.startswith(b"\x80") else json.loads(described))


def _tagged(kind: pa.DataType, extension: str | None, shape: tuple[int, ...] | None) -> pa.Field:
    metadata = {"ARROW:extension:name": extension or "", "ARROW:extension:metadata": json.dumps(shape) if shape else ""}
    return pa.field("", kind, metadata=metadata)


def _is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def _is_bytes(kind: pa.DataType) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))
