"""Gets a store's files onto this machine, checked, and maps them into memory."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from rlfeed import arrow
from rlfeed.errors import MissingPathError, StoreError
from rlfeed.sources import relay
from rlfeed.sources.places import Place
from rlfeed.store.cache import CacheEntry
from rlfeed.store.folder import Folder
from rlfeed.store.manifest import FileEntry, SegmentEntry, digest
from rlfeed.store.segments import Segment


class Fetcher:
    """A local file is used where it lies. A remote or compressed one goes into the cache, once a machine.

    A pickled fetcher remembers its Ray node, and gets local files from there if it can't see them.
    """

    def __init__(self, folder: Folder, cache: Path, node: str | None = None, key: str | None = None) -> None:
        """`key` names the cache entry that the folder itself is, if it is one."""
        self.folder, self.cache, self._node, self._key = folder, cache, node, key
        self._entry: CacheEntry | None = None
        self._own = CacheEntry(cache, key, "") if key and os.path.isdir(folder.place.path) else None

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.folder, self.cache, self._node or relay.current_node(), self._key)

    def buffers(self, files: Sequence[FileEntry]) -> list[pa.Buffer]:
        absent = [file for file in files if not self._is_in_place(file) and not self._copy(file).exists()]
        if absent:
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(self._bring, absent))
            self._cached().settle()
        return [self._map(file) for file in files]

    def segments(self, entries: Sequence[SegmentEntry]) -> list[Segment]:
        return list(map(Segment, entries, self.buffers(entries), map(self.name, entries)))

    def name(self, file: FileEntry) -> str:
        return (self.folder.place / file.path).name

    def check(self, file: FileEntry, data: Any) -> None:
        if len(data) != file.size:
            raise StoreError(f"is damaged: it has {len(data):,} bytes, not {file.size:,}", self.name(file))
        if digest(data) != file.hash:
            raise StoreError("is damaged: its hash is not the one in the manifest", self.name(file))

    def _is_in_place(self, file: FileEntry) -> bool:
        return self._is_visible(file) and not getattr(file, "compressed", False)

    def _is_visible(self, file: FileEntry) -> bool:
        place = self.folder.place / file.path
        return place.is_local and (os.path.exists(place.path) or self._node in (None, relay.current_node()))

    def _map(self, file: FileEntry) -> pa.Buffer:
        if not self._is_in_place(file):
            return arrow.map_file(str(self._copy(file)))
        try:
            with self.folder.place.guard():
                data = arrow.map_file((self.folder.place / file.path).path)
        except MissingPathError:
            raise self._missing(file) from None
        if len(data) != file.size:
            self.check(file, data)
        return data

    def _cached(self) -> CacheEntry:
        if self._entry is None:
            name = self.folder.place.name
            self._entry = CacheEntry(self.cache, digest(f"copy of {name}".encode()), f"files of {name}")
        return self._entry

    def _copy(self, file: FileEntry) -> Path:
        return self._cached().path / file.hash

    def _bring(self, file: FileEntry) -> None:
        target, place = self._copy(file), self.folder.place / file.path
        draft = target.with_suffix(".part")
        with self._cached().exclusive(file.hash), Place(str(target)).guard():
            if target.exists():
                return
            try:
                if place.is_local and not self._is_visible(file):
                    draft.write_bytes(relay.read_from_node(str(self._node), place.path))
                else:
                    place.download(file.size, draft)
                self.check(file, arrow.map_file(str(draft)))
                if getattr(file, "compressed", False):
                    self._unpack(file, draft)
                with draft.open("rb") as stream:
                    os.fsync(stream.fileno())
                draft.replace(target)
            except MissingPathError:
                raise self._missing(file) from None
            finally:
                draft.unlink(missing_ok=True)

    def _unpack(self, file: FileEntry, path: Path) -> None:
        try:
            batch = arrow.read_batch(pa.py_buffer(path.read_bytes()))
        except (pa.ArrowException, ValueError) as error:
            raise StoreError(f"is damaged: {error}", self.name(file)) from None
        with path.open("wb") as stream:
            arrow.write_table(stream, pa.Table.from_batches([batch]))

    def _missing(self, file: FileEntry) -> StoreError:
        return StoreError(
            "is missing. The store was copied in part, or `rlfeed gc` removed this version.", self.name(file)
        )
