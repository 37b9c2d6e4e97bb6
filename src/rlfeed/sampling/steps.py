"""The one way to read a view: (episode, t) -> rows -> gather."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key
from rlfeed.sampling import kernels
from rlfeed.sampling.buffers import Buffers
from rlfeed.sampling.kernels import ROW_BITS
from rlfeed.store.index import CLOSING, STORED_SUCCESSOR, TERMINATED, offsets
from rlfeed.store.view import View

_ROW_MASK = (1 << ROW_BITS) - 1


@dataclass(frozen=True)
class Cursor:
    """Located steps. `episode` is [n], a place in the view. The rest are [n] or [n, k], and a negative t pads."""

    episode: Array
    t: Array
    rows: Array
    nexts: Array
    """The rows of the successors. 0 where there is none."""
    endings: Array


class Steps:
    """Slot 0 holds a row of zeros. Segment s has slot 2s + 1 for its steps and 2s + 2 for its stored successors."""

    def __init__(self, view: View) -> None:
        self.view = view
        self._episodes, self._runs = _tables(view)
        self._slots: dict[Key, Array] = {}
        self._leaves = {key: (spec, math.prod(spec.shape) * spec.dtype.itemsize) for key, spec in view.schema.items()}
        self._zeros = np.zeros(max(width for _, width in self._leaves.values()), np.uint8)
        self._slot_addresses: dict[Key, int] = {}
        self._buffers, self._cursor_buffers = Buffers(), Buffers()

    def __reduce__(self) -> tuple[Any, ...]:
        return Steps, (self.view,)  # addresses mean nothing in another process

    def walk(self, episodes: Array, starts: Array, lengths: Array) -> Cursor:
        """Consecutive steps of each of these episodes, end to end."""
        episode, t = self._pair(int(lengths.sum()))
        # Copies, so that one compiled signature serves read-only and strided arrays too.
        kernels.spread(episodes.astype(np.int64), starts.astype(np.int64), lengths.astype(np.int64), episode, t)
        return self.locate(episode, t)

    def locate(self, episode: Array, t: Array) -> Cursor:
        rows, nexts = self._pair(t.size)
        endings: Array = np.empty(t.size, np.uint8)
        kernels.locate(self._episodes, self._runs, episode, t.reshape(-1), rows, nexts, endings)
        if t.ndim > 1:
            rows, nexts, endings = rows.reshape(t.shape), nexts.reshape(t.shape), endings.reshape(t.shape)
        return Cursor(episode, t, rows, nexts, endings)

    def open(self, keys: Iterable[Key]) -> None:
        """Make these leaves of the whole view ready. Without this, `gather` fetches only what each call needs."""
        for key in keys:
            self._map(key, self.view.segments)
            self._slot_addresses[key] = self._slots[key].ctypes.data

    def gather(self, requests: Sequence[tuple[Key, Array]], adjacent: bool = False) -> list[Array]:
        """For each leaf and its row codes, a new array of shape [*codes.shape, *leaf shape]."""
        jobs, starts, size, addresses = [], [], 0, {}
        for key, rows in requests:
            spec, width = self._leaves[key]
            starts.append(size)
            if width and spec.dtype != object:
                if id(rows) not in addresses:
                    addresses[id(rows)] = rows.ctypes.data
                slots = self._slot_addresses.get(key) or self._map(key, _segments_of(rows))
                jobs.append((addresses[id(rows)], rows.size // len(rows), slots, width, size))
                size += (rows.size * width + 63) & -64
        out = self._buffers.take(size)
        if jobs:
            kernels.gather(np.array(jobs), len(requests[0][1]), out, adjacent)
        arrays = []
        for (key, rows), start in zip(requests, starts, strict=True):
            dtype, shape = self._leaves[key][0]
            arrays.append(
                self._objects(key, rows) if dtype.hasobject else np.ndarray(rows.shape + shape, dtype, out, start)
            )
        return arrays

    def _pair(self, count: int) -> Array:
        return self._cursor_buffers.take(16 * count).view(np.int64).reshape(2, count)

    def _map(self, key: Key, numbers: Array) -> int:
        store, spec = self.view.store, self._leaves[key][0]
        slots = self._slots.setdefault(key, np.zeros(2 * len(store.manifest.segments) + 1, np.int64))
        slots[0] = self._zeros.ctypes.data
        absent = numbers[slots[2 * numbers + 1] == 0]
        for number, segment in zip(absent, store.segments(absent), strict=True):
            if spec.dtype != object:
                if key[0] == "obs":
                    slots[2 * number + 2] = segment.array(key, True, spec).ctypes.data
                slots[2 * number + 1] = segment.array(key, False, spec).ctypes.data
        return int(slots.ctypes.data)

    def _objects(self, key: Key, rows: Array) -> Array:
        codes = rows.reshape(-1)
        values, slots = np.full(len(codes), None, object), codes >> ROW_BITS
        for slot in np.flatnonzero(np.bincount(slots)[1:]).tolist():
            own = np.flatnonzero(slots == slot + 1)
            values[own] = self.view.store.segments([slot // 2])[0].objects(key, bool(slot % 2), codes[own] & _ROW_MASK)
        return values.reshape(rows.shape)


def _segments_of(rows: Array) -> Array:
    return np.flatnonzero(np.bincount(rows.reshape(-1) >> ROW_BITS)[1:]) // 2


def _tables(view: View) -> tuple[Array, Array]:
    """The tables that `kernels.locate` describes."""
    episodes, runs = view.store.episodes, view.store.runs.take(view.store.episodes.runs_of(view.numbers))
    counts = episodes["runs"][view.numbers]
    first = offsets(counts)[:-1]
    closed = runs.has(CLOSING)[first + counts - 1]
    last = first + counts - 1 - closed
    t = offsets(runs["length"])[:-1]
    t -= np.repeat(t[first], counts)
    slots = (2 * runs["segment"].astype(np.int64) + 1) << ROW_BITS
    codes = slots + runs["row"]
    table = np.zeros((len(runs), 4), np.int64)
    table[:, 0], table[:, 1] = codes - t, t + runs["length"] - 1
    table[:, 2] = np.where(runs["successor"] >= 0, slots + (1 << ROW_BITS) + runs["successor"], np.roll(codes, -1))
    endings = episodes["ending"][view.numbers]
    repeated = np.where(endings & TERMINATED, (codes + runs["length"] - 1)[last], 0)
    table[last, 2] = np.where(episodes["successor"][view.numbers] == STORED_SUCCESSOR, table[last, 2], repeated)
    table[last, 3] = endings
    heads = table[first]
    heads[:, 3] = np.where(last > first, last << 33 | first << 2, heads[:, 3])
    return heads, table
