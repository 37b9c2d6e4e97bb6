"""The checks that read every step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, label
from rlfeed.diagnostics.findings import SHOWN_PLACES, Finding, by_selection, found
from rlfeed.errors import ConfigError
from rlfeed.sampling import kernels
from rlfeed.sampling.columns import Columns, Leaves
from rlfeed.sampling.order import Ruler, shuffled
from rlfeed.store.view import View

_TRAINED_ON = ("obs", "actions", "rewards")
_DRAWN_STEPS = 4096
_DRAWN_BYTES = 8 * 2**20
_OUTLIER_SPREADS = 30
_JUMP = 4
"""A jump is a change this many times the usual one, as a root mean square over the dimensions."""
_ISOLATION = 3
"""And this many times the changes just before and after it. Fast motion builds up, and a reset doesn't."""


def draw_steps(columns: Columns) -> Leaves:
    """A seeded sample of steps, to tell what is usual. `following` is the next `obs`, or the same at the end."""
    view, names = columns.view, [name for name in _TRAINED_ON if name in columns.stored]
    count = min(view.num_steps, _DRAWN_STEPS, max(64, _DRAWN_BYTES // columns.step_bytes(names)))
    episode, offset = Ruler(view.lengths).divide(np.sort(shuffled(np.arange(count), view.num_steps, 0)))
    t, is_last = view.starts[episode] + offset, offset == view.lengths[episode] - 1
    now, after = columns.steps.locate(episode, t), columns.steps.locate(episode, t + ~is_last)
    return columns.read({name: (name, now) for name in names} | {"following": ("obs", after)}) | {("is_last",): is_last}


@dataclass
class _Tally:
    """The steps with one kind of fault, in memory that grows with the episodes only."""

    view: View
    count: int = 0
    first: list[int] = field(default_factory=list)
    episodes: list[Array] = field(default_factory=list)

    def add(self, steps: Array) -> None:
        if len(steps):
            self.count += len(steps)
            self.first = [*self.first, *steps[:SHOWN_PLACES].tolist()][:SHOWN_PLACES]
            self.episodes.append(np.unique(np.searchsorted(self.view.offsets, steps, "right") - 1))

    def findings(self, kind: str, what: str, advice: str) -> list[Finding]:
        first = np.searchsorted(self.view.offsets, self.first, "right") - 1
        t = np.array(self.first, int) - self.view.offsets[first] + self.view.starts[first]
        return found(self.view, kind, what, advice, np.concatenate([first, *self.episodes]), t, self.count)


class _Leaf:
    def __init__(self, view: View, key: Key, drawn: Leaves, bounds: tuple[Array, Array] | None) -> None:
        self.key, self._bounds = key, bounds
        self._dtype = np.float32 if drawn[key].dtype in (np.float32, np.uint8, bool) else np.float64
        usual = _flat(drawn[key]).astype(np.float64)
        low, high = _quantiles(usual, (0.05, 0.95))
        far = np.where(high > low, _OUTLIER_SPREADS * (high - low), np.inf)
        self._is_image = drawn[key].dtype == np.uint8
        changes = np.zeros(len(low))
        if key[0] == "obs" and not self._is_image:
            with np.errstate(invalid="ignore"):
                moves = np.abs(_flat(drawn["following", *key[1:]]) - usual)[~drawn[("is_last",)]]
            changes = _quantiles(moves, (0.9,))[0]
        self.moving = int((changes > 0).sum())
        largest = np.finfo(self._dtype).max
        scales = [np.nan_to_num(low) - far, np.nan_to_num(high) + far, 1 / np.where(changes > 0, changes, np.inf)]
        self._scales = np.clip(scales, -largest, largest).astype(self._dtype)
        self._tiled_scales = np.tile(self._scales, -(-512 // len(low)))
        self._extremes = np.array([[np.inf], [-np.inf]], self._dtype).repeat(self._tiled_scales.shape[1], axis=1)
        self.outliers, self.not_finite, self.outside = _Tally(view), _Tally(view), _Tally(view)

    def add(self, chunk: Array, start: int) -> Array | int:
        """Returns each step's jump."""
        values = _flat(chunk)
        if self._is_image and self._bounds is None:  # bytes are finite, and none is far from the others
            least, most = self._extremes[:, : values.shape[1]]
            np.minimum(least, values.min(axis=0), out=least)
            np.maximum(most, values.max(axis=0), out=most)
            return 0
        values, scores = values.astype(self._dtype, copy=False), np.empty(len(values), np.int64)
        kernels.screen(values.reshape(-1), values.shape[1], self._tiled_scales, self._extremes, scores)
        if len(unusual := np.flatnonzero(scores >= kernels.UNUSUAL)):
            finite = np.isfinite(values[unusual]).all(axis=1)
            self.outliers.add(start + unusual[finite])
            self.not_finite.add(start + unusual[~finite])
            scores[unusual] = 0
        scores[0] = 100 * self.moving  # the step before is in the last chunk, so look again
        if self._bounds and ((self.extremes[0] < self._bounds[0]) | (self.extremes[1] > self._bounds[1])).any():
            outside = (values < self._bounds[0]) | (values > self._bounds[1])
            self.outside.add(start + np.flatnonzero(outside.any(axis=1)))
        return scores

    @property
    def extremes(self) -> tuple[Array, Array]:
        least, most = self._extremes.reshape(2, -1, self._scales.shape[1])
        return least.min(axis=0), most.max(axis=0)

    def squared_changes(self, steps: Array) -> Array:
        """[n, k, ...] consecutive values -> [n, k - 1], in usual changes."""
        with np.errstate(invalid="ignore", over="ignore"):
            changes = np.diff(steps.reshape(*steps.shape[:2], -1).astype(np.float64), axis=1) * self._scales[2]
            return np.asarray(np.square(changes).sum(axis=2))

    def findings(self, steps: int) -> list[Finding]:
        name, (least, most) = repr(label(self.key)), self.extremes
        span = f"which runs from {least.min():.6g} to {most.max():.6g}"
        findings = [
            *self.not_finite.findings(
                "not_finite", f"Steps with NaN or infinity in {name}", by_selection("not_finite")
            ),
            *self.outside.findings(
                "action_out_of_bounds",
                f"Steps outside the bounds in {name}, {span}",
                "They may have been recorded before clipping, or in other units. "
                + by_selection("action_out_of_bounds"),
            ),
            *self.outliers.findings(
                "outlier", f"Steps with an extreme value in {name}, {span}", by_selection("outlier")
            ),
        ]
        constant = np.flatnonzero(least == most)
        if steps > 1 and len(constant) and (not self._is_image or len(constant) == len(least)):
            which = f" in dimensions {', '.join(map(str, constant[:12]))}" if len(constant) < len(least) else ""
            advice = "Unless the task is like that, check the recorder and the `columns` map."
            findings.append(
                Finding("constant_column", len(constant), f"{name} never changes{which}.", advice, [], constant[:0])
            )
        return findings


def step_findings(columns: Columns, drawn: Leaves, action_bounds: tuple[Any, Any] | None) -> list[Finding]:
    view = columns.view
    keys = [
        key
        for key, spec in view.schema.items()
        if key[0] in _TRAINED_ON and spec.dtype.kind in "biuf" and drawn[key].size
    ]
    leaves = [_Leaf(view, key, drawn, _bounds(view, key, action_bounds)) for key in keys]
    threshold, jumps, start = _JUMP**2 * max(1, sum(leaf.moving for leaf in leaves)), _Tally(view), 0
    for chunk in columns.scan(list(dict.fromkeys(str(key[0]) for key in keys)), 2**22) if keys else ():
        scores = sum(leaf.add(chunk[leaf.key], start) for leaf in leaves)
        jumps.add(_confirmed_jumps(columns, leaves, start + np.flatnonzero(np.asarray(scores) > threshold), threshold))
        start += len(chunk[keys[0]])
    advice = (
        "An episode may have ended there with no flag, or with its flag on another row. "
        "If another column marks ends, set `episode_end`."
    )
    findings = [finding for leaf in leaves for finding in leaf.findings(view.num_steps)]
    return (
        findings
        + jumps.findings("jump", "Sudden jumps in the observations inside an episode", advice)
        + _bad_successors(columns)
    )


def _confirmed_jumps(columns: Columns, leaves: list[_Leaf], steps: Array, threshold: float) -> Array:
    view = columns.view
    episode = np.searchsorted(view.offsets, steps, "right") - 1
    if not len(steps):
        return steps
    around = np.clip((steps - view.offsets[episode])[:, None] + np.arange(-2, 2), 0, view.lengths[episode, None] - 1)
    obs = columns.read({"obs": ("obs", columns.steps.locate(episode, around + view.starts[episode, None]))})
    before, jump, after = np.sum([leaf.squared_changes(obs[leaf.key]) for leaf in leaves if leaf.moving], axis=0).T
    confirmed: Array = steps[(jump > threshold) & (jump > _ISOLATION**2 * np.maximum(before, after))]
    return confirmed


def _bad_successors(columns: Columns) -> list[Finding]:
    """Only the successors that are no step's `obs` are left to look at."""
    view = columns.view
    position, t = view.broken_successors()
    ends = np.flatnonzero(view.has_successor)
    position, t = np.append(position, ends), np.append(t, (view.starts + view.lengths - 1)[ends])
    bad, rows = np.zeros(len(t), bool), max(1, _DRAWN_BYTES // columns.step_bytes(["obs"]))
    for start in range(0, len(t), rows) if view.stores_successors else ():
        at = columns.steps.locate(position[start : start + rows], t[start : start + rows])
        for leaf in columns.read({"new_obs": ("new_obs", at)}).values():
            if leaf.dtype.kind == "f" and not np.isfinite(leaf).all():
                bad[start : start + rows] |= ~np.isfinite(_flat(leaf)).all(axis=1)
    return found(
        view,
        "not_finite",
        "Steps with NaN or infinity in a final `new_obs`",
        by_selection("not_finite"),
        position[bad],
        t[bad],
    )


def _bounds(view: View, key: Key, given: tuple[Any, Any] | None) -> tuple[Array, Array] | None:
    if key[0] != "actions" or (given is None and label(key) not in view.store.manifest.action_bounds):
        return None
    dtype, shape = view.schema[key]
    try:
        low, high = (
            np.broadcast_to(np.asarray(bound, float), shape).reshape(-1) for bound in given or view.bounds(key)
        )
    except ValueError:
        raise ConfigError(f"The bounds {given} don't fit {label(key)!r}, which has shape {shape}.") from None
    if given and (low > high).any():
        raise ConfigError(f"The bounds {given} must give the lower one first.")
    slack = 1e-6 * np.nan_to_num(np.abs([low, high]), posinf=0).max(axis=0) * (dtype.kind == "f")
    return low - slack, high + slack


def _quantiles(values: Array, levels: tuple[float, ...]) -> Array:
    """Of each column's finite values, taking the lower of two neighbours so that one wild value can't count."""
    if not len(values):
        return np.zeros((len(levels), values.shape[1]))
    ordered = np.sort(np.where(np.isfinite(values), values, np.nan).T, axis=1)
    last = np.maximum(np.isfinite(ordered).sum(axis=1) - 1, 0)
    return np.stack([ordered[np.arange(len(ordered)), (last * level).astype(int)] for level in levels])


def _flat(leaf: Array) -> Array:
    return leaf.reshape(len(leaf), -1)
