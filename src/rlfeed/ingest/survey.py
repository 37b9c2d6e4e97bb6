"""What a config's paths hold: one store, or data files. And how the files differ from those that a store read."""

from __future__ import annotations

import posixpath
from collections.abc import Set
from dataclasses import dataclass, field, replace

from rlfeed.config import Config
from rlfeed.errors import ConfigError, DataError, Report, StoreError, fail
from rlfeed.formats.registry import choose_formats, get_format
from rlfeed.sources.files import SourceFile
from rlfeed.sources.listing import Listing, aliases, list_files, natural_key
from rlfeed.sources.places import Place
from rlfeed.store.manifest import MANIFEST_NAME, OWN_FILE, SourceEntry


@dataclass(frozen=True)
class Survey:
    """Either `store` (and perhaps a `version`), or `listings` with the files of any store left out."""

    listings: list[Listing] = field(default_factory=list)
    stores: list[str] = field(default_factory=list)
    store: Place | None = None
    version: int | None = None


@dataclass(frozen=True)
class DataFile:
    file: SourceFile
    format: str
    rank: int


@dataclass
class Changes:
    """The sources of the next version. The numbers in the lists are places in `sources`."""

    sources: list[SourceEntry]
    to_read: list[DataFile] = field(default_factory=list)
    new: list[int] = field(default_factory=list)
    changed: list[int] = field(default_factory=list)


def survey(config: Config, report: Report = fail) -> Survey:
    if config.format:
        get_format(config.format)
    listings: list[Listing] = []
    stores: list[str] = []
    for listing in list_files(config, report):
        manifests = [(file, MANIFEST_NAME.fullmatch(posixpath.basename(file.name))) for file in listing.files]
        roots = {posixpath.dirname(file.name): (file, match) for file, match in manifests if match}
        for root, (file, match) in roots.items():
            if listing.path in (root, file.name) and file.member is None:
                if len(config.paths) > 1:
                    raise ConfigError(f"{root} is a store, so it must be the only path. `rlfeed.mix` joins stores.")
                return Survey(store=file.place.parent, version=int(match[1]) if listing.named else config.version)
        stores += roots
        inside = tuple(f"{root}/" for root in roots)
        files = [
            f for f in listing.files if not f.name.startswith(inside) and not OWN_FILE.fullmatch(_last_two(f.name))
        ]
        listings.append(replace(listing, files=files))
    if config.version is not None:
        raise ConfigError(f"`version` is for a store, and {listings[0].path} is none.")
    return Survey(listings, stores)


def data_files(
    found: Survey, config: Config, required: bool = True, report: Report = fail
) -> tuple[list[DataFile], set[str]]:
    """The files to read, in order, and notes on those passed over."""
    files: dict[str, DataFile] = {}
    passed_over: list[str] = []
    for listing in found.listings:
        chosen, others = choose_formats(listing, config.format, report)
        passed_over += others
        for file, name in chosen:
            files.setdefault(file.name, DataFile(file, name, listing.rank))
        if required and not chosen and not (listing.named and len(found.listings) > 1):
            raise _nothing_in(listing, found.stores, others, config)
    if required and not files:
        raise _nothing_in(found.listings[0], found.stores, passed_over, config)
    notes = {f"{name} is passed over: it is not {config.format or 'in a known format'}." for name in passed_over[:20]}
    for name in aliases(data.file for data in files.values()):
        del files[name]
    return sorted(files.values(), key=lambda data: (data.rank, natural_key(data.file.name))), notes


def compare(known: list[SourceEntry], files: list[DataFile], waiting: Set[str]) -> Changes:
    """Sources keep their places. One that is gone stays, marked as removed. One that is `waiting` stays as it is."""
    changes = Changes([s if s.name in waiting else s.model_copy(update={"removed": True}) for s in known])
    places = {source.name: number for number, source in sorted(enumerate(known), key=lambda pair: not pair[1].removed)}
    for data in files:
        entry = SourceEntry(name=data.file.name, size=data.file.size, stamp=data.file.stamp, rank=data.rank)
        number = places.get(entry.name)
        if number is not None and (entry.size, entry.stamp) == (known[number].size, known[number].stamp):
            changes.sources[number] = entry.model_copy(update={"unit": known[number].unit})
            continue
        # The name of a removed file may be used again, and that must not cost the removed one's episodes.
        if number is None or known[number].removed:
            changes.new.append(len(changes.sources))
            changes.sources.append(entry)
        else:
            changes.changed.append(number)
            changes.sources[number] = entry
        changes.to_read.append(data)
    return changes


def _last_two(name: str) -> str:
    return "/".join(name.rsplit("/", 2)[-2:])


def _nothing_in(listing: Listing, stores: list[str], others: list[str], config: Config) -> DataError:
    if stores:
        how = "Unpack it, and load" if listing.path.endswith(".zip") else "Load"
        return StoreError(f"is not a store itself. {how} one of those in it: {', '.join(stores)}", listing.path)
    if listing.named:
        return DataError("is empty: it holds no steps", listing.path)
    found = f" Passed over: {', '.join(others[:5])}." if others else ""
    return DataError(
        f"holds no data: it has no {config.format or 'data'} files that aren't empty.{found}", listing.path
    )
