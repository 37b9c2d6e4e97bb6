"""One version of a store, open for reading."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rlfeed import arrow
from rlfeed.batch import Array
from rlfeed.errors import MissingPathError, StoreError
from rlfeed.store.fetch import Fetcher
from rlfeed.store.folder import Folder
from rlfeed.store.index import CLOSING, STORED_SUCCESSOR, EpisodeTable, Runs, offsets
from rlfeed.store.manifest import FileEntry, Manifest, digest, manifest_name
from rlfeed.store.segments import Segment

T = TypeVar("T", Runs, EpisodeTable)


class Store:
    """Pickles as a reference: the receiver reads the manifest and the files that it needs."""

    def __init__(self, fetcher: Fetcher, root: FileEntry) -> None:
        self.fetcher, self._root = fetcher, root
        self._segments: dict[int, Segment] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.fetcher, self._root)

    @classmethod
    def open(cls, folder: Folder, cache: Path, version: int | None = None, key: str | None = None) -> Store:
        versions = folder.versions()
        if not versions:
            raise MissingPathError(f"There is no store in {folder.place.name}.")
        if version is not None and version not in versions:
            raise StoreError(f"has no version {version}. It has {versions[0]} to {versions[-1]}.", folder.place.name)
        name = manifest_name(version or versions[-1])
        data = (folder.place / name).read()
        store = cls(Fetcher(folder, cache, key=key), FileEntry(path=name, size=len(data), hash=digest(data)))
        store.manifest = Manifest.from_bytes(data, (folder.place / name).name)
        store.map_local_segments()
        return store

    @property
    def name(self) -> str:
        return self.fetcher.folder.place.name

    @property
    def is_at_hand(self) -> bool:
        """True if no segment is still to be fetched."""
        return len(self._segments) == len(self.manifest.segments)

    @functools.cached_property
    def manifest(self) -> Manifest:
        return Manifest.from_bytes(self._checked(self._root).to_pybytes(), self.fetcher.name(self._root))

    @property
    def runs(self) -> Runs:
        return self._index[0]

    @property
    def episodes(self) -> EpisodeTable:
        return self._index[1]

    @functools.cached_property
    def policies(self) -> tuple[list[str], Array]:
        """The policies' names, and each episode's place among them."""
        of_segment = [segment.layout.policy for segment in self.manifest.segments]
        names = sorted(set(of_segment))
        places = np.array([names.index(name) for name in of_segment], np.int32)
        return names, places[self.runs["segment"][self.episodes["first_run"]]]

    def segments(self, numbers: Iterable[int]) -> list[Segment]:
        """Fetches those that are not on this machine yet."""
        wanted = [int(number) for number in numbers]
        absent = {n: self.manifest.segments[n] for n in wanted if n not in self._segments}
        self._segments.update(zip(absent, self.fetcher.segments(list(absent.values())), strict=True))
        return [self._segments[number] for number in wanted]

    def map_local_segments(self) -> None:
        """Finds a missing or cut file now, and keeps this version readable whatever is deleted later."""
        is_local = self.fetcher.folder.place.is_local
        self.segments(n for n, entry in enumerate(self.manifest.segments) if is_local and not entry.compressed)

    @functools.cached_property
    def _index(self) -> tuple[Runs, EpisodeTable]:
        runs, episodes = self._table(Runs, self.manifest.runs), self._table(EpisodeTable, self.manifest.episodes)
        if not _is_consistent(self.manifest, runs, episodes):
            raise StoreError("is damaged: its index does not fit its segments", self.name)
        return runs, episodes

    def _table(self, kind: type[T], file: FileEntry) -> T:
        data = self._checked(file)
        try:
            return kind.from_arrow(arrow.read_batch(data))
        except (pa.ArrowException, ValueError, KeyError, OSError) as error:
            raise StoreError(f"is damaged: {error}", self.fetcher.name(file)) from None

    def _checked(self, file: FileEntry) -> pa.Buffer:
        data = self.fetcher.buffers([file])[0]
        self.fetcher.check(file, data)
        return data


def _is_consistent(manifest: Manifest, runs: Runs, episodes: EpisodeTable) -> bool:
    """The gather kernels check no bounds, so everything that they rely on is checked here."""

    def within(values: Array, low: Any, high: Any) -> bool:
        return bool(((values >= low) & (values < high)).all())

    if not (len(episodes) and within(runs["segment"], 0, len(manifest.segments))):
        return False
    rows, successors = np.array([(s.rows, s.successors) for s in manifest.segments])[runs["segment"]].T
    if not (
        within(runs["row"], 0, rows)
        and within(runs["length"], 1, rows - runs["row"] + 1)
        and within(runs["successor"], -1, successors)
        and within(runs["source"], 0, len(manifest.sources))
        and within(episodes["runs"], 1, len(runs) + 1)
        and within(episodes["ending"], 0, 4)
        and all(skipped.source < len(manifest.sources) for skipped in manifest.skipped)
    ):
        return False
    bounds = offsets(episodes["runs"])
    if bounds[-1] != len(runs) or not np.array_equal(bounds[:-1], episodes["first_run"]):
        return False
    last = bounds[1:] - 1
    has_final = runs.has(CLOSING)[last] | (runs["successor"][last] >= 0)
    return bool(
        np.array_equal(np.add.reduceat(runs.steps(), bounds[:-1]), episodes["length"])
        and episodes["length"].min() > 0
        and runs.has(CLOSING).sum() == runs.has(CLOSING)[last].sum()
        and has_final[episodes["successor"] == STORED_SUCCESSOR].all()
    )
