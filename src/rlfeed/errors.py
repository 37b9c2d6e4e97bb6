"""Every error that rlfeed raises on purpose."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any


class Error(Exception):
    """Base class of rlfeed's errors."""


class ConfigError(Error, ValueError):
    """The settings or arguments ask for something that can't be done."""


class DataError(Error, ValueError):
    """The data is bad. `file`, `unit` and `record` give the place, where it is known."""

    def __init__(self, cause: str, file: str | None = None, record: int | None = None, unit: str = "record") -> None:
        super().__init__(cause)
        self.cause, self.file, self.record, self.unit = cause, file, record, unit

    def __str__(self) -> str:
        if self.file is None:
            return self.cause
        return f"{place(self.file, self.record, self.unit)}: {self.cause}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cause, self.file, self.record, self.unit)


class StoreError(DataError):
    """A store is damaged, too new, or not where it was said to be."""


class MissingPathError(Error, FileNotFoundError):
    """A path names nothing."""


class StorageError(Error, OSError):
    """A disk or a remote file system failed or refused."""


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""


Report = Callable[[Error], None]
"""Takes the error of one file. If it returns, the work goes on without that file."""


def fail(error: Error) -> None:
    raise error


def place(file: str, record: int | None, unit: str) -> str:
    return file if record is None else f"{file}, {unit} {record}"


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    words = list(known)
    nearest = difflib.get_close_matches(word.lower(), words, n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else f"Known: {', '.join(words)}."


def brief(value: object, width: int = 60) -> str:
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def require(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs {module}, which can't be imported ({error}). "
            f'In the rlfeed checkout, run: pip install ".[{extra}]"'
        ) from None
