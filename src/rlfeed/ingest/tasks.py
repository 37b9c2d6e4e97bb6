"""A task reads some splits and writes segments. Only its small outcome goes back to the driver."""

from __future__ import annotations

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace

import orjson
import pyarrow as pa
import pydantic

from rlfeed import arrow
from rlfeed.config import Config
from rlfeed.errors import DataError, MissingPathError
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.registry import get_format
from rlfeed.ingest.collector import Collector
from rlfeed.meters import Ahead, Meter, sampling
from rlfeed.sources.files import SourceFile
from rlfeed.sources.lines import OVERHANG_BYTES
from rlfeed.sources.places import CONNECTIONS
from rlfeed.store.folder import Folder
from rlfeed.store.index import Runs
from rlfeed.store.manifest import SegmentEntry, digest
from rlfeed.store.segments import SegmentWriter

_FILE_COST = 32 * 2**10
"""Opening a file takes about as long as decoding this many bytes."""
_LEAST_TASK_BYTES = 2**20
_USUAL_TASK_BYTES = 32 * 2**20
_MOST_TASK_BYTES = 256 * 2**20
_RANGE_BYTES = 8 * 2**20


class FileReport(pydantic.BaseModel):
    """What a task has to say of one file. See `Reading` for the fields."""

    name: str
    unit: str
    own_records: int
    skipped: list[tuple[int, str]]
    notes: set[str]
    action_bounds: dict[str, tuple[list[float | None], list[float | None]]]


class Report(pydantic.BaseModel):
    segments: list[SegmentEntry] = []
    files: list[FileReport] = []
    policies: set[str] = set()
    source_names: dict[str, str] = {}


@dataclass
class Outcome:
    """The `source` of each run is its file's place in `report.files`."""

    report: Report
    runs: Runs | None = None
    error: DataError | None = None
    meters: dict[str, Meter] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    splits: list[tuple[str, Split]]
    """Each with the name of its format."""
    config: Config
    folder: Folder
    compress: bool = False
    profile: bool = False

    @property
    def size(self) -> int:
        return sum(split.size for _, split in self.splits)

    @property
    def journal(self) -> str:
        """Where the outcome is kept, so that a killed run need not do this task again."""
        splits = [(kind, s.file.name, s.file.size, s.file.stamp, s.part, s.parts) for kind, s in self.splits]
        return f"work/{digest(orjson.dumps([splits, self.config.recipe, self.compress]))}.arrow"

    def __call__(self) -> Outcome:
        _prepare(list({split.file: kind for kind, split in self.splits}.items()))
        meters = {"fetch": Meter(CONNECTIONS, capacity=CONNECTIONS)}
        with ExitStack() as stack:
            queues = []
            splits: Iterable[tuple[str, Split]] = self.splits
            if any(not split.file.place.is_local for _, split in self.splits):
                splits = ahead = Ahead(lambda item: _fetch(*item, meters["fetch"]), splits, CONNECTIONS, CONNECTIONS)
                stack.callback(ahead.close)
                queues.append((meters["fetch"], ahead.size))
            else:
                del meters["fetch"]
            parts = ((s.file.name, s.size, lambda r, k=kind, s=s: get_format(k).read(s, r)) for kind, s in splits)
            outcome = write_runs(parts, self.config, self.folder, self.compress, queues if self.profile else None)
        outcome.meters = meters | outcome.meters
        if outcome.error is None and outcome.runs is not None and self.folder.durable:
            table = outcome.runs.to_arrow().replace_schema_metadata({"report": outcome.report.model_dump_json()})
            sink = pa.BufferOutputStream()
            arrow.write_table(sink, table)
            self.folder.put(self.journal, sink.getvalue().to_pybytes())
        return outcome

    def recall(self, present: set[str]) -> Outcome | None:
        """The outcome of an earlier run of this task, if its files are among those `present`."""
        if self.journal not in present:
            return None
        try:
            batch = arrow.read_batch(pa.py_buffer((self.folder.place / self.journal).read()))
            outcome = Outcome(Report.model_validate_json(batch.schema.metadata[b"report"]), Runs.from_arrow(batch))
        except (MissingPathError, ValueError, KeyError, pa.ArrowException):
            return None
        return outcome if all(segment.path in present for segment in outcome.report.segments) else None


