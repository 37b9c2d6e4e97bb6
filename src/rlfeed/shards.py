"""`get_dataset_and_shards`, as RLlib's users know it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rlfeed.cluster.connection import connect, is_dataset
from rlfeed.config import Config, make_config
from rlfeed.errors import ConfigError
from rlfeed.formats.loaders import find_loader
from rlfeed.formats.roles import find_roles
from rlfeed.opening import open_view, view_of_loaded

if TYPE_CHECKING:
    from ray.data import Dataset


def get_dataset_and_shards(config: Any, num_workers: int = 0) -> tuple[Dataset, list[Dataset | None]]:
    """The Ray dataset that a config names, with a row a step, and its shards.

    `config` is a dict or an RLlib AlgorithmConfig with `input` "dataset". With no workers the shards are
    `[dataset]`. With N they are None, for the local worker, and N datasets of whole episodes.
    Starts Ray, on loopback, if it isn't running.
    """
    if isinstance(config, Mapping) and "input_config" in config and not {"input", "input_"} & config.keys():
        raise ConfigError("`input` must be 'dataset', but the config has none.")
    if num_workers < 0:
        raise ConfigError(f"`num_workers` can't be {num_workers}.")
    settings = make_config(config)
    if settings.loader_fn is None:
        view = open_view(settings)
    else:
        connect()  # before the loader's own use of Ray could start it on every interface
        loaded = find_loader(settings)()
        if is_dataset(loaded) and not _holds_steps(loaded, settings):
            return loaded, _shards_of_other_rows(loaded, settings, num_workers)
        view = view_of_loaded(loaded, settings)
    from rlfeed.cluster.datasets import to_dataset

    names, cpus, tasks = view.all_columns(), settings.num_cpus_per_read_task, settings.parallelism
    parts = view.shards(num_workers) if num_workers else []
    dataset = to_dataset(view, names, tasks, cpus)
    shards = [to_dataset(part, names, tasks and -(-tasks // num_workers), cpus) for part in parts]
    return dataset, [None, *shards] if shards else [dataset]


def _holds_steps(dataset: Dataset, config: Config) -> bool:
    names = dataset.columns() or []
    if names in (["value"], ["item"]):  # a wrapped record or a stored episode, unless it is a plain number
        return isinstance(dataset.take(1)[0][names[0]], Mapping | bytes)
    return "policy_batches" in names or {"obs", "actions"} <= find_roles(names, config).keys()


def _shards_of_other_rows(dataset: Dataset, config: Config, num_workers: int) -> list[Dataset | None]:
    from rlfeed.cluster.datasets import split_rows

    if not num_workers:
        return [dataset]
    ids = find_roles(dataset.columns() or [], config).get("eps_id")
    return [None, *split_rows(dataset, num_workers, ids.names[0] if ids else None)]
