"""`DatasetReader` and `IOContext`, as RLlib's users know them."""

from __future__ import annotations

import math
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from rlfeed.cluster.connection import is_dataset
from rlfeed.config import make_config
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError
from rlfeed.opening import view_of_loaded
from rlfeed.sampling.order import derive
from rlfeed.sampling.records import RecordFeed
from rlfeed.store.schema import CLOCK, SUCCESSOR_MASK
from rlfeed.store.view import View


@dataclass
class IOContext:
    """Has the arguments of RLlib's class of this name, and takes a plain dict as `config`."""

    log_dir: str = field(default_factory=os.getcwd)
    config: Any = field(default_factory=dict)
    worker_index: int = 0
    worker: Any = None

    @property
    def input_config(self) -> Mapping[str, Any]:
        return (self.config or {}).get("input_config") or {}


class DatasetReader:
    """Serves whole source records in a new order each epoch, for ever.

    `ds` is any Ray dataset of steps or SampleBatch records, `Episodes`, or None for a worker with no shard.
    One of our shards is read straight from its store. Any other dataset is read once, here, into the cache.
    """

    def __init__(self, ds: Any, ioctx: Any = None) -> None:
        self._ioctx = ioctx = ioctx or IOContext()
        self.batch_size, self.count = worker_batch_size(ioctx), None
        self._feed: RecordFeed | None = None
        if ds is None:
            return
        view, is_ours = _view(ds, ioctx)
        ids = None if is_ours else view.source_ids()
        own_ids = None if ids is None or ids.null_count else ids.to_numpy(zero_copy_only=False)
        self._feed = RecordFeed(view, served_columns(view), self.batch_size, worker_seed(ioctx), own_ids)
        self._keeps_clock = not is_ours and (CLOCK,) in view.schema
        self.count = view.num_steps

    def next(self) -> Any:
        """A Batch of at least `batch_size` steps. On an RLlib worker, a SampleBatch prepared for its policy."""
        if self._feed is None:
            raise ConfigError("This reader has no shard. With remote workers, the local worker (0) reads nothing.")
        batch = self._feed.next()
        if self._keeps_clock:
            batch["t"] = batch.pop(CLOCK)
        if self._ioctx.worker is None:
            return batch
        from rlfeed.rllib_batches import for_worker

        return for_worker(batch, self._ioctx)


def served_columns(view: View) -> list[str]:
    return [name for name in view.all_columns() if name != SUCCESSOR_MASK]


def worker_batch_size(ioctx: Any) -> int:
    config = ioctx.config or {}
    workers = config.get("num_env_runners", None)
    if workers is None:
        workers = config.get("num_rollout_workers", None) or config.get("num_workers", 0)
    return max(1, math.ceil(int(config.get("train_batch_size", 1) or 1) / (workers or 1)))


def worker_seed(ioctx: Any) -> int:
    seed = (ioctx.config or {}).get("seed", None)
    return secrets.randbits(52) if seed is None else derive(seed, ioctx.worker_index)


def _view(ds: Any, ioctx: Any) -> tuple[View, bool]:
    if isinstance(ds, Episodes):
        return ds.view, True
    if not is_dataset(ds):
        raise ConfigError(f"DatasetReader takes a Ray dataset, Episodes or None, not a {type(ds).__name__}.")
    from rlfeed.cluster.datasets import view_of

    if (view := view_of(ds)) is not None:
        return view, True

    def dataset() -> Any:
        return ds

    config = make_config(dataset, record_is="step", cache_dir=ioctx.input_config.get("cache_dir"))
    return view_of_loaded(ds, config), False
