"""The manifest: what one version of a store consists of."""

from __future__ import annotations

import re
from typing import Annotated, Any

import numpy as np
import orjson
import pydantic
import xxhash

from rlfeed.batch import Key
from rlfeed.config import describe
from rlfeed.errors import StoreError

FORMAT_VERSION = 1
MANIFEST_NAME = re.compile(r"rlfeed-(\d{6,})\.json")
OWN_FILE = re.compile(r"(segments|index|work)/[0-9a-f]{32}\.(arrow|lease|tmp)")
Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]


def manifest_name(version: int) -> str:
    return f"rlfeed-{version:06d}.json"


def digest(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


class _Entry(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(frozen=True)


class FileEntry(_Entry):
    path: str
    size: pydantic.NonNegativeInt
    hash: str = pydantic.Field(pattern="^[0-9a-f]{32}$")

    @pydantic.field_validator("path")
    @classmethod
    def _stays_inside(cls, path: str) -> str:
        if {"", ".."} & set(path.split("/")) or re.search(r"[\\:\0]", path):
            raise ValueError(f"the path {path!r} leads outside the store")
        return path


class Leaf(_Entry):
    """One array column. `least` is a smaller type that would hold its integers."""

    key: Key = pydantic.Field(min_length=1)
    dtype: str
    shape: tuple[Count, ...]
    least: str

    @pydantic.field_validator("dtype", "least")
    @classmethod
    def _plain_dtype(cls, name: str) -> str:
        if not re.fullmatch(r"bool|object|u?int(8|16|32|64)|float(16|32|64)|(datetime|timedelta)64\[\w+\]", name):
            raise ValueError(f"{name!r} is not a stored type")
        try:
            return np.dtype(name).name
        except TypeError as error:
            raise ValueError(str(error)) from None


class Layout(_Entry):
    """The columns of a segment."""

    policy: str
    leaves: tuple[Leaf, ...]


class SegmentEntry(FileEntry):
    rows: Count
    successors: Count
    compressed: bool
    layout: Layout


class SourceEntry(_Entry):
    name: str
    size: int
    stamp: str
    rank: int
    unit: str = "record"
    removed: bool = False


class Skipped(_Entry):
    source: Count
    record: int
    cause: str


class Manifest(_Entry):
    format_version: int = FORMAT_VERSION
    version: pydantic.PositiveInt
    created: float
    recipe: dict[str, Any] | None
    """The settings that it was read with. None if it can't be appended to."""
    shards: int | None
    own_clock: bool
    """True if the source's `t` is not simply each step's place in its episode."""
    episodes: FileEntry
    runs: FileEntry
    segments: list[SegmentEntry]
    sources: list[SourceEntry]
    skipped: list[Skipped]
    notes: list[str]
    action_bounds: dict[str, tuple[list[float | None], list[float | None]]]
    source_names: dict[str, str]
    """What the source called the column behind each role."""

    @property
    def files(self) -> list[FileEntry]:
        return [self.episodes, self.runs, *self.segments]

    def to_bytes(self) -> bytes:
        layouts: dict[Layout, int] = {}
        fields = self.model_dump(exclude={"segments"})
        fields["segments"] = [
            segment.model_dump(exclude={"layout"}) | {"layout": layouts.setdefault(segment.layout, len(layouts))}
            for segment in self.segments
        ]
        fields["layouts"] = [layout.model_dump() for layout in layouts]
        return orjson.dumps(fields, option=orjson.OPT_APPEND_NEWLINE)

    @classmethod
    def from_bytes(cls, data: bytes, name: str) -> Manifest:
        try:
            fields = orjson.loads(data)
            if fields["format_version"] > FORMAT_VERSION:
                raise StoreError(
                    f"has store format {fields['format_version']}, and this rlfeed reads up to "
                    f"{FORMAT_VERSION}. Upgrade rlfeed.",
                    name,
                )
            layouts = [Layout.model_validate(layout) for layout in fields["layouts"]]
            for segment in fields["segments"]:
                segment["layout"] = layouts[segment["layout"]]
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            raise StoreError(f"is not a valid manifest: {describe(error)}", name) from None
        except (orjson.JSONDecodeError, LookupError, TypeError) as error:
            raise StoreError(f"is not a valid manifest: {type(error).__name__}: {error}", name) from None
