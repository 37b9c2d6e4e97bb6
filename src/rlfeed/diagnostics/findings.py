"""What `check` reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rlfeed.batch import Array
from rlfeed.errors import ConfigError, suggestion
from rlfeed.store.view import View

SHOWN_PLACES = 3
Severity = Literal["error", "warning"]
KINDS: dict[str, Severity] = {
    "not_finite": "error",
    "foreign_successor": "error",
    "duplicate_episode": "error",
    "action_out_of_bounds": "error",
    "jump": "warning",
    "time_gap": "warning",
    "no_successor": "warning",
    "broken_successor": "warning",
    "blank_successor": "warning",
    "time_limit_as_terminal": "warning",
    "terminal_run": "warning",
    "constant_column": "warning",
    "outlier": "warning",
}


@dataclass(frozen=True)
class Finding:
    kind: str
    count: int
    message: str
    advice: str
    places: list[str]
    """The first few, in the source."""
    episodes: Array = field(repr=False)
    """The numbers (`eps_id`) of all the episodes concerned."""

    @property
    def severity(self) -> Severity:
        return KINDS[self.kind]

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("kind", "severity", "count", "message", "advice", "places")}

    def __str__(self) -> str:
        where = f" First at {self.places[0]}." if self.places else ""
        return f"{self.severity} ({self.kind}): {self.message}{where} {self.advice}"


def found(
    view: View, kind: str, what: str, advice: str, positions: Array, t: Array, count: int | None = None
) -> list[Finding]:
    """A finding if there are any `positions` (in the view). `t` gives the step, for the first few at least."""
    if not len(positions):
        return []
    first = zip(positions[:SHOWN_PLACES].tolist(), t.tolist(), strict=False)
    places = [
        f"{view.origin(position, step)} (episode {view.numbers[position]}, step {step})" for position, step in first
    ]
    count = len(positions) if count is None else count
    return [Finding(kind, count, f"{what}: {count:,}.", advice, places, np.unique(view.numbers[positions]))]


def by_selection(kind: str) -> str:
    return f"To leave these episodes out: episodes.select(rlfeed.check(episodes).without({kind!r}))."


@dataclass(frozen=True)
class Report:
    """Errors come first."""

    findings: list[Finding]
    numbers: Array = field(repr=False)

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def ok(self) -> bool:
        return not self.errors

    def without(self, *kinds: str) -> Array:
        """A mask for `select` of the episodes that have no finding of these kinds, or no error if none is named."""
        for kind in kinds:
            if kind not in KINDS:
                raise ConfigError(f"There is no kind of finding {kind!r}. {suggestion(kind, KINDS)}")
        chosen = [finding for finding in self.findings if finding.kind in kinds] if kinds else self.errors
        return ~np.isin(self.numbers, np.concatenate([self.numbers[:0], *(finding.episodes for finding in chosen)]))

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "findings": [finding.to_dict() for finding in self.findings]}

    def __str__(self) -> str:
        return "\n".join(map(str, self.findings)) or "No findings."
