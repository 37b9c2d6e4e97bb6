"""A path on some file system, and the rule that credentials never reach a message."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlfeed.batch import flatten
from rlfeed.errors import ConfigError, Error, MissingPathError, StorageError

CONNECTIONS = 8
_RANGE_BYTES = 8 * 2**20
_USER_INFO = re.compile(r"(?<=://)[^/@\s]*@")
_QUERY = re.compile(r"(https?://[^\s?]*)\?[^\s'\"]*")
_SECRET_NAMES = re.compile("key|secret|token|password|credential|auth|sas|connection", re.IGNORECASE)
_SECRET_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")


def redact(text: str) -> str:
    """Drop the user, the password and the signed query from any URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def credentials_in(options: Mapping[str, Any]) -> list[str]:
    values = (value for key, value in flatten(options).items() if _SECRET_NAMES.search(str(key)))
    return [value for value in values if isinstance(value, str) and len(value) > 3]


@dataclass(frozen=True)
class Place:
    """`path` on the file system that serves `url`. A local place has no `url`."""

    path: str
    url: str | None = field(default=None, repr=False)
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(cls, text: str | os.PathLike[str], options: Mapping[str, Any] | None = None) -> Place:
        text = os.fspath(text).removeprefix("file://")
        if "://" not in text:
            # After a link, `..` is the parent of what it points to.
            head, up, tail = f"{Path(os.path.expanduser(text)).absolute()}/".rpartition("/../")
            return cls(os.path.abspath(os.path.join(os.path.realpath(head + up), tail) if up else tail))
        options = dict(options or {})
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        if text.startswith("s3") and endpoint and not any("endpoint_url" in key for key in flatten(options)):
            options["endpoint_url"] = endpoint  # a worker without this variable would ask Amazon instead
        place = cls("", text, options)
        return replace(place, path=place._connect()[1].rstrip("/"))

    @property
    def is_local(self) -> bool:
        return self.url is None

    @property
    def is_private(self) -> bool:
        """True if only this process can see it."""
        return "memory://" in (self.url or "")

    @property
    def fs(self) -> Any:
        return self._connect()[0]

    @property
    def name(self) -> str:
        """How messages and manifests name this place."""
        if self.url is None:
            return self.path
        if "://" in self.path:
            return redact(self.path)
        return redact(f"{self.url.partition('://')[0]}://{self.path.lstrip('/')}")

    @property
    def parent(self) -> Place:
        return replace(self, path=posixpath.dirname(self.path))

    def __truediv__(self, name: str) -> Place:
        return replace(self, path=posixpath.join(self.path, name))

    def read(self, start: int | None = None, stop: int | None = None) -> bytes:
        with self.guard():
            if self.url is not None:
                return bytes(self.fs.cat_file(self.path, start=start, end=stop))
            with open(self.path, "rb", buffering=0 if stop is None else -1) as stream:
                stream.seek(start or 0)
                return stream.read(-1 if stop is None else stop - (start or 0))

    def download(self, size: int, target: Path) -> None:
        """Copy the first `size` bytes to a local file, several ranges at a time."""
        with target.open("wb") as stream, ThreadPoolExecutor(CONNECTIONS) as pool:

            def copy(start: int) -> None:
                os.pwrite(stream.fileno(), self.read(start, min(start + _RANGE_BYTES, size)), start)

            list(pool.map(copy, range(0, size, _RANGE_BYTES)))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Turn a file system's failures into rlfeed's errors, less any credential that they quote."""
        try:
            yield
        except (Error, FileExistsError):
            raise
        except FileNotFoundError:
            raise MissingPathError(f"{self.name} does not exist.") from None
        except Exception as error:
            cause = self._scrub(f"{type(error).__name__}: {error}")
            if "NoCredentials" in cause:
                cause += ". For a public bucket, set storage_options: {anon: true}."
            raise StorageError(f"{self.name}: {cause}") from None

    def _scrub(self, text: str) -> str:
        for secret in credentials_in({**self.options, **{name: os.environ.get(name) for name in _SECRET_VARIABLES}}):
            text = text.replace(secret, "***")
        return redact(text)

    def _connect(self) -> tuple[Any, str]:
        import fsspec

        if self.url is None:
            return fsspec.filesystem("file"), self.path
        # A cached listing would hide new files and other writers' commits.
        fresh = {} if self.url.startswith("http") else {"use_listings_cache": False}
        try:
            fs, path = fsspec.core.url_to_fs(self.url, **{**fresh, **self.options})
        except (ValueError, ImportError, TypeError, OSError) as error:
            raise ConfigError(self._scrub(f"Can't open {self.url}: {error}")) from None
        return fs, path
