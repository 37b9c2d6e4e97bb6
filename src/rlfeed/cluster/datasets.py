"""Views as Ray datasets, and Ray datasets as tables."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import ray.data
from ray.data.block import BlockMetadata
from ray.data.datasource import Datasource, ReadTask
from ray.data.extensions import ArrowPythonObjectType, ArrowTensorArray

from rlfeed.batch import Array, flatten, nest
from rlfeed.cluster.connection import connect
from rlfeed.errors import ConfigError
from rlfeed.formats.pickles import pickle_rows
from rlfeed.sampling.columns import Columns
from rlfeed.store.index import offsets
from rlfeed.store.partition import boundaries
from rlfeed.store.view import View

_BLOCK_BYTES = 32 * 2**20


class EpisodesDatasource(Datasource):  # type: ignore[misc]
    """A row a step. `names` are fixed from outside, so that all the shards of a dataset have the same."""

    def __init__(self, view: View, names: list[str]) -> None:
        super().__init__()
        self.view, self._names = view, names
        self._step_bytes = 24 + sum(
            math.prod(spec.shape) * spec.dtype.itemsize * (1 + (key[0] == "obs")) for key, spec in view.schema.items()
        )

    def estimate_inmemory_data_size(self) -> int:
        return self.view.num_steps * self._step_bytes

    def get_read_tasks(self, parallelism: int, per_task_row_limit: int | None = None, **_: Any) -> list[ReadTask]:
        view, tasks = self.view, []
        bounds = np.linspace(0, view.num_steps, min(parallelism, view.num_steps) + 1).astype(int).tolist()
        for start, stop in itertools.pairwise(bounds):
            metadata = BlockMetadata(
                num_rows=stop - start, size_bytes=(stop - start) * self._step_bytes, exec_stats=None
            )
            read = _reader(view.steps(start, stop), self._names)
            tasks.append(ReadTask(read, metadata, per_task_row_limit=per_task_row_limit))
        return tasks


def to_dataset(view: View, names: list[str], parallelism: int | None = None, num_cpus: float = 0.5) -> ray.data.Dataset:
    connect()
    source = EpisodesDatasource(view, names)
    blocks = parallelism or math.ceil(source.estimate_inmemory_data_size() / _BLOCK_BYTES) or 1
    return ray.data.read_datasource(source, override_num_blocks=blocks, num_cpus=num_cpus)


def view_of(dataset: ray.data.Dataset) -> View | None:
    """The view behind a dataset that is ours and untouched. Its plan holds the link, so pickling keeps it."""
    source = getattr(dataset._logical_plan.dag, "datasource", None)
    return source.view if isinstance(source, EpisodesDatasource) else None


def tables(dataset: ray.data.Dataset) -> Iterator[Any]:
    """The dataset's blocks in order, each an Arrow table or a DataFrame."""
    ordered = ray.data.Dataset.copy(dataset, _deep_copy=True)
    ordered.context.execution_options.preserve_order = True
    yield from ordered.iter_batches(batch_size=None, batch_format=None)


def split_rows(dataset: ray.data.Dataset, count: int, id_column: str | None) -> list[ray.data.Dataset]:
    """Shards of a dataset that holds no steps as we know them. Rows that share an id stay together."""
    dataset = ray.data.Dataset.copy(dataset, _deep_copy=True)
    dataset.context.execution_options.preserve_order = True
    dataset = dataset.materialize()
    rows = dataset.count()
    if id_column is not None and rows:
        blocks = dataset.select_columns([id_column]).iter_batches(batch_size=None)
        ids = np.concatenate([block[id_column] for block in blocks])
        distinct, first, sizes = np.unique(ids, return_index=True, return_counts=True)
        if len(distinct) >= count:
            order = np.argsort(first)
            cuts = np.searchsorted(offsets(sizes[order]), boundaries(sizes[order], count))
            groups = np.split(distinct[order], cuts[1:-1])
            keep = functools.partial(dataset.map_batches, _with_ids, batch_format="pyarrow")
            return [keep(fn_args=(id_column, group)).materialize() for group in groups]
    if rows < count:
        raise ConfigError(f"Can't make {count} shards of {rows} rows. Ask for fewer.")
    return [dataset] if count == 1 else dataset.split_at_indices([rows * part // count for part in range(1, count)])


def _with_ids(table: pa.Table, column: str, ids: Array) -> pa.Table:
    return table.filter(np.isin(table[column].to_numpy(), ids))


def _reader(view: View, names: list[str]) -> Callable[[], Iterator[pa.Table]]:
    def read_blocks() -> Iterator[pa.Table]:
        for leaves in Columns(view).scan(names, 2 * _BLOCK_BYTES):
            yield pa.table({name: _to_arrow(values) for name, values in nest(leaves).items()})

    return read_blocks


def _to_arrow(values: Any) -> pa.Array:
    if isinstance(values, np.ndarray):
        if values.dtype != object:
            return ArrowTensorArray.from_numpy(values) if values.ndim > 1 else pa.array(values)
        if set(map(type, values)) <= {str, type(None)}:
            return pa.array(values, pa.large_string())
    elif _fits_struct(values):
        return pa.StructArray.from_arrays(list(map(_to_arrow, values.values())), list(values))
    # As in RLlib's own tables, a step is one pickled dict or tuple. Ray's `from_objects` takes over twice as long.
    return ArrowPythonObjectType().wrap_array(pa.array(pickle_rows(values), pa.large_binary()))


def _fits_struct(values: Any) -> bool:
    """A struct has no tuples, and Ray's batches flatten a matrix in one."""
    return all(
        leaf.ndim <= 2 and leaf.dtype.kind in "biuf" and all(isinstance(name, str) for name in key)
        for key, leaf in flatten(values).items()
    )
