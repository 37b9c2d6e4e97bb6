"""A store's folder, local or remote. Files are only ever created and deleted, never changed."""

from __future__ import annotations

import io
import os
import posixpath
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import xxhash

from rlfeed.errors import ConfigError, MissingPathError
from rlfeed.sources.listing import is_marker
from rlfeed.sources.places import Place
from rlfeed.store.manifest import MANIFEST_NAME, OWN_FILE, FileEntry, Manifest, manifest_name

SUBFOLDERS = ("segments", "index", "work")


@dataclass(frozen=True)
class Folder:
    """If `durable`, local files are flushed to the disk before anything refers to them."""

    place: Place
    durable: bool = True

    def names(self, subfolder: str = "") -> list[str]:
        """The entries of the folder or of a subfolder, relative to the folder."""
        place = self.place / subfolder if subfolder else self.place
        try:
            with place.guard():
                if place.is_local and os.path.isfile(place.path):
                    return []
                paths = os.listdir(place.path) if place.is_local else place.fs.ls(place.path, detail=False)
        except MissingPathError:
            return []
        bases = (posixpath.basename(path.rstrip("/")) for path in paths if path.rstrip("/") != place.path)
        return sorted(posixpath.join(subfolder, base) for base in bases)

    def own_files(self) -> list[str]:
        return [name for sub in SUBFOLDERS for name in self.names(sub) if OWN_FILE.fullmatch(name)]

    def versions(self) -> list[int]:
        return sorted(int(match[1]) for match in map(MANIFEST_NAME.fullmatch, self.names()) if match)

    def manifest(self, version: int) -> Manifest:
        place = self.place / manifest_name(version)
        return Manifest.from_bytes(place.read(), place.name)

    def prepare(self) -> None:
        """Make the folder ready for a writer. Refuses one that holds other things and is no store."""
        with self.place.guard():
            is_file = os.path.isfile(self.place.path) if self.place.is_local else self.place.fs.isfile(self.place.path)
        names = [] if is_file else self.names()
        if not any(map(MANIFEST_NAME.fullmatch, names)):
            inner = [name for sub in SUBFOLDERS if sub in names for name in self.names(sub)]
            foreign = [n for n in names + inner if not (n in SUBFOLDERS or OWN_FILE.fullmatch(n) or is_marker(n))]
            if is_file or foreign:
                what = "is a file" if is_file else f"holds other things ({', '.join(foreign[:3])})"
                raise ConfigError(f"{self.place.name} {what}. Choose a new or empty folder.")
        with self.place.guard():
            for subfolder in SUBFOLDERS if self.place.is_local or "s3" not in self.place.fs.protocol else ():
                path = (self.place / subfolder).path
                (os.makedirs if self.place.is_local else self.place.fs.makedirs)(path, exist_ok=True)

    def create(self, subfolder: str, write: Callable[[IO[bytes]], None]) -> FileEntry:
        """A new file with a name of its own, filled by `write`."""
        name = f"{subfolder}/{uuid.uuid4().hex}.arrow"
        place = self.place / name
        try:
            with place.guard(), open(place.path, "xb") if place.is_local else io.BytesIO() as stream:
                hashing = _Hashing(stream)
                write(hashing)  # type: ignore[arg-type]
                if isinstance(stream, io.BytesIO):
                    place.fs.pipe_file(place.path, stream.getvalue())
                else:
                    self._flush(stream)
        except BaseException:
            with suppress(OSError):
                self.delete([name])
            raise
        return FileEntry(path=name, size=hashing.size, hash=hashing.hash.hexdigest())

    def put(self, name: str, data: bytes, only_if_absent: bool = False) -> bool:
        """Write a small file so that it is seen whole or not at all. False if it had to be absent and wasn't."""
        place = self.place / name
        try:
            with place.guard():
                if place.is_local:
                    self._put_local(place.path, data, only_if_absent)
                else:
                    _put_remote(place, data, only_if_absent)
        except FileExistsError:
            # If the reply to our first try was lost, the file that is in the way is our own.
            return place.read() == data
        return True

    def delete(self, names: list[str]) -> None:
        for name in names:
            place = self.place / name
            with suppress(MissingPathError), place.guard():
                (os.unlink if place.is_local else place.fs.rm_file)(place.path)

    def _put_local(self, path: str, data: bytes, only_if_absent: bool) -> None:
        draft = (self.place / f"work/{uuid.uuid4().hex}.tmp").path
        try:
            with open(draft, "xb") as stream:
                stream.write(data)
                if only_if_absent:
                    self._flush(stream)
            if only_if_absent:
                self._flush_folders("segments", "index")
                os.link(draft, path)
                self._flush_folders("")
            else:
                os.replace(draft, path)
        finally:
            with suppress(FileNotFoundError):
                os.unlink(draft)

    def _flush(self, stream: IO[bytes]) -> None:
        stream.flush()
        if self.durable:
            os.fsync(stream.fileno())

    def _flush_folders(self, *subfolders: str) -> None:
        for subfolder in subfolders if self.durable else ():
            descriptor = os.open((self.place / subfolder).path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


class _Hashing(io.RawIOBase):
    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.hash, self.size = stream, xxhash.xxh3_128(), 0

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self.hash.update(data)
        written = self._stream.write(data)
        self.size += written
        return written


def _put_remote(place: Place, data: bytes, only_if_absent: bool) -> None:
    try:
        place.fs.pipe_file(place.path, data, mode="create" if only_if_absent else "overwrite")
    except OSError as error:
        # MinIO doesn't say which condition failed, so s3fs can't tell that the file exists.
        if getattr(error.__cause__, "response", {}).get("Error", {}).get("Code") == "PreconditionFailed":
            raise FileExistsError(place.name) from error
        raise
