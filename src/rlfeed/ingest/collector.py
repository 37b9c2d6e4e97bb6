"""Takes fragments as they are decoded, and hands runs of steps to a segment writer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rlfeed.batch import Array
from rlfeed.config import Config
from rlfeed.dtypes import blanks, concatenate
from rlfeed.errors import DataError
from rlfeed.formats.base import FRAGMENT_BYTES, Fragment, Reading
from rlfeed.formats.episode_rows import doubt, unfold
from rlfeed.formats.roles import add_source_names, find_roles
from rlfeed.ingest.rows import assign_roles
from rlfeed.ingest.runs import Origins, make_piece
from rlfeed.store.segments import SegmentWriter, signature

_MOST_FRAGMENTS = 2048


@dataclass
class _Stretch:
    """Fragments of one policy with the same columns. Small ones are joined, since each step below has a fixed cost."""

    kind: Any
    fragments: list[Fragment] = field(default_factory=list)
    sources: list[int] = field(default_factory=list)
    nbytes: int = 0


class Collector:
    def __init__(self, writer: SegmentWriter, config: Config, readings: Sequence[Reading]) -> None:
        """A fragment's source is the place of its file's reading in `readings`."""
        self._writer, self._config, self._readings = writer, config, readings
        self._stretches: dict[str, _Stretch] = {}
        self._last: Fragment | None = None
        self._position = 0
        self.policies: set[str] = set()
        self.source_names: dict[str, str] = {}

    def add(self, fragment: Fragment, source: int) -> None:
        self.policies.add(fragment.policy)
        if not len(fragment.records) or self._config.policy not in (None, fragment.policy):
            return
        if self._config.record_is == "episode" and not fragment.declared:
            for episode in unfold(fragment, self._readings[source]):
                self.add(episode, source)
            return
        fragment = self._last = self._completed(fragment)
        kind = (fragment.declared, signature(fragment.columns))
        if fragment.policy in self._stretches and self._stretches[fragment.policy].kind != kind:
            self._flush(fragment.policy)
        stretch = self._stretches.setdefault(fragment.policy, _Stretch(kind))
        stretch.fragments.append(fragment)
        stretch.sources.append(source)
        stretch.nbytes += fragment.nbytes
        if stretch.nbytes >= FRAGMENT_BYTES // 4 or len(stretch.fragments) >= _MOST_FRAGMENTS:
            self._flush(fragment.policy)

    def finish(self) -> None:
        for policy in list(self._stretches):
            self._flush(policy)

    def _completed(self, fragment: Fragment) -> Fragment:
        """A closing row that was decoded alone lacks the columns that it leaves empty."""
        last = self._last
        if not (
            last and fragment.tabular and len(fragment.records) == 1 and fragment.columns.keys() < last.columns.keys()
        ):
            return fragment
        try:
            if "actions" in find_roles((str(key[0]) for key in fragment.columns), self._config):
                return fragment
        except DataError:
            pass
        absent = {k: blanks((1, *v.shape[1:]), v.dtype) for k, v in last.columns.items() if k not in fragment.columns}
        missing = fragment.missing | {key: np.ones(1, bool) for key in absent}
        return replace(fragment, columns=fragment.columns | absent, missing=missing)

    def _flush(self, policy: str) -> None:
        stretch = self._stretches.pop(policy)
        fragment = _join(stretch.fragments)
        records = fragment.records
        sources = np.repeat(np.array(stretch.sources, np.int32), [len(part.records) for part in stretch.fragments])
        reading = self._readings[sources[0]]
        if cause := doubt(fragment, self._config):  # a question, which `on_error` must not skip
            raise DataError(cause, reading.name, int(records[0]), reading.unit)
        try:
            rows = assign_roles(fragment, self._config)
        except DataError as error:
            self._refuse(sources, records, np.arange(len(records)), lambda _, cause=error.cause: cause)
            return
        add_source_names(self.source_names, rows.source_names, reading.name)
        refused = [self._refuse(sources, records, np.flatnonzero(bad), tell) for bad, tell in rows.faults if bad.any()]
        keep = np.flatnonzero(~np.any(refused, axis=0)) if refused else None
        positions = np.arange(self._position, self._position + len(records))
        self._position += len(records)
        if keep is None or len(keep):
            origins = Origins(sources, records, positions, self._barriers(sources, records, stretch.sources))
            self._writer.add(make_piece(rows, origins, keep, policy))

    def _refuse(self, sources: Array, records: Array, bad: Array, tell: Any) -> Array:
        """Refuse the records that hold the `bad` rows. Returns a mask of all their rows."""
        keys = sources.astype(np.int64) << 40 | records
        for row in bad[np.unique(keys[bad], return_index=True)[1]]:
            self._readings[sources[row]].refuse(records[row], tell(row))
        return np.isin(keys, keys[bad])

    def _barriers(self, sources: Array, records: Array, distinct: list[int]) -> Array:
        """Changes at each file's end and at each skipped record."""
        skipped = [s << 40 | record for s in set(distinct) for record, _ in self._readings[s].skipped]
        if not skipped:
            return sources
        barriers: Array = sources + np.searchsorted(np.sort(skipped), sources.astype(np.int64) << 40 | records)
        return barriers


def _join(fragments: list[Fragment]) -> Fragment:
    if len(fragments) == 1:
        return fragments[0]
    columns = {key: concatenate([part.columns[key] for part in fragments]) for key in fragments[0].columns}
    missing = {
        key: np.concatenate([part.missing.get(key, np.zeros(len(part.records), bool)) for part in fragments])
        for key in {key for part in fragments for key in part.missing}
    }
    return replace(
        fragments[0], columns=columns, missing=missing, records=np.concatenate([f.records for f in fragments])
    )
