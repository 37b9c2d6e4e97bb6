"""`unzip_if_needed`, for callers who want files. `load` reads archives in place and has no use for it."""

from __future__ import annotations

import filecmp
import os
import posixpath
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from rlfeed.config import Config, make_config
from rlfeed.errors import DataError, StorageError
from rlfeed.sources.files import SourceFile
from rlfeed.sources.listing import candidates, list_files
from rlfeed.sources.places import Place

_SUFFIXES = {"json": (".json", ".jsonl", ".ndjson"), "parquet": (".parquet", ".pq")}


def unzip_if_needed(
    paths: Sequence[str | os.PathLike[str]] | str,
    format: str,
    base_dir: str | os.PathLike[str] | None = None,
    storage_options: dict[str, object] | None = None,
) -> list[str]:
    """Unpack each zip archive's files of `format` into the working folder, and return the paths to read.

    The one such file in `x/name.zip` becomes `name.<format>`. Several keep their own paths. Other local
    paths come back absolute, and other URLs unchanged. A different file of the same name is an error.
    """
    found = []
    for path in make_config(paths=paths).paths:
        config = make_config(paths=path, base_dir=base_dir, storage_options=storage_options)
        if path.lower().endswith(".zip"):
            found += _unzip(config, format)
        else:
            found.append(path if "://" in path else _resolve(path, config))
    return found


def _resolve(path: str, config: Config) -> str:
    existing = (place.name for place in candidates(path, config) if place.is_local and os.path.exists(place.path))
    return next(existing, None) or list_files(config)[0].path


def _unzip(config: Config, format: str) -> list[str]:
    listing = list_files(config)[0]
    members = [file for file in listing.files if file.suffix in _SUFFIXES.get(format, (f".{format}",))]
    if not members and len(listing.files) == 1 and not listing.files[0].suffix:
        members = listing.files
    if not members:
        raise DataError(f"holds no {format} file", listing.path)
    stem = posixpath.basename(members[0].place.name)[: -len(".zip")]
    targets = [Path(f"{stem}.{format}").absolute()] if len(members) == 1 else [_target(file) for file in members]
    for file, target in zip(members, targets, strict=True):
        with Place(str(target)).guard():
            _extract(file, target)
    return list(map(str, targets))


def _target(file: SourceFile) -> Path:
    name = str(file.member)
    target = Path.cwd() / (name[: -len(file.compression)] if file.compression else name)
    if not target.resolve().is_relative_to(Path.cwd()):
        raise DataError("would be unpacked outside the working folder", file.name)
    return target.resolve()


def _extract(file: SourceFile, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with file.open() as source, draft.open("xb") as copy:
            shutil.copyfileobj(source, copy)
        os.link(draft, target)
    except FileExistsError:
        if not target.is_file() or not filecmp.cmp(draft, target, shallow=False):
            raise StorageError(f"{target} exists and differs from {file.name}. Move it away first.") from None
    finally:
        draft.unlink(missing_ok=True)
