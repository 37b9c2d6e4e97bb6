"""Ray on this machine alone, and a function run on each of its workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from rlfeed.cluster.connection import environment, stand_in_home, start_local
from rlfeed.config import cache_folder
from rlfeed.episodes import Episodes, load
from rlfeed.sources.relay import current_node

T = TypeVar("T")
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "MINIO_UPDATE": "off",
}


@contextmanager
def loopback() -> Iterator[None]:
    """Inside, Ray and the AWS clients talk to this machine only. HOME is a temporary folder."""
    with environment(**_SETTINGS, HOME=stand_in_home(), RLFEED_CACHE_DIR=str(cache_folder())):
        yield


@contextmanager
def local_ray(num_cpus: int = 2, **options: Any) -> Iterator[None]:
    """Ray under `loopback`, stopped at the end. Does nothing if Ray is connected already."""
    if current_node() is not None:
        yield
        return
    with loopback():
        start_local(num_cpus=num_cpus, **options)
        import ray

        try:
            yield
        finally:
            ray.shutdown()


def run_on_workers(function: Callable[[Episodes], T], source: Any, num_workers: int = 2) -> list[T]:
    """Call `function` with each shard of `source` in a Ray worker, and return the results in rank order.

    A worker's exception is raised here, as its own type and with its traceback.
    """
    with local_ray():
        import ray

        episodes = load(source)
        task = ray.remote(num_cpus=0, max_retries=0)(_call)
        return list(ray.get([task.remote(function, episodes.shard(rank, num_workers)) for rank in range(num_workers)]))


def _call(function: Callable[[Episodes], T], shard: Episodes) -> T:
    return function(shard)
