"""Stage timers, queue samples and progress, and the read-ahead queue that they watch."""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, TypeVar

In = TypeVar("In")
Out = TypeVar("Out")
Progress = Callable[[int, int], None]
"""Called with the bytes done and the bytes in all."""
_KEPT_SAMPLES = 4096
_SAMPLE_SECONDS = 0.025


@dataclass
class Meter:
    """What one stage has done. `sizes` samples its output queue, which holds up to `capacity`."""

    workers: int = 1
    seconds: float = 0.0
    items: int = 0
    bytes: int = 0
    capacity: int = 0
    sizes: deque[int] = field(default_factory=lambda: deque(maxlen=_KEPT_SAMPLES))

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds += time.perf_counter() - start

    def count(self, items: int, size: int) -> None:
        self.items += items
        self.bytes += size

    def absorb(self, other: Meter) -> None:
        self.seconds += other.seconds
        self.count(other.items, other.bytes)
        self.workers = max(self.workers, other.workers)
        self.capacity = max(self.capacity, other.capacity)
        self.sizes.extend(other.sizes)


@contextmanager
def sampling(queues: list[tuple[Meter, Callable[[], int]]]) -> Iterator[None]:
    """Sample each queue's size at even intervals, so that the mean is a mean over time."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(_SAMPLE_SECONDS):
            for meter, size in queues:
                meter.sizes.append(size())

    watcher = threading.Thread(target=watch, daemon=True)
    if queues:
        watcher.start()
    try:
        yield
    finally:
        done.set()
        if queues:
            watcher.join()


class Ahead(Generic[In, Out]):
    """Iterates over `function(item)` in order, with up to `capacity` results made ahead in threads."""

    def __init__(self, function: Callable[[In], Out], items: Iterable[In], workers: int, capacity: int) -> None:
        self._function, self._items, self._workers, self._capacity = function, iter(items), workers, capacity
        self._start([])

    def __iter__(self) -> Ahead[In, Out]:
        return self

    def __next__(self) -> Out:
        self._survive_fork()
        if not self._queue:
            self.close()
            raise StopIteration
        result = self._queue[0][1].result()
        self._queue.popleft()
        self._fill()
        return result

    def size(self) -> int:
        """Results that are ready. A queue with nothing left to make counts as full."""
        self._survive_fork()
        ready = [future.done() for _, future in self._queue.copy()]
        return self._capacity if all(ready) else ready.index(False)

    def close(self) -> None:
        if self._process == os.getpid():
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _start(self, items: list[In]) -> None:
        self._process, self._pool = os.getpid(), ThreadPoolExecutor(self._workers, thread_name_prefix="rlfeed")
        self._queue = deque((item, self._pool.submit(self._function, item)) for item in items)
        self._fill()

    def _survive_fork(self) -> None:
        """A forked child has none of its parent's threads."""
        if self._process != os.getpid():
            self._start([item for item, _ in self._queue])

    def _fill(self) -> None:
        for item in islice(self._items, self._capacity - len(self._queue)):
            self._queue.append((item, self._pool.submit(self._function, item)))
