"""A source file, wherever it lies and however it is packed."""

from __future__ import annotations

import functools
import io
import os
import posixpath
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from rlfeed.config import Limits
from rlfeed.errors import DataError, Error, MissingPathError
from rlfeed.sources.places import Place

COMPRESSIONS = (".gz", ".bz2", ".zst", ".xz")
IN_MEMORY_BYTES = 32 * 2**20
HEAD_BYTES = 2**16


@dataclass(frozen=True)
class SourceFile:
    """A file, or a `member` of the zip archive at `place`. `stamp` changes whenever its bytes do."""

    place: Place
    size: int
    stamp: str = ""
    member: str | None = None
    archive_stamp: str = ""
    partition: tuple[tuple[str, str], ...] = ()
    """The `key=value` folders between the path that the user gave and the file."""
    limits: Limits = field(default=Limits(), compare=False)
    fetched: tuple[int, bytes] | None = field(default=None, compare=False, repr=False)

    @functools.cached_property
    def name(self) -> str:
        return self.place.name if self.member is None else f"{self.place.name}/{self.member}"

    @property
    def compression(self) -> str | None:
        last = posixpath.splitext(self.name)[1].lower()
        return last if last in COMPRESSIONS else None

    @property
    def suffix(self) -> str:
        """The suffix of the content: `.json` for `a.JSON.gz`."""
        return posixpath.splitext(self.name.lower().removesuffix(self.compression or ""))[1]

    @property
    def is_plain(self) -> bool:
        """True if any range of it can be read without reading what comes before."""
        return self.member is None and self.compression is None

    def read_range(self, start: int, stop: int) -> bytes:
        """Bytes of a plain file, as long as it was when it was listed."""
        stop = min(stop, self.size)
        if start >= stop:
            return b""
        if self.fetched and self.fetched[0] <= start and stop <= self.fetched[0] + len(self.fetched[1]):
            return self.fetched[1][start - self.fetched[0] : stop - self.fetched[0]]
        data = self.place.read(start, stop)
        if len(data) != stop - start:
            raise DataError("the file shrank while it was read. Run again.", self.name)
        return data

    def prefetch(self, start: int, stop: int) -> SourceFile:
        """A copy that holds these bytes in memory."""
        if self.member is not None or stop - start > IN_MEMORY_BYTES:
            return self
        return replace(self, fetched=(start, self.read_range(start, stop)))

    def head(self, size: int = HEAD_BYTES) -> bytes:
        if self.is_plain:
            return self.read_range(0, size)
        with self.open() as stream:
            return stream.read(size)

    def beside(self, relative: str) -> bytes | None:
        """The bytes of a small file that is named relative to this one, if it exists."""
        path = posixpath.normpath(posixpath.join(posixpath.dirname(self.member or self.place.path), relative))
        if self.member is None:
            try:
                return replace(self.place, path=path).read()
            except MissingPathError:
                return None
        if path not in open_archive(self.place, self.archive_stamp).NameToInfo:
            return None
        return replace(self, member=path).head(self.limits.line_bytes)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The unpacked content, as a stream."""
        with ExitStack() as stack:
            stream = stack.enter_context(self._open_stored())
            if self.compression:
                from smart_open.compression import compression_wrapper

                stream = stack.enter_context(compression_wrapper(stream, "rb", self.compression))
            yield stream if self.is_plain else io.BufferedReader(_Unpacking(stream, self))

    @contextmanager
    def random_access(self) -> Iterator[str | IO[bytes]]:
        """A local path or a stream in memory, for libraries that seek. Large files go to a temporary one."""
        if self.is_plain and self.place.is_local:
            yield self.place.path
        elif self.compression is None and self.size <= IN_MEMORY_BYTES:
            yield io.BytesIO(self.head(self.size))
        else:
            with tempfile.NamedTemporaryFile(prefix="rlfeed-") as copy:
                if self.is_plain:
                    self.place.download(self.size, Path(copy.name))
                else:
                    with self.open() as stream:
                        shutil.copyfileobj(stream, copy)
                    copy.flush()
                yield copy.name

    def _open_stored(self) -> IO[bytes]:
        if self.member is not None:
            try:
                return open_archive(self.place, self.archive_stamp).open(self.member)
            except (zipfile.BadZipFile, RuntimeError, NotImplementedError, KeyError, ValueError) as error:
                raise DataError(f"can't be unpacked: {error}", self.name) from None
        if self.fetched and len(self.fetched[1]) == self.size:
            return io.BytesIO(self.fetched[1])
        return _open_place(self.place)


class _Unpacking(io.RawIOBase):
    """Holds an unpacked stream to its limit, and names the file when it is damaged."""

    def __init__(self, stream: IO[bytes], file: SourceFile) -> None:
        self._stream, self._file, self._done = stream, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._stream.read(len(buffer))
        except Error:
            raise
        except Exception as error:  # each decompressor has error types of its own
            raise DataError(f"is cut short or damaged: {error}", self._file.name) from None
        self._done += len(data)
        check_unpacked_size(self._file.name, self._done, self._file.size, self._file.limits)
        buffer[: len(data)] = data
        return len(data)


class _Remote(io.RawIOBase):
    """A remote file whose every read goes through `Place`, and so is retried and scrubbed."""

    def __init__(self, place: Place) -> None:
        self._place, self._position = place, 0
        with place.guard():
            self._size = int(place.fs.size(place.path))

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = self._place.read(self._position, stop) if stop > self._position else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _open_place(place: Place) -> IO[bytes]:
    with place.guard():
        return open(place.path, "rb") if place.is_local else io.BufferedReader(_Remote(place), 4 * 2**20)


def check_unpacked_size(name: str, unpacked: int, packed: int, limits: Limits) -> None:
    if unpacked > (most := limits.unpacked_bytes(packed)):
        raise DataError(
            f"unpacks to more than {most:,} bytes from {packed:,}. If that is right, raise `limits.unpack_ratio`.",
            name,
        )


def open_archive(place: Place, stamp: str) -> zipfile.ZipFile:
    # A forked process must not share its parent's position in the file.
    return _cached_archive(place, stamp, os.getpid())


@functools.lru_cache(maxsize=4)
def _cached_archive(place: Place, _stamp: str, _pid: int) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(place.path if place.is_local else _open_place(place))
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise DataError(f"is not a readable zip archive: {error}", place.name) from None
