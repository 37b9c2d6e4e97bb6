"""Keeping a store: `shard`, `watch`, `verify` and `gc`, behind the CLI commands of the same names."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rlfeed.cluster.connection import choose_runner
from rlfeed.config import Config, make_config
from rlfeed.episodes import Episodes
from rlfeed.errors import ConfigError, DataError, Error, MissingPathError, Report, StorageError, StoreError
from rlfeed.formats.loaders import find_loader
from rlfeed.ingest.build import Builder
from rlfeed.ingest.survey import DataFile, Survey, data_files, survey
from rlfeed.meters import Progress
from rlfeed.opening import as_tables, loader_name, open_view
from rlfeed.sampling.schedule import check_count
from rlfeed.sources.files import SourceFile
from rlfeed.sources.places import Place
from rlfeed.store.fetch import Fetcher
from rlfeed.store.folder import Folder
from rlfeed.store.manifest import MANIFEST_NAME, FileEntry
from rlfeed.store.store import Store
from rlfeed.store.upkeep import Collected, collect, damaged_files
from rlfeed.store.view import View

WEEK = 7 * 24 * 3600.0
PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class Summary:
    """A store after a run of `shard`. `removed_files` are sources that are gone, whose episodes it keeps."""

    store: str
    version: int
    committed: bool
    episodes: int
    steps: int
    bytes: int
    shards: list[dict[str, int]]
    new_files: int = 0
    changed_files: int = 0
    removed_files: list[str] = field(default_factory=list)
    skipped: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0


def shard(
    source: Any,
    out: PathLike,
    shards: int | None = None,
    *,
    compress: bool | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Summary:
    """Read `source` into the store in `out`. If that exists, only new and changed files are read."""
    started, config = time.perf_counter(), make_config(source, **settings)
    builder = _builder(config, out, shards, compress)
    builder.progress = progress
    found = survey(config) if config.paths else None
    if found is not None and found.store is None:
        builder.from_files(*data_files(found, config, required=not builder.folder.versions()))
    else:
        versions = builder.folder.versions()
        is_itself = found is not None and found.store == builder.folder.place
        if versions and (is_itself or builder.folder.manifest(versions[-1]).recipe is not None):
            raise ConfigError(
                f"{builder.folder.place.name} holds a store that this would replace. Choose another folder."
            )
        if found is None:
            builder.from_loaded(as_tables(find_loader(config)()), loader_name(config))
        else:
            builder.from_view(open_view(config))
    return _summary(builder, started)


def watch(
    source: Any,
    out: PathLike,
    shards: int | None = None,
    *,
    compress: bool | None = None,
    interval: float = 5.0,
    settle: float = 10.0,
    stop: threading.Event | None = None,
    **settings: Any,
) -> Iterator[Summary | Error]:
    """Run `shard` every `interval` seconds until `stop` is set. Yields each commit, and each error survived.

    A file is read once it has not changed for `settle` seconds. A bad one is reported once, and left out
    until it changes. Raises ConfigError for settings that can never work.
    """
    config, stop = make_config(source, **settings), stop or threading.Event()
    if not config.paths:
        raise ConfigError("Only paths can be watched, not a loader function.")
    _builder(config, out, shards, compress).folder.prepare()
    watcher = _Watcher(config, settle, lambda: _builder(config, out, shards, compress))
    while not stop.is_set():
        yield from watcher.round(stop)
        stop.wait(interval)


class _Watcher:
    def __init__(self, config: Config, settle: float, builder: Callable[[], Builder]) -> None:
        self._config, self._settle, self._builder = config, settle, builder
        self._seen: dict[tuple[str, int, str], float] = {}
        self._bad: set[tuple[str, int, str]] = set()
        self._done: object = None
        self._reported: set[str] = set()

    def round(self, stop: threading.Event) -> Iterator[Summary | Error]:
        errors: list[Error] = []
        try:
            found = survey(self._config, errors.append)
            if found.store is not None:
                raise ConfigError(f"{found.store.name} is a store. Watch the folder that recordings arrive in.")
            files, notes = data_files(self._settled(found, errors.append), self._config, False, errors.append)
            yield from self._ingest(files, notes, [f for entry in found.listings for f in entry.files], stop)
        except (StorageError, MissingPathError, DataError) as error:
            if isinstance(error, StoreError):
                raise
            errors.append(error)
        yield from (error for error in errors if str(error) not in self._reported)
        self._reported = set(map(str, errors))

    def _settled(self, found: Survey, report: Report) -> Survey:
        now = time.monotonic()
        states = [(file.name, file.size, file.stamp) for listing in found.listings for file in listing.files]
        self._seen = {state: self._seen.get(state, now) for state in states}
        self._bad &= self._seen.keys()

        def is_ready(file: SourceFile) -> bool:
            if file.place.is_local and not os.access(file.place.path, os.R_OK):
                report(DataError("may not be read by this user", file.name))
                return False
            state = file.name, file.size, file.stamp
            return now - self._seen[state] >= self._settle and state not in self._bad

        return replace(
            found, listings=[replace(own, files=list(filter(is_ready, own.files))) for own in found.listings]
        )

    def _ingest(
        self, files: list[DataFile], notes: set[str], present: list[SourceFile], stop: threading.Event
    ) -> Iterator[Summary | Error]:
        names = {file.name for file in present}
        # With no file ready, a removal must still be recorded: its name may be used again.
        while (files, names) != self._done and not stop.is_set():
            started, builder, ready = time.perf_counter(), self._builder(), {data.file.name for data in files}
            if not files and not builder.folder.versions():
                return
            builder.waiting = {file.name: (file.size, file.stamp) for file in present if file.name not in ready}
            builder.keeps_work = True
            try:
                _build_despite_a_signal(builder, files, notes, stop)
            except DataError as error:
                fresh = [data.file for data in builder.changes.to_read]
                bad = next((file for file in fresh if file.name == error.file), fresh[-1] if fresh else None)
                if bad is None or isinstance(error, StoreError):
                    raise
                self._bad.add((bad.name, bad.size, bad.stamp))
                files = [data for data in files if data.file != bad]
                yield error
            else:
                self._done = files, names
                if builder.committed:
                    yield _summary(builder, started)


def _build_despite_a_signal(builder: Builder, files: list[DataFile], notes: set[str], stop: threading.Event) -> None:
    """A signal to the whole process group ends the workers too, so their work is taken up once more."""
    try:
        builder.from_files(files, notes)
    except StorageError:
        if not stop.is_set():
            raise
        builder.from_files(files, notes)


def verify(store: PathLike, **settings: Any) -> list[StoreError]:
    """Check every file of every version, or of the one that is named. Returns an error for each damaged file."""
    config = make_config(store, **settings)
    folder, version = _find_store(config)
    problems: dict[str, StoreError] = {}
    files: dict[str, FileEntry] = {}
    for number in [version] if version else folder.versions():
        try:
            files |= {file.path: file for file in folder.manifest(number).files}
        except StoreError as error:
            problems[str(error.file)] = error
    problems |= {str(error.file): error for error in damaged_files(Fetcher(folder, config.cache), list(files.values()))}
    if not problems:
        try:
            _ = Store.open(folder, config.cache, version).episodes
        except StoreError as error:
            return [error]
    return list(problems.values())


def gc(store: PathLike, keep: float = WEEK, dry_run: bool = False, **settings: Any) -> Collected:
    """Remove abandoned files, and the versions superseded more than `keep` seconds ago."""
    config = make_config(store, **settings)
    folder = Folder(Place.of(store, config.storage_options))
    # A first run that was killed leaves files, and no version.
    if MANIFEST_NAME.fullmatch(os.path.basename(store)) or folder.versions() or not folder.own_files():
        folder = _find_store(config)[0]
    if not dry_run:
        folder.prepare()  # a copy may lack the empty folders
    return collect(folder, keep, dry_run)


def _find_store(config: Config) -> tuple[Folder, int | None]:
    found = survey(config)
    if found.store is None:
        inside = f" It holds these: {', '.join(found.stores)}" if found.stores else ""
        raise StoreError(f"is not a store.{inside}", found.listings[0].path)
    return Folder(found.store), found.version


def _builder(config: Config, out: PathLike, shards: int | None, compress: bool | None) -> Builder:
    if shards is not None:
        check_count("shards", shards)
    return Builder(Folder(Place.of(out, config.storage_options)), config, choose_runner(config), shards, compress)


def _summary(builder: Builder, started: float) -> Summary:
    view = View.whole(Store.open(builder.folder, builder.config.cache))
    manifest = view.store.manifest
    return Summary(
        store=view.store.name,
        version=manifest.version,
        committed=builder.committed,
        episodes=len(view),
        steps=view.num_steps,
        bytes=sum(file.size for file in manifest.files),
        shards=[part.extent() for part in view.shards(manifest.shards or 1)],
        new_files=len(builder.changes.new),
        changed_files=len(builder.changes.changed),
        removed_files=[source.name for source in manifest.sources if source.removed],
        skipped=Episodes(view).skipped,
        notes=manifest.notes,
        seconds=time.perf_counter() - started,
    )