def plan_tasks(files: Sequence[tuple[SourceFile, str]], workers: int, model: Task) -> list[Task]:
    """Tasks of about equal size that read the files in order."""
    _prepare(files)
    total = sum(file.size + _FILE_COST for file, _ in files)
    if model.config.parallelism:
        count, total = model.config.parallelism, sum(file.size for file, _ in files)
    else:
        rounds = min(4, math.ceil(total / workers / _USUAL_TASK_BYTES))
        count = min(workers * rounds, math.ceil(total / _LEAST_TASK_BYTES))
    count = max(count, math.ceil(total / _MOST_TASK_BYTES))
    task_bytes, done = math.ceil(total / count), 0
    groups: list[list[tuple[str, Split]]] = [[] for _ in range(count)]
    for file, name in files:
        kind = get_format(name)
        split_bytes = task_bytes
        if (
            kind.reads_ranges
            and (count > 1 or not file.place.is_local)
            and file.size > min(task_bytes // 2, 2 * _RANGE_BYTES)
        ):
            split_bytes = min(_RANGE_BYTES, math.ceil(task_bytes / 4))  # even tasks, and ranges to fetch side by side
        for split in kind.plan([file], split_bytes):
            cost = split.size + (0 if model.config.parallelism else _FILE_COST // split.parts)
            groups[min(count - 1, (done + cost // 2) // task_bytes)].append((name, split))
            done += cost
    return [replace(model, splits=group) for group in groups if group]


def write_runs(
    parts: Iterable[tuple[str, int, Callable[[Reading], Iterable[Fragment]]]],
    config: Config,
    folder: Folder,
    compress: bool = False,
    queues: list[tuple[Meter, Callable[[], int]]] | None = None,
) -> Outcome:
    """Each part is a file's name, a size in bytes and how to decode it. With `queues`, queues are sampled."""
    meters = {"decode": Meter(), "group": Meter(capacity=1), "write": Meter()}
    readings: list[Reading] = []
    outcome = Outcome(Report(), meters=meters)
    with SegmentWriter(folder, compress, meters["write"]) as writer, _rare_collections():
        collector = Collector(writer, config, readings)
        with sampling([] if queues is None else [*queues, (meters["group"], writer.backlog)]):
            try:
                for name, size, decode in parts:
                    if not readings or readings[-1].name != name:
                        readings.append(Reading(config, name))
                    meters["decode"].count(0, size)
                    _collect(decode, readings[-1], len(readings) - 1, collector, meters)
                with meters["group"].timing():
                    collector.finish()
                outcome.report.segments, outcome.runs = writer.finish()
            except DataError as error:
                error.file = error.file or (readings[-1].name if readings else None)
                outcome.error = error
            except RecursionError:
                outcome.error = DataError("holds values that are nested too deeply", readings[-1].name)
    outcome.report.files = [FileReport.model_validate(reading, from_attributes=True) for reading in readings]
    outcome.report.policies, outcome.report.source_names = collector.policies, collector.source_names
    return outcome


def _collect(
    decode: Callable[[Reading], Iterable[Fragment]],
    reading: Reading,
    source: int,
    collector: Collector,
    meters: dict[str, Meter],
) -> None:
    with meters["decode"].timing():
        fragments = iter(decode(reading))
    while True:
        with meters["decode"].timing():
            fragment = next(fragments, None)
        if fragment is None:
            return
        with meters["group"].timing():
            collector.add(fragment, source)
        meters["decode"].count(len(fragment.records), 0)
        meters["group"].count(len(fragment.records), fragment.nbytes)


def _prepare(files: Sequence[tuple[SourceFile, str]]) -> None:
    for name in {name for _, name in files}:
        get_format(name).prepare([file for file, kind in files if kind == name])


def _fetch(kind: str, split: Split, meter: Meter) -> tuple[str, Split]:
    if split.parts > 1 and not get_format(kind).reads_ranges:
        return kind, split
    span = split.share(split.file.size)
    with meter.timing():
        file = split.file.prefetch(max(0, span.start - 1), min(span.stop + OVERHANG_BYTES, split.file.size))
    meter.count(1, len(span))
    return kind, replace(split, file=file)


@contextmanager
def _rare_collections() -> Iterator[None]:
    """Parsed JSON is many containers and no cycles. Searching it for cycles would double the time."""
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], 200_000), *before[1:])
    try:
        yield
    finally:
        gc.set_threshold(*before)
