"""Runs ingest tasks on a Ray cluster."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlfeed.config import Config
from rlfeed.errors import Error, StorageError
from rlfeed.ingest.runners import LocalRunner
from rlfeed.sources.places import Place

T = TypeVar("T")
_RETRIES = 8


class RayRunner:
    """Ray runs a task again if its worker or node is lost. That is safe, since each try writes files of its own."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.workers = config.parallelism or max(1, int(ray.cluster_resources().get("CPU", 1)))

    def run(self, tasks: Sequence[Callable[[], T]], places: Sequence[Place]) -> Iterator[T]:
        is_trivial = len(tasks) < 2 and not self._config.parallelism and all(place.is_local for place in places)
        nodes = [] if is_trivial or any(place.is_private for place in places) else self._nodes_that_see(places)
        if nodes == []:
            yield from LocalRunner(self._config.parallelism).run(tasks, places)
            return
        options: dict[str, Any] = {"num_cpus": self._config.num_cpus_per_read_task, "max_retries": _RETRIES}
        if nodes:
            options["label_selector"] = {"ray.io/node-id": f"in({','.join(nodes)})"}
        remote = ray.remote(_ingest).options(name="rlfeed.ingest", scheduling_strategy="SPREAD", **options)
        submitted: list[Any] = []
        running: list[Any] = []
        try:
            for number in range(len(tasks)):
                while True:
                    while len(submitted) < len(tasks) and len(running) < self.workers:
                        submitted.append(remote.remote(tasks[len(submitted)]))
                        running.append(submitted[-1])
                    if submitted[number] not in running:
                        break
                    running = ray.wait(running)[1]
                yield _result(submitted[number])
        finally:
            # They must have stopped writing before the caller cleans up.
            if running:
                ray.wait(running, num_returns=len(running), timeout=60)

    def _nodes_that_see(self, places: Sequence[Place]) -> list[str] | None:
        """The nodes with CPUs on which the local ones of `places` exist. None if any node will do."""
        paths = sorted({place.path for place in places if place.is_local})
        if not paths:
            return None
        here = ray.get_runtime_context().get_node_id()
        nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        probe = ray.remote(num_cpus=0)(_all_exist)
        answers = {
            node: probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)).remote(paths)
            for node in nodes
            if node != here
        }
        seeing = [here] if here in nodes else []
        for node, answer in answers.items():
            with suppress(ray.exceptions.RayError):
                seeing += [node] if ray.get(answer, timeout=60) else []
        return seeing


def _ingest(task: Callable[[], T]) -> T | Error:
    try:
        return task()
    except Error as error:  # returned, so that the user sees it without Ray's wrapping
        return error


def _result(reference: Any) -> Any:
    try:
        result = ray.get(reference)
    except ray.exceptions.RayTaskError:
        raise
    except ray.exceptions.RayError as error:
        raise StorageError(f"A Ray task was lost {_RETRIES} times. Run again to go on. {error}") from None
    if isinstance(result, Error):
        raise result
    return result


def _all_exist(paths: list[str]) -> bool:
    return all(map(os.path.exists, paths))
