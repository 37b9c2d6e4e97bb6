"""Copies runs into new segments: to line them up with shards, to merge small ones, or to save a view."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlfeed.batch import Array, Key
from rlfeed.ingest.runners import Runner
from rlfeed.meters import Meter
from rlfeed.sources.places import Place
from rlfeed.store.fetch import Fetcher
from rlfeed.store.folder import Folder
from rlfeed.store.index import EpisodeTable, Runs, changes, offsets, ranges
from rlfeed.store.manifest import SegmentEntry
from rlfeed.store.partition import boundaries
from rlfeed.store.schema import Spec, merge
from rlfeed.store.segments import RECORD, SEGMENT_BYTES, Piece, Segment, SegmentWriter

_SMALL_SEGMENTS_ALLOWED = 32
_MERGED_AT_ONCE = 8


@dataclass(frozen=True)
class _Copy:
    """A task that makes one segment of these runs."""

    runs: Runs
    entries: dict[int, SegmentEntry]
    source: Fetcher
    target: Folder
    compress: bool

    def __call__(self) -> tuple[list[SegmentEntry], Runs | None]:
        runs, entries = self.runs, self.entries
        segments = dict(zip(entries, self.source.segments(list(entries.values())), strict=True))
        specs = merge(entry.layout for entry in entries.values())
        stored = runs["successor"] >= 0
        steps = _Picker(
            segments, np.repeat(runs["segment"], runs["length"]), ranges(runs["row"], runs["length"]), False
        )
        finals = _Picker(segments, runs["segment"][stored], runs["successor"][stored], True)
        piece = Piece(
            next(iter(entries.values())).layout.policy,
            {key: steps.take(key, spec) for key, spec in specs.items()},
            {key: finals.take(key, spec) for key, spec in specs.items() if key[0] == "obs" and stored.any()},
            steps.take(RECORD, Spec(np.dtype(np.uint32), ())),
            runs,
        )
        with SegmentWriter(self.target, self.compress, Meter()) as writer:
            writer.add(piece)
            return writer.finish()


class _Picker:
    def __init__(self, segments: dict[int, Segment], numbers: Array, rows: Array, successors: bool) -> None:
        self._count, self._successors = len(rows), successors
        places = ((segments[number], np.flatnonzero(numbers == number)) for number in segments)
        self._parts = [(segment, _as_slice(own), rows[own]) for segment, own in places if len(own)]

    def take(self, key: Key, spec: Spec) -> Array:
        values = np.empty((self._count, *spec.shape), spec.dtype)
        for segment, places, rows in self._parts:
            if spec.dtype == object:
                values[places] = segment.objects(key, self._successors, rows)
            else:
                values[places] = segment.array(key, self._successors, spec)[_as_slice(rows)]
        return values


def _as_slice(rows: Array) -> Array | slice:
    is_range = rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
    return slice(int(rows[0]), int(rows[-1]) + 1) if is_range else rows


def shard_of_runs(episodes: EpisodeTable, shards: int | None) -> Array:
    bounds = boundaries(episodes["length"], shards or 1)
    return np.repeat(np.searchsorted(bounds, offsets(episodes["length"])[:-1], "right"), episodes["runs"])


def straddling(runs: Runs, shards: Array, count: int) -> Array:
    """A mask of the segments that hold runs of several shards."""
    some = np.zeros(count, np.int64)
    some[runs["segment"]] = shards
    return np.bincount(runs["segment"][some[runs["segment"]] != shards], minlength=count) > 0


def wasteful(runs: Runs, segments: Sequence[SegmentEntry]) -> Array:
    """A mask of the segments to merge: those that are mostly dead, and small ones once there are many.

    Only segments of about one size are merged, so a step is copied a few times in its life and not at each append.
    """
    rows, sizes = np.array([(segment.rows, segment.size) for segment in segments]).T
    live = np.bincount(runs["segment"], runs["length"], len(segments))
    small = (sizes < SEGMENT_BYTES // 4) & (live > 0)
    tiers = np.log2(sizes).astype(int) // 2
    crowded = np.bincount(tiers, small)[tiers] >= _MERGED_AT_ONCE
    mask: Array = (2 * live < rows) | (small & crowded & (small.sum() > _SMALL_SEGMENTS_ALLOWED))
    return mask


def repack(
    runs: Runs,
    segments: Sequence[SegmentEntry],
    moving: Array,
    shards: Array,
    source: Fetcher,
    target: Folder,
    compress: bool,
    runner: Runner,
    places: Sequence[Place],
) -> tuple[Runs, list[SegmentEntry]]:
    """Copy the runs of the `moving` segments into new ones, in order, with no segment holding two `shards`."""
    chosen = np.flatnonzero(moving[runs["segment"]])
    policies = np.unique([segment.layout.policy for segment in segments], return_inverse=True)[1][runs["segment"]]
    chosen = chosen[np.argsort(policies[chosen], kind="stable")]
    row_bytes = np.array([_row_bytes(segment) for segment in segments])[runs["segment"][chosen]]
    sizes = row_bytes * (runs["length"][chosen] + (runs["successor"][chosen] >= 0))
    starts = np.flatnonzero(changes(policies[chosen], shards[chosen], offsets(sizes)[:-1] // SEGMENT_BYTES))
    groups = np.split(chosen, starts[1:]) if len(chosen) else []
    tasks = []
    for group in groups:
        entries = {int(number): segments[number] for number in np.unique(runs["segment"][group])}
        tasks.append(_Copy(runs.take(group), entries, source, target, compress))
    segments, columns = list(segments), {name: runs[name].copy() for name in ("segment", "row", "successor")}
    for group, (written, moved) in zip(groups, runner.run(tasks, places), strict=True):
        assert moved is not None
        columns["row"][group], columns["successor"][group] = moved["row"], moved["successor"]
        columns["segment"][group] = len(segments)
        segments += written
    return without_unused(runs.replace(**columns), segments)


def without_unused(runs: Runs, segments: Sequence[SegmentEntry]) -> tuple[Runs, list[SegmentEntry]]:
    used = np.bincount(runs["segment"], minlength=len(segments)) > 0
    return runs.replace(segment=(np.cumsum(used) - 1)[runs["segment"]]), [
        segments[n] for n in np.flatnonzero(used).tolist()
    ]


def _row_bytes(segment: SegmentEntry) -> int:
    plain = sum(np.dtype(leaf.dtype).itemsize * math.prod(leaf.shape) for leaf in segment.layout.leaves)
    has_objects = any(leaf.dtype == "object" for leaf in segment.layout.leaves)
    return max(plain, segment.size // segment.rows) if has_objects else plain
