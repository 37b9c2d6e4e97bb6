"""Runs tasks on this machine's cores."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing.connection import wait
from typing import Any, Protocol, TypeVar

from rlfeed.errors import StorageError
from rlfeed.sources.places import Place

T = TypeVar("T")


class Runner(Protocol):
    workers: int

    def run(self, tasks: Sequence[Callable[[], T]], places: Sequence[Place]) -> Iterator[T]:
        """The tasks' results, in order. `places` exist already, and a worker must be able to see them."""


class LocalRunner:
    """Forks, since the parsers hold the GIL and a spawned worker would import for longer than it works.

    A fork needs no main guard either. Where forking is unsafe or not allowed, it uses threads.
    """

    def __init__(self, parallelism: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        self.workers = min(parallelism or cores, cores)

    def run(self, tasks: Sequence[Callable[[], T]], places: Sequence[Place]) -> Iterator[T]:
        workers = min(self.workers, len(tasks))
        if workers < 2:
            yield from (task() for task in tasks)
            return
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        pool: Executor
        if can_fork and not any(place.is_private for place in places):
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker, (tasks,))
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                futures = [pool.submit(_run_inherited, number) for number in range(len(tasks))]
        else:
            pool = ThreadPoolExecutor(workers)
            futures = [pool.submit(task) for task in tasks]
        try:
            yield from (future.result() for future in futures)
        except BrokenExecutor:
            raise StorageError(
                "A worker process died, perhaps for lack of memory. Run again, or lower `parallelism`."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


_inherited: Sequence[Callable[[], Any]] = ()


def _start_worker(tasks: Sequence[Callable[[], Any]]) -> None:
    global _inherited
    _inherited = tasks
    gc.freeze()  # collecting the parent's S3 client here would unhook the parent's own connections
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    wait([multiprocessing.parent_process().sentinel])  # type: ignore[union-attr]
    os._exit(1)


def _run_inherited(number: int) -> Any:
    return _inherited[number]()
