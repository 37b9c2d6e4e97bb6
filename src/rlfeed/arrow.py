"""NumPy arrays <-> Arrow arrays and IPC files, without copies."""

from __future__ import annotations

import json
import math
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa

from rlfeed.batch import Array

_JSON = b"json"
_FLAG = pa.bool_()
_NUMPY_TYPES = {pa.from_numpy_dtype(np.dtype(code)): np.dtype(code) for code in "?bhilBHILefd"}


def storage_type(dtype: np.dtype[Any]) -> pa.DataType:
    """Booleans take a byte each and times an integer, so that every row has an address."""
    return pa.from_numpy_dtype({"b": np.uint8, "M": np.int64, "m": np.int64}.get(dtype.kind, dtype))


def from_numpy(values: Array) -> pa.Array:
    """A flat array, or fixed-size lists with each row flattened."""
    # Unlike `pa.array`, this does not import pandas.
    buffer = pa.py_buffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    flat = pa.Array.from_buffers(storage_type(values.dtype), values.size, [None, buffer])
    if values.ndim == 1:
        return flat
    kind = pa.list_(flat.type, math.prod(values.shape[1:]))
    return pa.Array.from_buffers(kind, len(values), [None], children=[flat])


def to_numpy(array: pa.Array, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """A read-only view of the values. Raises ValueError unless they are exactly what was declared."""
    flat = array.values if array.type.num_fields else array
    if flat.type != storage_type(dtype) or len(flat) != math.prod(shape) or flat.offset or flat.null_count:
        raise ValueError(f"it holds {len(flat)} {flat.type} values, not {dtype} of shape {shape}")
    return np.frombuffer(flat.buffers()[1] or b"", dtype, len(flat)).reshape(shape)


def numbers(array: pa.Array) -> Array:
    """`array.to_numpy`, which imports pandas, but for numbers and booleans with no null among them."""
    kind, buffer = array.type, array.buffers()[1] if array.type in _NUMPY_TYPES else None
    if buffer is None or array.null_count:
        return np.asarray((array.cast(pa.float32()) if kind == _FLAG and array.null_count else array).to_numpy(False))
    if kind == _FLAG:
        bits = np.frombuffer(buffer, np.uint8)[array.offset // 8 :]
        return np.unpackbits(bits, count=array.offset % 8 + len(array), bitorder="little")[array.offset % 8 :].view(
            bool
        )
    return np.frombuffer(buffer, _NUMPY_TYPES[kind], len(array), array.offset * kind.byte_width)


def from_texts(texts: list[bytes | None], kind: pa.DataType = pa.large_string()) -> pa.Array:
    filled = [text or b"" for text in texts]
    offsets = np.zeros(len(texts) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, filled), np.int64, len(texts)), out=offsets[1:])
    validity = bitmap(np.array([text is not None for text in texts])) if None in texts else None
    return pa.Array.from_buffers(kind, len(texts), [validity, pa.py_buffer(offsets), pa.py_buffer(b"".join(filled))])


def bitmap(valid: Array) -> pa.Buffer:
    return pa.py_buffer(np.packbits(valid, bitorder="little"))


def from_objects(values: Array) -> tuple[pa.Array, dict[bytes, bytes]]:
    """Text and bytes as themselves and anything else as JSON, with the field metadata that says which."""
    cells = values.ravel().tolist()
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {bytes}:
        return from_texts(cells, pa.large_binary()), {}
    if kinds <= {str, np.str_}:
        return from_texts([None if cell is None else cell.encode(errors="replace") for cell in cells]), {}
    return from_texts([b"{}" if cell.__class__ is dict and not cell else dump(cell) for cell in cells]), {
        b"encoding": _JSON
    }


def to_objects(array: pa.Array, field: pa.Field) -> Array:
    cells = array.to_pylist()
    if (field.metadata or {}).get(b"encoding") == _JSON:
        cells = json.loads(f"[{','.join(cells)}]")
    return np.fromiter(cells, object, len(array))


def dump(value: Any) -> bytes:
    """JSON that keeps NaN and infinities, as Python writes them."""
    try:
        text = orjson.dumps(value, default=_plain, option=orjson.OPT_NON_STR_KEYS)
        if b"null" not in text:
            return text
    except TypeError:
        pass
    return json.dumps(value, default=_plain, skipkeys=True).encode()


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def write_table(stream: IO[bytes] | pa.NativeFile, table: pa.Table, compress: bool = False) -> None:
    options = pa.ipc.IpcWriteOptions(compression="zstd" if compress else None, allow_64bit=True, use_threads=False)
    with pa.ipc.new_file(stream, table.schema, options=options) as writer:
        writer.write_table(table.combine_chunks())


def map_file(path: str) -> pa.Buffer:
    """The file's bytes. The mapping lives as long as they do, and holds no descriptor."""
    with pa.memory_map(path) as file:
        return file.read_buffer()


def read_batch(data: pa.Buffer) -> pa.RecordBatch:
    """The one record batch of an IPC file, with its buffers checked against its lengths."""
    reader = pa.ipc.open_file(data)
    if reader.num_record_batches != 1:
        raise ValueError(f"it has {reader.num_record_batches} record batches, not one")
    batch = reader.get_batch(0)
    batch.validate()
    return batch
