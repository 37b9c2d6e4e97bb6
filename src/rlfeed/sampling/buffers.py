"""Memory for batches. Fresh pages cost more than filling them, so a buffer that nothing refers to is used again."""

from __future__ import annotations

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from rlfeed.batch import Array

_POOLED_FROM = 2**18
_KEPT = 3


class Buffers:
    def __init__(self) -> None:
        self._free: deque[Array] = deque(maxlen=_KEPT)

    def take(self, size: int) -> Array:
        """`size` bytes that belong to the caller for as long as any view of them lives."""
        if size < _POOLED_FROM:
            return np.empty(size, np.uint8)
        memory = None
        with suppress(IndexError):
            memory = self._free.pop()
        if memory is None or not size + 64 <= len(memory) <= 2 * size:
            memory = np.empty(size + size // 16, np.uint8)
        # NumPy makes every view refer to this array, and not to `memory`, since a memoryview stands between.
        lent = np.frombuffer(memory.data, np.uint8, size, -memory.ctypes.data % 64)
        weakref.finalize(lent, self._free.append, memory).atexit = False
        return lent
