"""The user's cache: stores built from raw files, downloads, and derived figures.

An entry is a folder. Each process that uses it holds a shared lock on it, which ends with the process,
and eviction needs the exclusive lock.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pydantic

from rlfeed.errors import ConfigError, StorageError

DEFAULT_LIMIT = "50GiB"
_KEY = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class CachedItem:
    key: str
    label: str
    bytes: int
    last_used: float
    in_use: bool
    single_use: bool


class CacheEntry:
    """Holds an entry against eviction for as long as this object lives."""

    def __init__(self, cache: Path, key: str, label: str, single_use: bool = False) -> None:
        self.cache, self.path = cache, _root(cache) / key
        self._facts = {"label": label, "single_use": single_use}
        try:
            cache.mkdir(mode=0o700, parents=True, exist_ok=True)
            _root(cache).mkdir(mode=0o700, exist_ok=True)
            self._descriptor = _lock(self.path.with_suffix(".lock"), fcntl.LOCK_SH)
            weakref.finalize(self, os.close, self._descriptor)
            self.path.mkdir(exist_ok=True)
            os.utime(self._descriptor)
        except OSError as error:
            raise StorageError(f"Can't use the cache in {cache}: {error}. Set RLFEED_CACHE_DIR.") from None

    @contextmanager
    def exclusive(self, name: str) -> Iterator[None]:
        """Lets one process at a time make `name`, so that it is made once a machine."""
        descriptor = _lock(self.path / f".{name}.lock", fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # forked workers may still hold the descriptor
            os.close(descriptor)

    def settle(self) -> None:
        """Note the entry's new size, and evict others if the cache is over its limit."""
        facts = json.dumps(self._facts | {"bytes": _size(self.path)})
        os.pwrite(self._descriptor, facts.ljust(os.fstat(self._descriptor).st_size).encode(), 0)
        prune(self.cache, size_limit())


def size_limit() -> int:
    return parse_size(os.environ.get("RLFEED_CACHE_LIMIT") or DEFAULT_LIMIT)


def parse_size(text: str) -> int:
    try:
        return int(_SIZE.validate_python(text))
    except pydantic.ValidationError:
        raise ConfigError(f"{text!r} is not a size. Write it like 500MB or 20GiB.") from None


_SIZE = pydantic.TypeAdapter(pydantic.ByteSize)


def items(cache: Path) -> list[CachedItem]:
    """The entries, least recently used first."""
    found = []
    for lock in _root(cache).glob("*.lock"):
        if _KEY.fullmatch(lock.stem):
            with suppress(FileNotFoundError), lock.open("rb") as stream:
                try:
                    facts = json.loads(stream.read())
                except ValueError:  # still being filled, or its writer was killed
                    facts = {"label": "(unfinished)", "single_use": False, "bytes": _size(lock.with_suffix(""))}
                try:
                    fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    in_use = False
                except BlockingIOError:
                    in_use = True
                found.append(CachedItem(lock.stem, last_used=lock.stat().st_mtime, in_use=in_use, **facts))
    return sorted(found, key=lambda item: item.last_used)


def prune(cache: Path, limit: int) -> list[CachedItem]:
    """Evict what can't be used again, then the least recently used down to `limit` bytes."""
    present, evicted = items(cache), []
    total = sum(item.bytes for item in present)
    for item in sorted(present, key=lambda item: not item.single_use):
        if (item.single_use or total > limit or not limit) and _evict(_root(cache) / item.key):
            evicted.append(item)
            total -= item.bytes
    return evicted


def _root(cache: Path) -> Path:
    # A folder of our own, so that it is private even inside a shared `cache_dir`.
    return cache / f"entries-{os.getuid()}"


def _evict(path: Path) -> bool:
    try:
        descriptor = _lock(path.with_suffix(".lock"), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    try:
        for manifest in path.glob("*.json"):  # first, so that a half-removed store is no store
            manifest.unlink()
        shutil.rmtree(path, ignore_errors=True)
        path.with_suffix(".lock").unlink()
    finally:
        os.close(descriptor)
    return True


def _lock(path: Path, mode: int) -> int:
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, mode)
        except BaseException:
            os.close(descriptor)
            raise
        if os.fstat(descriptor).st_nlink:
            return descriptor
        os.close(descriptor)  # evicted while we waited


def _size(path: Path) -> int:
    total = 0
    for folder, _, names in os.walk(path):
        for name in names:
            with suppress(FileNotFoundError):
                total += os.path.getsize(os.path.join(folder, name))
    return total
