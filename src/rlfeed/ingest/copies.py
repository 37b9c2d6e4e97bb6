"""Recognises a source that is gone in a file that was just read, by the steps that both hold.

Names, sizes and times alone can't tell: recordings of a fixed length are often equal in the last two.
"""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Callable, Sequence, Set
from itertools import chain
from typing import NamedTuple

import numpy as np

from rlfeed.batch import Array
from rlfeed.ingest.runs import CHECKSUM_WEIGHTS, checksums, hash_rows
from rlfeed.store.index import CLOSING, Runs, changes, ranges
from rlfeed.store.manifest import SourceEntry
from rlfeed.store.segments import RECORD, Segment


class _Content(NamedTuple):
    """What the index knows of a file. It is the same however the steps were cut into runs."""

    opening: tuple[int, str | None]
    rows: int
    checksum: int


class _Prefixes:
    """For each record of a file: the rows up to its end, their checksum, and a stronger hash."""

    def __init__(self, runs: Runs, segment: Callable[[int], Segment]) -> None:
        parts = [
            _tally(runs.take(np.flatnonzero(runs["segment"] == n)), segment(n)) for n in np.unique(runs["segment"])
        ]
        records, sums, hashes = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(records, kind="stable")
        ends = np.append(np.flatnonzero(changes(records[order]))[1:], len(order))
        hashes = hashes[order] * (2 * np.cumsum(changes(records[order]), dtype=np.uint64) + 1)
        self._rows, self._sums, self._hashes = ends, sums[order].cumsum(dtype=np.uint32), hashes.cumsum()

    def hash_of(self, content: _Content) -> int | None:
        """None unless the file's first records add up to `content`."""
        fits = content.rows in self._rows and self._sums[content.rows - 1] == content.checksum
        return int(self._hashes[content.rows - 1]) if fits else None


def recognise(
    sources: Sequence[SourceEntry], absent: Set[int], stored: Runs, read: Runs, segment: Callable[[int], Segment]
) -> tuple[dict[int, int], list[int]]:
    """The sources just `read` that are copies, each with its original, and the `absent` ones that others hold."""
    known = _contents(stored)
    uses, gone = Counter(content.opening for content in known.values()), dict[object, list[int]]()
    for number in (number for number in known if number in absent):
        gone.setdefault(known[number].opening, []).append(number)

    def prefixes(runs: Runs, source: int) -> _Prefixes:
        return _Prefixes(runs.take(np.flatnonzero(runs["source"] == source)), segment)

    def original_of(number: int, content: _Content, candidates: list[int]) -> int | None:
        for other in candidates:
            if known[other] == content and _written(sources[other]) == _written(sources[number]):
                return other
        # Where files often open alike, as in a small world with one start, equal steps may be chance.
        candidates = [
            n for n in candidates if uses[content.opening] == 1 or _stem(sources[n]) == _stem(sources[number])
        ]
        own = prefixes(read, number) if candidates else None
        for other in candidates:
            found = own and own.hash_of(known[other])
            if found is not None and found == prefixes(stored, other).hash_of(known[other]):
                return other
        return None

    copies, outgrown = {}, []
    for number, content in _contents(read).items():
        if (original := original_of(number, content, gone.get(content.opening, []))) is not None:
            gone[content.opening].remove(original)
            if known[original].rows == content.rows:
                copies[number] = original
            else:
                outgrown.append(original)
    # A copy that was stored while its original was still there, as during compression.
    present = {content: number for number, content in known.items() if number not in absent}
    for number in chain.from_iterable(gone.values()):
        content, twin = known[number], present.get(known[number])
        if twin is None or not sources[number].removed:
            continue
        names = {(posixpath.dirname(sources[n].name), _stem(sources[n])) for n in (number, twin)}
        is_no_chance = uses[content.opening] == 2 or len(names) == 1
        if is_no_chance and prefixes(stored, number).hash_of(content) == prefixes(stored, twin).hash_of(content):
            outgrown.append(number)
    return copies, outgrown


def _contents(runs: Runs) -> dict[int, _Content]:
    if not len(runs):
        return {}
    runs = runs.take(np.lexsort((runs["position"], runs["record"], runs["source"])))
    starts = np.flatnonzero(changes(runs["source"]))
    first = runs.take(starts)
    openings = zip(first["first_obs"].tolist(), first["id"].to_pylist(), strict=True)
    rows = np.add.reduceat(runs["length"], starts, dtype=np.int64)
    sums = np.add.reduceat(runs["checksum"], starts, dtype=np.uint32)
    return dict(zip(first["source"].tolist(), map(_Content, openings, rows.tolist(), sums.tolist()), strict=True))


def _tally(runs: Runs, segment: Segment) -> tuple[Array, Array, Array]:
    """The record, the checksum and the hash of each row of some runs of one segment."""
    rows, numbers = ranges(runs["row"], runs["length"]), segment.array(RECORD).astype(np.int64)
    records = numbers[rows] + np.repeat(runs["record"] - numbers[runs["row"]], runs["length"])
    leaves = {
        leaf.key: segment.objects(leaf.key, False, rows) if leaf.dtype == "object" else segment.array(leaf.key)[rows]
        for leaf in segment.entry.layout.leaves
        if leaf.key[0] in CHECKSUM_WEIGHTS
    }
    is_step = np.repeat(~runs.has(CLOSING), runs["length"])
    return records, checksums(leaves, np.arange(len(rows))) * is_step, hash_rows(leaves) * is_step


def _written(source: SourceEntry) -> str:
    """The part of a stamp that a move keeps."""
    return source.stamp.partition(":")[0]


def _stem(source: SourceEntry) -> str:
    return posixpath.basename(source.name).partition(".")[0]
