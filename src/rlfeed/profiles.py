"""A pipeline as a tree of timed stages, and the rule that names its bottleneck."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from rlfeed.errors import ConfigError, suggestion
from rlfeed.meters import Meter

_ADVICE = {
    "fetch": "fetching from the remote store. Raise `parallelism`, or run nearer the bucket",
    "decode": "decoding. Raise `parallelism` or use more cores, or list unused columns in `exclude`",
    "group": "finding episodes in decoded rows. Raise `parallelism` or use more cores",
    "write": "writing the store. Put `--out` or `cache_dir` on a faster disk, or use `--compress`",
    "gather": "gathering batches. Ask for fewer `columns`, or use `shuffle='blocks'` if the store exceeds memory",
    "trainer": "the trainer, which has data whenever it asks. No setting of rlfeed will speed it up",
}
_FEEDING = ("gather", "trainer")
_FIELDS = ("id", "kind", "workers", "seconds", "items", "bytes", "usage")


@dataclass(frozen=True)
class Queue:
    capacity: int
    mean: float
    usage: float
    """`mean / capacity`."""
    samples: list[int] | None = None


@dataclass(frozen=True)
class Stage:
    """A stage reads from its `children` and feeds its `parent`. `seconds` is summed over its workers."""

    id: int
    kind: str
    workers: int
    seconds: float
    items: int
    bytes: int
    parent: int | None = None
    children: list[int] = field(default_factory=list)
    queue: Queue | None = None

    @property
    def usage(self) -> float:
        return self.queue.usage if self.queue else 0.0


@dataclass(frozen=True)
class Profile:
    stages: list[Stage]
    seconds: float
    """Of feeding."""
    waited: float
    """Seconds of those that the trainer waited for data."""
    ingest_seconds: float | None = None

    @property
    def waiting_share(self) -> float:
        return self.waited / self.seconds if self.seconds else 0.0

    def stage(self, id: int) -> Stage:
        for stage in self.stages:
            if stage.id == id:
                return stage
        raise ConfigError(f"There is no stage {id!r}. The ids are {[stage.id for stage in self.stages]}.")

    def lookup(self, id: int) -> tuple[Stage, Stage | None, Queue | None]:
        """A stage, its parent and its output queue."""
        stage = self.stage(id)
        return stage, None if stage.parent is None else self.stage(stage.parent), stage.queue

    def query(
        self,
        where: Mapping[str, Mapping[str, Any]] | None = None,
        sort: str = "id",
        descending: bool = False,
        samples: bool = False,
    ) -> list[Stage]:
        """`where` maps "id" or "kind" to tests: {"in": [...]}, {"not_in": [...]} or {"contains": text}."""
        stages = self.stages
        for name, tests in (where or {}).items():
            _check("field", name, ("id", "kind"))
            for test, wanted in tests.items():
                _check("test", test, ("in", "not_in", "contains"))
                stages = [stage for stage in stages if _passes(getattr(stage, name), test, wanted)]
        _check("field", sort, _FIELDS)
        stages = sorted(stages, key=lambda stage: getattr(stage, sort), reverse=descending)
        return [s if samples or not s.queue else replace(s, queue=replace(s.queue, samples=None)) for s in stages]

    def bottlenecks(self, high: float = 0.8, low: float = 0.2) -> list[Stage]:
        """Stages whose inputs are all at least `high` full while their output is under `low`.

        If every queue is full it is the consumer, and if all are empty the sources. Stages with no queue
        between them work in turn, so they count as one, named by the slowest.
        """
        if not 0 <= low <= high <= 1:
            raise ConfigError(f"The thresholds must have 0 <= low <= high <= 1, not low={low} and high={high}.")
        return [stage for root in self.stages if root.parent is None for stage in self._bottlenecks(root, high, low)]

    def verdict(self, high: float = 0.8, low: float = 0.2) -> str:
        share = self.waiting_share
        waits = f"waits for data {share:.0%} of its time" if share >= 0.01 else f"hardly waits for data ({share:.1%})"
        found = [
            f"In {'feeding' if stage.kind in _FEEDING else 'ingest'}, "
            f"the bottleneck is {_ADVICE.get(stage.kind, stage.kind)}."
            for stage in reversed(self.bottlenecks(high, low))
        ]
        return " ".join([f"The trainer {waits}.", *(found or ["No single stage holds up the others."])])

    def to_dict(self, samples: bool = True) -> dict[str, Any]:
        return {"verdict": self.verdict(), "waiting_share": self.waiting_share} | asdict(
            replace(self, stages=self.query(samples=samples))
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict()))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Profile:
        try:
            saved = json.loads(Path(path).read_bytes())
            stages = [Stage(**s | {"queue": s["queue"] and Queue(**s["queue"])}) for s in saved["stages"]]
            return cls(stages, saved["seconds"], saved["waited"], saved["ingest_seconds"])
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise ConfigError(f"{path} is not a saved profile: {error!r}") from None

    def __str__(self) -> str:
        return self.verdict()

    def _group(self, head: Stage) -> tuple[list[Stage], list[Stage]]:
        """The stages that work in turn with `head`, and the queued stages that feed them."""
        members: list[Stage] = [head]
        inputs: list[Stage] = []
        for child in map(self.stage, head.children):
            own, fed = ([], [child]) if child.queue else self._group(child)
            members, inputs = members + own, inputs + fed
        return members, inputs

    def _bottlenecks(self, root: Stage, high: float, low: float) -> list[Stage]:
        groups, heads = [], [root]
        for head in heads:
            groups.append((head, *self._group(head)))
            heads += groups[-1][2]
        usages = [head.usage for head in heads[1:]]
        if usages and min(usages) >= high:
            groups = groups[:1]
        elif usages and max(usages) < low:
            groups = [group for group in groups if not group[2]]
        else:
            groups = [g for g in groups[1:] if g[2] and g[0].usage < low and all(fed.usage >= high for fed in g[2])]
        return [max(members, key=lambda stage: stage.seconds) for _, members, _ in groups]


def chain(meters: Mapping[str, Meter]) -> list[Stage]:
    """Stages that each feed the next."""
    stages, last = [], len(meters) - 1
    for id, (kind, meter) in enumerate(meters.items()):
        queue = None
        if meter.capacity and (samples := list(meter.sizes)):
            mean = sum(samples) / len(samples)
            queue = Queue(meter.capacity, mean, mean / meter.capacity, samples)
        parent, children = (id + 1 if id < last else None), ([id - 1] if id else [])
        stages.append(Stage(id, kind, meter.workers, meter.seconds, meter.items, meter.bytes, parent, children, queue))
    return stages


def feed_profile(gathering: Meter, waiting: Meter, seconds: float) -> Profile:
    trainer = Meter(seconds=max(0.0, seconds - waiting.seconds), items=waiting.items)
    return Profile(chain({"gather": gathering, "trainer": trainer}), seconds, waiting.seconds)


def _check(what: str, name: str, known: tuple[str, ...]) -> None:
    if name not in known:
        raise ConfigError(f"Unknown {what} {name!r}. {suggestion(name, known)}")


def _passes(value: object, test: str, wanted: Any) -> bool:
    if test == "contains":
        return str(wanted) in str(value)
    return (value in (wanted if isinstance(wanted, list | tuple | set) else [wanted])) == (test == "in")
