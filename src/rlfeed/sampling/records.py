"""Whole source records in a shuffled order, as RLlib's DatasetReader serves them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rlfeed.batch import Array, Batch, nest, split_rows
from rlfeed.errors import ConfigError
from rlfeed.meters import Ahead
from rlfeed.sampling.columns import Columns
from rlfeed.sampling.feed import CHUNK_BYTES, WORKERS
from rlfeed.sampling.order import derive, shuffled
from rlfeed.store.index import CLOSING, changes, offsets, ranges
from rlfeed.store.segments import RECORD
from rlfeed.store.view import View

_Chunk = tuple[Array, list[int], list[int]]
"""Records to read, and for each batch of them the position after it and its rows' bounds."""


class RecordFeed:
    """Each batch has as few whole records as make up `steps` steps. It never ends."""

    def __init__(
        self,
        view: View,
        names: Sequence[str],
        steps: int,
        seed: int,
        ids: Array | None = None,
        by_episode: bool = False,
    ) -> None:
        """`ids` gives each episode another `eps_id` than its number. With `by_episode`, a record is an episode."""
        self._arguments = view, names, steps, seed, ids, by_episode
        self._records = _Records(*self._arguments)
        self._ready: Iterator[tuple[int, Batch]] = iter(())
        self._chunks: Ahead[_Chunk, Iterator[tuple[int, Batch]]] | None = None
        self._position = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordFeed, self._arguments, {"_position": self._position}

    @property
    def position(self) -> int:
        """Records served so far."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        self._position, self._ready, self._chunks = position, iter(()), None

    def next(self) -> Batch:
        if (item := next(self._ready, None)) is None:
            self._chunks = self._chunks or Ahead(
                self._records.read, self._records.chunks(self._position), WORKERS, WORKERS + 1
            )
            self._ready = next(self._chunks)
            item = next(self._ready)
        self._position, batch = item
        return batch


class _Records:
    def __init__(
        self, view: View, names: Sequence[str], steps: int, seed: int, ids: Array | None, by_episode: bool
    ) -> None:
        self._columns, self._names, self._steps, self._ids, self._seed = Columns(view), names, steps, ids, derive(seed)
        self._columns.open(names)
        last = view.starts + view.lengths - ("new_obs" in names) * ~view.has_successor
        self._episode, self._start, self._length, self._first = (_episodes if by_episode else _pieces)(view, last)
        if not len(self._episode):
            raise ConfigError("No step has a `new_obs`, so there is nothing to serve.")
        self._sizes = np.add.reduceat(self._length, self._first[:-1])
        self._mean_size = float(self._sizes.mean())
        self._rows = max(
            steps, min(int(256 * max(steps, self._mean_size)), 2 * CHUNK_BYTES // self._columns.step_bytes(names))
        )

    def chunks(self, position: int) -> Iterator[_Chunk]:
        count = int(self._rows / self._mean_size) + 2
        while True:
            records = shuffled(np.arange(position, position + count), len(self._sizes), self._seed)
            bounds = offsets(self._sizes[records])
            if bounds[-1] < self._steps:
                count *= 2
                continue
            following, ends = np.searchsorted(bounds, bounds + self._steps), [0]
            while following[ends[-1]] <= count and bounds[ends[-1]] < self._rows:
                ends.append(int(following[ends[-1]]))
            yield records[: ends[-1]], [position + end for end in ends[1:]], bounds[ends].tolist()
            position += ends[-1]

    def read(self, chunk: _Chunk) -> Iterator[tuple[int, Batch]]:
        records, positions, rows = chunk
        pieces = ranges(self._first[records], self._first[records + 1] - self._first[records])
        leaves = self._columns.stretches(self._names, self._episode[pieces], self._start[pieces], self._length[pieces])
        if self._ids is not None:
            leaves[("eps_id",)] = self._ids[self._episode[pieces]].repeat(self._length[pieces])
        return zip(positions, split_rows(Batch(nest(leaves)), rows), strict=True)


def _episodes(view: View, stops: Array) -> tuple[Array, Array, Array, Array]:
    episode = np.flatnonzero(stops > view.starts)
    return episode, view.starts[episode], (stops - view.starts)[episode], np.arange(len(episode) + 1)


def _pieces(view: View, stops: Array) -> tuple[Array, Array, Array, Array]:
    """The view cut at each change of record: episode, first t and length, and where each record's pieces begin."""
    counts = view.store.episodes["runs"][view.numbers]
    runs = view.store.runs.take(view.store.episodes.runs_of(view.numbers))
    run_t = offsets(runs["length"])[:-1]
    run_t -= np.repeat(run_t[offsets(counts)[:-1]], counts)
    by_segment = np.argsort(runs["segment"], kind="stable")
    by_segment = by_segment[~runs.has(CLOSING)[by_segment]]
    found = []
    for own in np.split(by_segment, np.flatnonzero(changes(runs["segment"][by_segment]))[1:]):
        numbers = view.store.segments([runs["segment"][own[0]]])[0].array(RECORD)
        edges, rows = np.flatnonzero(changes(numbers)), runs["row"][own]
        low, high = np.searchsorted(edges, rows, "right") - 1, np.searchsorted(edges, rows + runs["length"][own])
        run, edge = own.repeat(high - low), ranges(low, high - low)
        start = np.maximum(edges[edge], runs["row"][run])
        stop = np.minimum(np.append(edges, len(numbers))[edge + 1], runs["row"][run] + runs["length"][run])
        record = runs["record"][run] + (numbers[start] - numbers[runs["row"][run]])
        found.append((run, run_t[run] + start - runs["row"][run], stop - start, record))
    run, t, length, record = map(np.concatenate, zip(*found, strict=True))
    episode = np.repeat(np.arange(len(view)), counts)[run]
    start, stop = np.maximum(t, view.starts[episode]), np.minimum(t + length, stops[episode])
    keys = runs["source"][run].astype(np.int64) << 40 | record
    order = np.lexsort((runs["position"][run], keys))
    order = order[(stop > start)[order]]
    return (
        episode[order],
        start[order],
        (stop - start)[order],
        np.append(np.flatnonzero(changes(keys[order])), len(order)),
    )
