"""The next version of a store while it is being put together."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlfeed import arrow
from rlfeed.batch import Array
from rlfeed.config import Config
from rlfeed.errors import ConfigError, DataError, StorageError, place, suggestion
from rlfeed.formats.roles import add_source_names
from rlfeed.ingest import stitch
from rlfeed.ingest.copies import recognise
from rlfeed.ingest.repack import without_unused
from rlfeed.ingest.tasks import Outcome
from rlfeed.sources.listing import natural_key
from rlfeed.store.fetch import Fetcher
from rlfeed.store.folder import Folder
from rlfeed.store.index import EpisodeTable, Runs, offsets
from rlfeed.store.manifest import FileEntry, Layout, Manifest, SegmentEntry, Skipped, SourceEntry, manifest_name
from rlfeed.store.schema import disagreement, merge
from rlfeed.store.store import Store


@dataclass
class Draft:
    sources: list[SourceEntry]
    segments: list[SegmentEntry] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    action_bounds: dict[str, Any] = field(default_factory=dict)
    source_names: dict[str, str] = field(default_factory=dict)
    parts: list[Runs] = field(default_factory=list)
    policies: set[str] = field(default_factory=set)
    gone: set[int] = field(default_factory=set)
    """Sources whose stored steps are no longer under their names: removed, or waiting to be read again."""
    copies: dict[int, int] = field(default_factory=dict)
    _records_read: dict[int, int] = field(default_factory=dict)

    @classmethod
    def following(cls, store: Store, sources: list[SourceEntry], reread: Sequence[int]) -> Draft:
        """All that `store` holds, but for what came from the sources that are `reread`."""
        manifest, dropped = store.manifest, set(reread)
        runs = _without_sources(store.runs, reread)
        skipped = [entry for entry in manifest.skipped if entry.source not in dropped]
        facts = set(manifest.notes), dict(manifest.action_bounds), dict(manifest.source_names)
        return cls(sources, list(manifest.segments), skipped, *facts, [runs])

    def add(self, outcome: Outcome, numbers: dict[str, int]) -> None:
        """Take in the next task's outcome, or raise its error. `numbers` gives each source by its name."""
        sources = [numbers[file.name] for file in outcome.report.files]
        # A task that starts inside a text file can't know how many lines came before.
        before = np.array([self._records_read.get(source, 0) for source in sources], np.int64)
        if (error := outcome.error) is not None:
            if error.record is not None:
                error.record += self._records_read.get(numbers.get(error.file or "", -1), 0)
            raise error
        for source, earlier, file in zip(sources, before.tolist(), outcome.report.files, strict=True):
            self._records_read[source] = earlier + file.own_records
            self.sources[source] = self.sources[source].model_copy(update={"unit": file.unit})
            causes = dict(reversed(file.skipped))
            self.skipped += (Skipped(source=source, record=earlier + r, cause=causes[r]) for r in sorted(causes))
            self.notes |= file.notes
            self.action_bounds |= file.action_bounds
        self.policies |= outcome.report.policies
        add_source_names(self.source_names, outcome.report.source_names, self.sources[sources[0]].name)
        if (runs := outcome.runs) is not None:
            shift = before[runs["source"]]
            self.parts.append(
                runs.replace(
                    source=np.array(sources)[runs["source"]],
                    segment=runs["segment"] + len(self.segments),
                    position=runs["position"] + (len(self.parts) << 32),
                    record=runs["record"] + shift,
                    last_record=runs["last_record"] + shift,
                )
            )
            self.segments += outcome.report.segments

    def stitch(self, config: Config, earlier: Store | None) -> tuple[Runs, EpisodeTable]:
        """Episodes that `earlier` had keep their order, and new ones follow."""
        if not sum(map(len, self.parts)):
            raise self._no_data(config)
        if earlier is not None:
            self._settle_copies(earlier.fetcher)
        runs, self.segments = without_unused(Runs.concat(self.parts), self.segments)
        ranks = np.empty(len(self.sources), np.int64)
        keys = [(source.rank, natural_key(source.name)) for source in self.sources]
        ranks[sorted(range(len(keys)), key=keys.__getitem__)] = np.arange(len(keys))
        files = ranks[runs["source"]]
        self._check_layouts(runs, files, config)
        policies = np.unique([segment.layout.policy for segment in self.segments], return_inverse=True)[1]
        skips = np.sort(np.array([ranks[entry.source] << 40 | entry.record for entry in self.skipped], np.int64))
        try:
            order, counts = stitch.stitch(
                runs, stitch.Context(files, policies[runs["segment"]], skips, config.id_scope)
            )
        except stitch.UndecidedError as error:
            cause = error.cause
            if error.other is not None:
                cause = f"episode id {runs['id'][error.run]} is also in {self._place(runs, error.other)}, {cause}"
            raise self._error(cause, runs, error.run) from None
        if earlier is not None:
            order, counts = stitch.reorder(order, counts, self._earlier_numbers(earlier, runs, order, counts))
        runs = runs.take(order) if earlier is None else self._forget_empty_sources(runs.take(order))
        return runs, stitch.summarise(runs, counts, files[order])

    def commit(self, folder: Folder, runs: Runs, episodes: EpisodeTable, version: int, **fields: Any) -> bool:
        """False if another writer made this version first."""

        def write(table: Runs | EpisodeTable) -> FileEntry:
            return folder.create("index", lambda stream: arrow.write_table(stream, table.to_arrow()))

        manifest = Manifest(
            version=version,
            created=time.time(),
            own_clock=stitch.has_own_clock(runs, episodes),
            segments=self.segments,
            sources=self.sources,
            skipped=self.skipped,
            notes=sorted(self.notes),
            action_bounds=self.action_bounds,
            source_names=self.source_names,
            runs=write(runs),
            episodes=write(episodes),
            **fields,
        )
        if lost := {segment.path for segment in self.segments} - set(folder.names("segments")):
            raise StorageError(f"{(folder.place / min(lost)).name} vanished before the commit. Run again.")
        return folder.put(manifest_name(version), manifest.to_bytes(), only_if_absent=True)

    def _settle_copies(self, fetcher: Fetcher) -> None:
        """A copy of a removed file takes over its stored runs. One that has grown or is stored replaces them."""
        if not self.gone:
            return
        stored = self.parts[0]
        read = Runs.concat(self.parts[1:]) if len(self.parts) > 1 else stored.take(np.zeros(0, int))
        self.copies, outgrown = recognise(
            self.sources, self.gone, stored, read, lambda n: fetcher.segments([self.segments[n]])[0]
        )
        for copy, original in self.copies.items():
            self.sources[original], self.sources[copy] = self.sources[copy], self.sources[original]
        self.parts = [_without_sources(stored, outgrown), _without_sources(read, list(self.copies))]
        replaced = {*self.copies, *outgrown}
        self.skipped = [entry for entry in self.skipped if entry.source not in replaced]

    def _forget_empty_sources(self, runs: Runs) -> Runs:
        """A removed file that nothing is left of would be listed for ever."""
        kept = np.array([not source.removed for source in self.sources])
        kept[runs["source"]] = kept[[entry.source for entry in self.skipped]] = True
        numbers = np.cumsum(kept) - 1
        self.sources = [self.sources[number] for number in np.flatnonzero(kept)]
        self.skipped = [entry.model_copy(update={"source": int(numbers[entry.source])}) for entry in self.skipped]
        return runs.replace(source=numbers[runs["source"]])

    def _earlier_numbers(self, earlier: Store, runs: Runs, order: Array, counts: Array) -> Array:
        old, episodes = earlier.runs, earlier.episodes
        kept = np.isin(old["source"], self.parts[0]["source"])
        numbers = np.full(len(runs), stitch.NEW)
        numbers[: kept.sum()] = np.repeat(np.arange(len(episodes)), episodes["runs"])[kept]
        starts = offsets(counts)[:-1]
        found: Array = np.minimum.reduceat(numbers[order], starts)
        # An episode of a file that was read again is known by where and how it starts.
        reread = np.flatnonzero(~kept[episodes["first_run"]])
        known = dict(zip(_openings(old, episodes["first_run"][reread[::-1]]), reread[::-1].tolist(), strict=True))
        fresh = np.flatnonzero(order[starts] >= kept.sum()) if known else np.zeros(0, int)
        again = np.array(
            [known.get(opening, stitch.NEW) for opening in _openings(runs, order[starts[fresh]])], np.int64
        )
        found[fresh] = np.minimum(found[fresh], again)
        return found

    def _check_layouts(self, runs: Runs, files: Array, config: Config) -> None:
        """Runs from earlier versions come first, so that the fault is laid on a new file."""
        is_new = np.arange(len(runs)) >= (len(self.parts[0]) if len(self.parts) > 1 else 0)
        layouts = list(dict.fromkeys(segment.layout for segment in self.segments))
        names = {
            name for layout in layouts for leaf in layout.leaves for name in (leaf.key[0], "/".join(map(str, leaf.key)))
        }
        mapped = {
            name for spec in config.columns.values() for name in ([spec] if isinstance(spec, str) else spec or ())
        }
        for name in config.dtypes.keys() - names - mapped - {"new_obs"}:
            raise ConfigError(
                f"`dtypes` names {name!r}, which is no stored column. {suggestion(name, map(str, names))}"
            )
        if len(layouts) == 1:
            return
        order = np.lexsort((runs["record"], files, is_new))
        seen: dict[Layout, int] = {}
        for run in order[np.sort(np.unique(runs["segment"][order], return_index=True)[1])]:
            layout = self.segments[runs["segment"][run]].layout
            for other, other_run in seen.items() if layout not in seen else ():
                if other.policy == layout.policy and (differing := disagreement(layout, other)):
                    name, here, there = differing
                    raise self._error(
                        f"column {name!r} is {here}, but {there} in {self._place(runs, other_run)}", runs, run
                    )
            seen.setdefault(layout, run)
        for policy in {layout.policy for layout in layouts}:
            try:
                merge(layout for layout in layouts if layout.policy == policy)
            except DataError as error:
                raise self._error(error.cause, runs, max(seen.values())) from None

    def _no_data(self, config: Config) -> DataError | ConfigError:
        if config.policy and self.policies and config.policy not in self.policies:
            return ConfigError(
                f"There is no policy {config.policy!r}. {suggestion(config.policy, sorted(self.policies))}"
            )
        others = f" (nor do the {len(self.sources) - 1} other files)" if len(self.sources) > 1 else ""
        reason = (
            f" All {len(self.skipped)} records were skipped, the first because it {self.skipped[0].cause}"
            if self.skipped
            else ""
        )
        return DataError(f"is empty: it holds no steps{others}.{reason}", self.sources[0].name)

    def _place(self, runs: Runs, run: int) -> str:
        source = self.sources[runs["source"][run]]
        return place(source.name, int(runs["record"][run]), source.unit)

    def _error(self, cause: str, runs: Runs, run: int) -> DataError:
        source = self.sources[runs["source"][run]]
        return DataError(cause, source.name, int(runs["record"][run]), source.unit)


def _without_sources(runs: Runs, sources: Sequence[int]) -> Runs:
    return runs.take(np.flatnonzero(~np.isin(runs["source"], sources)))


def _openings(runs: Runs, rows: Array) -> list[tuple[int, int]]:
    return list(zip(*(runs[name][rows].tolist() for name in ("record", "first_obs")), strict=True))
