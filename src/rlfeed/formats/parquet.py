"""Parquet: a row a step, a SampleBatch or a stored episode."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlfeed.batch import Array, Key
from rlfeed.errors import DataError, Error
from rlfeed.formats.base import FRAGMENT_BYTES, Format, Fragment, Reading, Split
from rlfeed.formats.roles import USUAL_NAMES, find_roles, plain
from rlfeed.formats.tables import table_fragments
from rlfeed.sources.files import IN_MEMORY_BYTES, SourceFile, check_unpacked_size

_NUMBER = r"true|false|-?\d{1,18}(\.\d+)?"
_PLAIN_INTEGER = r"0|-?[1-9]\d{0,17}"


class Parquet(Format):
    suffixes = (".parquet", ".pq", ".parq")
    magic = (b"PAR1",)

    def parts(self, file: SourceFile, split_bytes: int) -> int:
        if not file.place.is_local and file.size <= IN_MEMORY_BYTES:
            return 1
        with _open(file, whole=False) as parquet:
            return max(1, min(int(parquet.num_row_groups), math.ceil(file.size / split_bytes)))

    def read(self, split: Split, reading: Reading) -> Iterator[Fragment]:
        reading.unit = "row"
        with _open(split.file, whole=split.parts == 1) as parquet:
            groups = [parquet.metadata.row_group(i) for i in range(parquet.num_row_groups)]
            own = split.share(len(groups))
            row = 1 + sum(group.num_rows for group in groups[: own.start])
            rows = sum(groups[i].num_rows for i in own)
            size = sum(_decoded_bytes(groups[i]) for i in own)
            check_unpacked_size(reading.name, size // 8, split.file.size, split.file.limits)
            if not rows:
                return
            # Each column of a fragment has a fixed cost, and threads cost more than they save on a small file.
            fragment_bytes = FRAGMENT_BYTES * min(4, math.ceil(parquet.metadata.num_columns / 32))
            batches = parquet.iter_batches(max(1, fragment_bytes * rows // size), own, use_threads=size > 2**20)
            constants = (
                _partition_values(split.file, parquet.schema_arrow.names, reading) if split.file.partition else {}
            )
            for batch in batches:
                for fragment in table_fragments(batch, row, reading):
                    fragment.columns |= {key: value.repeat(len(fragment.records)) for key, value in constants.items()}
                    yield fragment
                row += len(batch)


def _partition_values(file: SourceFile, stored: list[str], reading: Reading) -> dict[Key, Array]:
    """The columns that pandas and Spark move into folder names."""
    values: dict[Key, Array] = {}
    for name, text in file.partition:
        if name in (*stored, *reading.config.exclude) or text == "__HIVE_DEFAULT_PARTITION__":
            continue
        # As numbers, the ids 1.1 and 1.10 would be one.
        is_id = name in getattr(find_roles([*stored, *dict(file.partition)], reading.config).get("eps_id"), "names", ())
        number = re.fullmatch(_PLAIN_INTEGER if is_id else _NUMBER, text.lower())
        number = None if reading.config.dtypes.get(name) == "object" else number
        # A folder such as step=50000 names a checkpoint, and is no clock of the steps in it.
        key = (f"{name}_in_path" if plain(name) in USUAL_NAMES["t"] else name,)
        values[key] = np.array([_value(number[0])]) if number else np.array([text], object)
    return values


def _value(text: str) -> bool | float:
    return text == "true" if text.isalpha() else float(text) if "." in text else int(text)


def _decoded_bytes(group: pq.RowGroupMetaData) -> int:
    """About what the rows take in memory. Repetitive values take far less in the file."""
    if group.num_rows < 64:
        return int(group.total_byte_size) + 1
    return int(max(group.total_byte_size, sum(4 * group.column(i).num_values for i in range(group.num_columns))))


@contextmanager
def _open(file: SourceFile, whole: bool) -> Iterator[pq.ParquetFile]:
    try:
        with (
            file.random_access() if whole or file.place.is_local else file.open() as source,
            # A path would go through Arrow's search for a file system, which is slower than reading a tiny file.
            pa.OSFile(source) if isinstance(source, str) else nullcontext(source) as stream,
        ):
            yield pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    except Error:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"is not a readable Parquet file: {error}", file.name) from None
