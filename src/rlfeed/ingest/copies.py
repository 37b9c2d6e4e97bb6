"""Recognises a source that is gone in a file that was just read, by the steps that both hold.

Names, sizes and times can't tell: recordings of a fixed length are often equal in the last two.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlfeed.store.index import Runs, changes
from rlfeed.store.manifest import SourceEntry


class _Content(NamedTuple):
    opening: tuple[int, str | None]
    rows: int
    checksum: int


def recognise(sources: Sequence[SourceEntry], stored: Runs, read: Runs) -> tuple[dict[int, int], list[int]]:
    """The sources just `read` that are copies, each with its original, and the removed ones that came back longer."""
    gone = _contents(stored.take(np.flatnonzero(np.array([source.removed for source in sources])[stored["source"]])))
    by_content: dict[_Content, list[int]] = {}
    for number in reversed(gone):
        by_content.setdefault(gone[number], []).append(number)
    found = _contents(read) if gone else {}
    copies = {number: by_content[content].pop() for number, content in found.items() if by_content.get(content)}
    grown = {(sources[n].name, content.opening): content.rows for n, content in found.items() if n not in copies}
    left = (number for numbers in by_content.values() for number in numbers)
    return copies, [n for n in left if grown.get((sources[n].name, gone[n].opening), 0) > gone[n].rows]


def _contents(runs: Runs) -> dict[int, _Content]:
    """The same for the same steps, however they were cut into runs."""
    if not len(runs):
        return {}
    runs = runs.take(np.lexsort((runs["position"], runs["record"], runs["source"])))
    starts = np.flatnonzero(changes(runs["source"]))
    first = runs.take(starts)
    openings = zip(first["first_obs"].tolist(), first["id"].to_pylist(), strict=True)
    rows = np.add.reduceat(runs["length"], starts, dtype=np.int64)
    checksums = np.add.reduceat(runs["checksum"], starts, dtype=np.uint32)
    return dict(zip(first["source"].tolist(), map(_Content, openings, rows.tolist(), checksums.tolist()), strict=True))
