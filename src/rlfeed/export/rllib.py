"""Parquet and JSON as stock RLlib trains on them."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from rlfeed import arrow
from rlfeed.batch import nest, slice_rows
from rlfeed.export.base import Target
from rlfeed.formats.pickles import deflate, pack, pickle_rows
from rlfeed.sampling.columns import Columns
from rlfeed.store.index import changes
from rlfeed.store.view import View

_CHUNK_BYTES = 16 * 2**20
_CHUNKS_A_FILE = 16


class _Chunked(Target):
    """Writes one file if the path has the format's suffix, and else a folder of parts."""

    suffixes: tuple[str, ...]

    def write(self, path: Path) -> None:
        chunks = map(nest, Columns(self.view).scan(self.names, _CHUNK_BYTES))
        if path.suffix in self.suffixes:
            return self.write_file(path, chunks)
        path.mkdir()
        for number, first in enumerate(chunks):
            self.write_file(
                path / f"part-{number:05d}{self.suffixes[0]}", chain([first], islice(chunks, _CHUNKS_A_FILE - 1))
            )

    def write_file(self, path: Path, chunks: Iterator[dict[str, Any]]) -> None:
        raise NotImplementedError


class ParquetTarget(_Chunked):
    """A row a step, for the new API stack. Nested spaces and objects are packed cells, as RLlib writes them."""

    suffixes = (".parquet",)

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.settle_successors(required=True)

    def write_file(self, path: Path, chunks: Iterator[dict[str, Any]]) -> None:
        tables = map(self._table, chunks)
        first = next(tables)
        with pq.ParquetWriter(path, first.schema, use_dictionary=["eps_id"], write_statistics=["eps_id"]) as writer:
            for table in chain([first], tables):
                writer.write_table(table)

    def _table(self, chunk: dict[str, Any]) -> pa.Table:
        fields, arrays = [], []
        for name, values in chunk.items():
            metadata = None
            if not isinstance(values, np.ndarray):
                array = pa.array(deflate(pickle_rows(values)), pa.large_string())
            elif values.dtype == object:
                array = pa.array([v if v is None or isinstance(v, str) else pack(v) for v in values], pa.large_string())
            elif values.ndim == 1:
                array = pa.array(values)
            else:  # the tags make Ray read each cell as an array of this shape
                array = pa.LargeListArray.from_arrays(np.arange(len(values) + 1) * values[0].size, values.reshape(-1))
                metadata = {
                    "ARROW:extension:name": "ray.data.arrow_tensor_v2",
                    "ARROW:extension:metadata": json.dumps(values.shape[1:]),
                }
            fields.append(pa.field(name, array.type, metadata=metadata))
            arrays.append(array)
        return pa.Table.from_arrays(arrays, schema=pa.schema(fields))


class JsonTarget(_Chunked):
    """A SampleBatch a line, each within one episode."""

    suffixes = (".json", ".jsonl")

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.settle_successors(required=bool(view.has_successor.all()) and "new_obs" in self.names)
        for key, spec in view.schema.items():
            if spec.dtype.kind in "Mm" or key[0] == "type":
                self.leave_out(str(key[0]), "a SampleBatch can't hold it")

    def write_file(self, path: Path, chunks: Iterator[dict[str, Any]]) -> None:
        with path.open("wb") as stream:
            for chunk in chunks:
                bounds = [*np.flatnonzero(changes(chunk["eps_id"])).tolist(), None]
                for start, stop in pairwise(bounds):
                    cells = (
                        orjson.dumps(k) + b":" + _cell(k, v) for k, v in slice_rows(chunk, slice(start, stop)).items()
                    )
                    stream.write(b'{"type":"SampleBatch",' + b",".join(cells) + b"}\n")


def _cell(name: str, values: Any) -> bytes:
    if not isinstance(values, np.ndarray) or (values.dtype != object and name in ("obs", "new_obs")):
        return b'"' + pack(values).encode() + b'"'
    if values.dtype == object and bytes in map(type, values):
        return b'"' + pack(values.tolist()).encode() + b'"'
    if values.dtype == object or (values.dtype.kind == "f" and not math.isfinite(np.abs(values).max(initial=0))):
        return arrow.dump(values.tolist())
    # As float64, so that the digits give exactly the value in any reader.
    return orjson.dumps(
        values.astype(np.float64) if values.dtype.kind == "f" else values, option=orjson.OPT_SERIALIZE_NUMPY
    )
