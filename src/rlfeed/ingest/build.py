"""Makes the next version of a store: from files, from a loader's result, or from a view."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlfeed.config import Config
from rlfeed.errors import ConfigError, DataError, StorageError
from rlfeed.formats.loaders import loaded_fragments
from rlfeed.ingest import repack
from rlfeed.ingest.draft import Draft
from rlfeed.ingest.runners import Runner
from rlfeed.ingest.survey import Changes, DataFile, compare
from rlfeed.ingest.tasks import Task, plan_tasks, write_runs
from rlfeed.meters import Meter, Progress
from rlfeed.sources.places import Place
from rlfeed.store.fetch import Fetcher
from rlfeed.store.folder import Folder
from rlfeed.store.index import EpisodeTable, Runs, offsets
from rlfeed.store.leases import Lease
from rlfeed.store.manifest import SourceEntry
from rlfeed.store.store import Store
from rlfeed.store.upkeep import collect
from rlfeed.store.view import View

_TRIES = 5


@dataclass
class Builder:
    """Writes into `folder`. After a build, `changes` and `meters` say what it did."""

    folder: Folder
    config: Config
    runner: Runner
    shards: int | None = None
    compress: bool | None = None
    """None follows the store's last version."""
    progress: Progress | None = None
    profile: bool = False
    waiting: Mapping[str, tuple[int, str]] = field(default_factory=dict)
    """Files that exist but are not to be read yet, with their sizes and stamps."""
    keeps_work: bool = False
    """Whether bad data leaves finished tasks' files, for a next try without the bad file."""
    changes: Changes = field(default_factory=lambda: Changes([]))
    meters: dict[str, Meter] = field(default_factory=dict)
    committed: bool = False
    _litter: set[str] = field(default_factory=set)

    def from_files(self, files: list[DataFile], notes: set[str]) -> None:
        """Reads only the files that the store has not read as they are now."""
        with self._writing() as lease:
            for attempt in range(_TRIES):
                if self._append(files, notes, lease):
                    return
                time.sleep(random.SystemRandom().uniform(0, 0.1 * 2**attempt))
            raise StorageError(f"Other writers committed to {self.folder.place.name} first, {_TRIES} times. Run again.")

    def from_loaded(self, loaded: Any, name: str) -> None:
        with self._writing() as lease:
            draft = Draft([SourceEntry(name=name, size=0, stamp="", rank=0)])
            parts = [(name, 0, lambda reading: loaded_fragments(loaded, reading))]
            outcome = write_runs(parts, self.config, self.folder, bool(self.compress), [] if self.profile else None)
            self.meters = outcome.meters
            draft.add(outcome, {name: 0})
            runs, episodes = self._stitch(draft, None)
            moving = repack.straddling(runs, repack.shard_of_runs(episodes, self.shards), len(draft.segments))
            self._replace(draft, self._repack(draft, runs, episodes, moving, lease), episodes)

    def from_view(self, view: View) -> None:
        """`view` holds whole episodes."""
        store = view.store
        with self._writing() as lease:
            draft = Draft.following(store, list(store.manifest.sources), [])
            runs, episodes = store.runs.take(store.episodes.runs_of(view.numbers)), store.episodes.take(view.numbers)
            episodes = episodes.replace(first_run=offsets(episodes["runs"])[:-1])
            moving = np.ones(len(draft.segments), bool)
            self._replace(draft, self._repack(draft, runs, episodes, moving, lease, store.fetcher), episodes)

    @contextmanager
    def _writing(self) -> Iterator[Lease]:
        self.folder.prepare()
        try:
            with Lease(self.folder, "writer") as lease:
                yield lease
                # A writer that is still running may have taken up our journals, and the segments in them.
                if self._litter and not lease.others():
                    self.folder.delete(sorted(self._litter))
        except (DataError, ConfigError):
            # Other failures leave their work, for the next run to go on from.
            if not self.keeps_work:
                collect(self.folder, math.inf)
            raise

    def _append(self, files: list[DataFile], notes: set[str], lease: Lease) -> bool:
        earlier = Store.open(self.folder, self.config.cache) if self.folder.versions() else None
        known = earlier.manifest if earlier else None
        if known and known.recipe != self.config.recipe:
            made = "was saved from a view or a loader" if known.recipe is None else f"was read with {known.recipe}"
            raise ConfigError(
                f"The store in {self.folder.place.name} {made}, so files read with {self.config.recipe} "
                "can't be added to it. Choose another folder."
            )
        changes = self.changes = compare(known.sources if known else [], files, self.waiting.keys())
        realign = self.shards is not None and (known is None or self.shards != known.shards)
        if known and changes.sources == known.sources and not realign:
            return True
        if known:
            self.shards = self.shards or known.shards
            self.compress = known.segments[-1].compressed if self.compress is None else self.compress
        draft = Draft.following(earlier, changes.sources, changes.changed) if earlier else Draft(changes.sources)
        draft.notes |= notes
        draft.gone = {
            number
            for number, source in enumerate(draft.sources)
            if source.removed or self.waiting.get(source.name, state := (source.size, source.stamp)) != state
        }
        self._read(draft, changes.to_read, lease)
        runs, episodes = self._stitch(draft, earlier)
        changes.new = [number for number in changes.new if number not in draft.copies]
        moving = repack.wasteful(runs, draft.segments) if known else np.zeros(len(draft.segments), bool)
        if realign:
            moving |= repack.straddling(runs, repack.shard_of_runs(episodes, self.shards), len(moving))
        runs = self._repack(draft, runs, episodes, moving, lease)
        return self._commit(draft, runs, episodes, known.version + 1 if known else 1, self.config.recipe)

    def _read(self, draft: Draft, files: list[DataFile], lease: Lease) -> None:
        if not files:
            return
        model = Task([], self.config, self.folder, bool(self.compress), self.profile)
        tasks = plan_tasks([(data.file, data.format) for data in files], self.runner.workers, model)
        # A collector that is running may be about to remove what a killed run left.
        can_resume = self.folder.durable and all(facts["role"] != "collector" for facts in lease.others().values())
        present = set(self.folder.names("work") + self.folder.names("segments")) if can_resume else set()
        recalled = [task.recall(present) if present else None for task in tasks]
        numbers = {source.name: number for number, source in enumerate(draft.sources) if not source.removed}
        places = [self.folder.place / lease.name, *(task.splits[0][1].file.place for task in tasks)]
        pending = [task for task, outcome in zip(tasks, recalled, strict=True) if outcome is None]
        done, total = 0, sum(task.size for task in tasks)
        with closing(self.runner.run(pending, places)) as outcomes:  # type: ignore[type-var]
            for task, outcome in zip(tasks, recalled, strict=True):
                outcome = outcome or next(outcomes)
                draft.add(outcome, numbers)
                if self.folder.durable:
                    self._litter.add(task.journal)
                self._litter |= {segment.path for segment in outcome.report.segments}
                for name, meter in outcome.meters.items():
                    meter.workers *= min(self.runner.workers, len(tasks))
                    self._meter(name).absorb(meter)
                done += task.size
                if self.progress:
                    self.progress(done, total)

    def _stitch(self, draft: Draft, earlier: Store | None) -> tuple[Runs, EpisodeTable]:
        with self._meter("stitch").timing():
            runs, episodes = draft.stitch(self.config, earlier)
        self._meter("stitch").count(len(episodes), 0)
        return runs, episodes

    def _repack(
        self, draft: Draft, runs: Runs, episodes: EpisodeTable, moving: Any, lease: Lease, source: Fetcher | None = None
    ) -> Runs:
        shards = repack.shard_of_runs(episodes, self.shards)
        if not moving.any():
            return runs
        places: list[Place] = [self.folder.place / lease.name, *([source.folder.place] if source else [])]
        source = source or Fetcher(self.folder, self.config.cache)
        with self._meter("repack").timing():
            runs, draft.segments = repack.repack(
                runs, draft.segments, moving, shards, source, self.folder, bool(self.compress), self.runner, places
            )
        return runs

    def _replace(self, draft: Draft, runs: Runs, episodes: EpisodeTable) -> None:
        if not self._commit(draft, runs, episodes, max(self.folder.versions(), default=0) + 1, None):
            raise StorageError(f"Another writer committed to {self.folder.place.name} first. Run again.")

    def _commit(self, draft: Draft, runs: Runs, episodes: EpisodeTable, version: int, recipe: Any) -> bool:
        with self._meter("commit").timing():
            self.committed = draft.commit(self.folder, runs, episodes, version, recipe=recipe, shards=self.shards)
        self._meter("commit").count(1, 0)
        # After a lost race, the winner may refer to any of our files.
        self._litter = self._litter - {segment.path for segment in draft.segments} if self.committed else set()
        return self.committed

    def _meter(self, name: str) -> Meter:
        return self.meters.setdefault(name, Meter())
