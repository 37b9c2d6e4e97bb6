"""Which formats there are, and which one a file is in."""

from __future__ import annotations

import functools
import importlib
from collections import Counter
from collections.abc import Iterator, Set
from importlib import metadata

from rlfeed.errors import ConfigError, DataError, Report, suggestion
from rlfeed.formats.base import Format
from rlfeed.sources.files import SourceFile
from rlfeed.sources.listing import Listing

ENTRY_POINTS = "rlfeed.formats"
_BUILT_IN = {
    "minari": "minari:Minari",
    "json": "json_lines:Json",
    "parquet": "parquet:Parquet",
    "csv": "delimited:Csv",
    "hdf5": "layouts:Hdf5",
    "npz": "layouts:Npz",
    "d4rl": "d4rl:D4rl",
    "d3rlpy": "d3rlpy:D3rlpy",
    "robomimic": "robomimic:Robomimic",
    "imitation": "imitation:Imitation",
    "stable_baselines": "stable_baselines:StableBaselines",
    "ogbench": "ogbench:OgBench",
    "exorl": "exorl:Exorl",
    "dreamer": "exorl:Exorl",
    "arrays": "d4rl:D4rl",
}
_DETECTED = ("minari", "json", "parquet", "csv", "hdf5", "npz")
_DESCRIBED = ("minari", "json")
_NEVER_DATA = {".md", ".py", ".sh", ".yaml", ".yml", ".ipynb", ".html", ".tmp", ".part", ".partial"}
_LFS_POINTER = b"version https://git-lfs"


@functools.cache
def _plugins() -> dict[str, metadata.EntryPoint]:
    return {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}


@functools.cache
def get_format(name: str) -> Format:
    if name in _BUILT_IN:
        module, _, kind = _BUILT_IN[name].partition(":")
        found: Format = getattr(importlib.import_module(f"rlfeed.formats.{module}"), kind)()
    elif name in _plugins():
        found = _plugins()[name].load()()
    else:
        raise ConfigError(f"Unknown format {name!r}. {suggestion(name, [*_BUILT_IN, *_plugins()])}")
    return found


def choose_formats(
    listing: Listing, wanted: str | None, report: Report
) -> tuple[list[tuple[SourceFile, str]], list[str]]:
    """The files of a listing that hold data, each with its format, and the names of those passed over."""
    neighbours = {file.name for file in listing.files}
    chosen, passed_over = [], []
    for file in listing.files:
        if not file.size or any(get_format(name).accompanies(file.name, neighbours) for name in _DESCRIBED):
            continue
        try:
            _refuse_pointer(file)
            name = wanted if wanted and listing.named else _detect(file, neighbours)
            if name is None and listing.named:
                raise DataError("its name and first bytes don't tell its format. Set `format`.", file.name)
        except DataError as error:
            report(error)
            continue
        if wanted and name != wanted:
            name = wanted if file.suffix in get_format(wanted).suffixes else None
        if name is None:
            passed_over.append(file.name)
        else:
            chosen.append((file, name))
    examples = {name: file.name for file, name in reversed(chosen)}
    if len(examples) > 1:
        kinds = ", ".join(f"{name} ({file})" for name, file in sorted(examples.items()))
        report(DataError(f"holds several formats: {kinds}. Set `format`, or name each path.", listing.path))
        (commonest, most), (_, next_most) = Counter(name for _, name in chosen).most_common(2)
        chosen = [(file, name) for file, name in chosen if name == commonest and most > next_most]
    return chosen, passed_over


def _detect(file: SourceFile, neighbours: Set[str]) -> str | None:
    for name in _candidates():
        if get_format(name).claims(file.name, neighbours) or file.suffix in get_format(name).suffixes:
            return name
    if file.suffix in _NEVER_DATA:
        return None
    head = file.head(256).removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((name for name in _candidates() if head.startswith(get_format(name).magic)), None)


def _candidates() -> Iterator[str]:
    yield from _DETECTED
    yield from _plugins()


def _refuse_pointer(file: SourceFile) -> None:
    if 100 < file.size < 200 and file.compression is None and file.head().startswith(_LFS_POINTER):
        raise DataError("is a Git LFS pointer, not the data. Run `git lfs pull`.", file.name)
