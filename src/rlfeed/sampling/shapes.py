"""For each kind of sample: how many an episode has, and which steps each column of one reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rlfeed.batch import Array
from rlfeed.errors import ConfigError
from rlfeed.sampling.columns import Columns, Leaves, float_type
from rlfeed.sampling.kinds import Goals, Sample, Transitions, Windows
from rlfeed.sampling.order import GOAL_STREAM, Ruler, uniforms
from rlfeed.sampling.steps import Cursor
from rlfeed.store.index import STORED_SUCCESSOR, TERMINATED

_OUTCOMES = ("new_obs", "terminateds", "truncateds", "next_actions")
Plan = dict[str, tuple[str, Cursor]]


class Shape:
    """Steps are counted from their episode's true start. Those from `first` to `last` can be sampled."""

    counts: Array
    adjacent = False
    steps_per_sample = 1

    def __init__(self, columns: Columns, names: Sequence[str]) -> None:
        view = columns.view
        self._locate, self.names = columns.steps.locate, list(names)
        self._true_last = view.store.episodes["length"][view.numbers] - 1
        usable = np.ones(len(view), bool)
        if "new_obs" in names:
            usable &= view.has_successor
        if "next_actions" in names and "next_actions" not in columns.stored:
            usable &= ~view.reaches_end | (view.endings & TERMINATED != 0)
        self._derives_next_actions = "next_actions" not in columns.stored
        self.first, self.last = view.starts, view.starts + view.lengths - 1 - ~usable
        self.num_left_out = int((~usable).sum())
        self._is_cut = bool(view.starts.any())

    def anchors(self, episode: Array, offset: Array) -> Array:
        """The step that an episode's `offset`-th sample stands for."""
        return offset + self.first.take(episode) if self._is_cut else offset

    def plan(self, episode: Array, offset: Array, positions: Array, seed: int) -> tuple[Plan, Leaves]:
        """What to read, and the columns that need no reading."""
        raise NotImplementedError

    def finish(self, leaves: Leaves) -> None:
        """Fold what was read into its final form."""

    def _base_plan(self, now: Cursor, outcome: Cursor) -> Plan:
        plan = {name: (name, outcome if name in _OUTCOMES else now) for name in self.names}
        if "next_actions" in plan and self._derives_next_actions:
            last = self._true_last.take(now.episode).reshape(-1, *[1] * (now.t.ndim - 1))
            following = np.where(outcome.t < 0, -1, np.minimum(outcome.t + 1, last))
            plan["next_actions"] = ("actions", self._locate(now.episode, following))
        return plan


class TransitionShape(Shape):
    def __init__(self, columns: Columns, names: Sequence[str], kind: Transitions) -> None:
        super().__init__(columns, [name for name in names if name != "discounts" or name in columns.stored])
        self._kind, self._discounts = kind, kind.n_step > 1 or len(self.names) < len(names)
        self.counts = self.last - self.first + 1
        self.steps_per_sample = kind.frame_stack
        self._powers = float(kind.gamma) ** np.arange(kind.n_step + 1)

    def plan(self, episode: Array, offset: Array, positions: Array, seed: int) -> tuple[Plan, Leaves]:
        kind, t = self._kind, self.anchors(episode, offset)
        now = outcome = self._locate(episode, t)
        if kind.n_step > 1:
            outcome = self._locate(episode, np.minimum(t + (kind.n_step - 1), self.last.take(episode)))
        plan = self._base_plan(now, outcome)
        if kind.n_step > 1 and "rewards" in plan:
            ahead = np.empty((len(t), kind.n_step), np.int64)
            for step in range(kind.n_step):
                ahead[:, step] = np.where(t + step <= outcome.t, t + step, -1)
            plan["rewards"] = ("rewards", self._locate(episode, ahead))
        if kind.frame_stack > 1 and "obs" in plan:
            plan["obs"] = ("obs", self._frames(episode, t))
        if kind.frame_stack > 1 and "new_obs" in plan:
            frames = self._frames(episode, outcome.t)
            plan["new_obs"] = ("new_obs", replace(frames, nexts=np.column_stack([frames.rows[:, 1:], outcome.nexts])))
        ready: Leaves = {}
        if self._discounts:
            ready[("discounts",)] = self._powers[1:].astype(np.float32).take(outcome.t - t)
        return plan, ready

    def finish(self, leaves: Leaves) -> None:
        for key, leaf in leaves.items() if self._kind.n_step > 1 else ():
            if key[0] == "rewards":
                powers = self._powers.astype(float_type(leaf.dtype))
                total = leaf[:, 0].astype(powers.dtype)
                for step in range(1, self._kind.n_step):
                    total += leaf[:, step] * powers[step]
                leaves[key] = total

    def _frames(self, episode: Array, t: Array) -> Cursor:
        steps = t[:, None] + np.arange(1 - self._kind.frame_stack, 1)
        return self._locate(episode, np.maximum(steps, 0) if self._kind.frame_padding == "repeat" else steps)


class GoalShape(TransitionShape):
    def __init__(self, columns: Columns, names: Sequence[str], kind: Goals) -> None:
        super().__init__(columns, [name for name in names if name not in ("goals", "goal_distances")], kind)
        view = columns.view
        has_final = ~view.reaches_end | (view.store.episodes["successor"][view.numbers] == STORED_SUCCESSOR)
        self._goals, self._everywhere = kind, Ruler(view.lengths)
        self._last_state = view.starts + view.lengths - 1 + has_final
        self.steps_per_sample += 1

    def plan(self, episode: Array, offset: Array, positions: Array, seed: int) -> tuple[Plan, Leaves]:
        plan, ready = super().plan(episode, offset, positions, seed)
        kind, t = self._goals, self.anchors(episode, offset)
        choice = uniforms(positions, seed, GOAL_STREAM) * (kind.current + kind.future + kind.anywhere)
        draw, room = uniforms(positions, seed, GOAL_STREAM + 1), self._last_state.take(episode) - t
        ahead = draw * room if kind.distribution == "uniform" else np.log1p(-draw) / np.log(kind.gamma)
        goal_t = t + np.where(choice < kind.current, 0, np.minimum(1 + ahead.astype(np.int64), room))
        goal_episode, anywhere = episode.copy(), np.flatnonzero(choice >= kind.current + kind.future)
        found, within = self._everywhere.divide((draw[anywhere] * self._everywhere.total).astype(np.int64))
        goal_episode[anywhere], goal_t[anywhere] = found, self.anchors(found, within)
        at = self._locate(goal_episode, np.minimum(goal_t, self._true_last.take(goal_episode)))
        plan["goals"] = ("obs", replace(at, rows=np.where(goal_t > at.t, at.nexts, at.rows)))
        ready[("goal_distances",)] = np.where((goal_episode == episode) & (goal_t >= t), goal_t - t, -1)
        return plan, ready


class WindowShape(Shape):
    adjacent = True

    def __init__(self, columns: Columns, names: Sequence[str], kind: Windows) -> None:
        super().__init__(columns, [name for name in names if name != "mask"])
        if kind.length > (longest := int(columns.view.lengths.max())):
            raise ConfigError(
                f"A window of {kind.length} steps is longer than every episode. The longest has {longest}."
            )
        room = self.last - self.first + 1 - (0 if kind.pad else kind.length - 1)
        self._kind, self.counts = kind, -(-np.maximum(room, 0) // kind.stride)
        self.steps_per_sample = kind.length
        self._first_anchor = self.last - (self.counts - 1) * kind.stride if kind.pad == "left" else self.first

    def anchors(self, episode: Array, offset: Array) -> Array:
        return np.asarray(self._first_anchor.take(episode) + offset * self._kind.stride)

    def plan(self, episode: Array, offset: Array, positions: Array, seed: int) -> tuple[Plan, Leaves]:
        length, anchors = self._kind.length, self.anchors(episode, offset)
        starts = anchors + (1 - length) if self._kind.pad == "left" else anchors
        t, mask = starts[:, None] + np.arange(length), np.ones((len(starts), length), bool)
        first, last = self.first.take(episode), self.last.take(episode)
        padded = np.flatnonzero((starts < first) | (starts + (length - 1) > last))
        mask[padded] = real = (t[padded] >= first[padded, None]) & (t[padded] <= last[padded, None])
        t[padded] = np.where(real, t[padded], -1)
        at = self._locate(episode, t)
        return self._base_plan(at, at), {("mask",): mask}


def shape_of(sample: Sample, columns: Columns, names: Sequence[str]) -> Shape:
    if isinstance(sample, Transitions):
        made = ["discounts"] * (sample.n_step > 1) + ["goals", "goal_distances"] * isinstance(sample, Goals)
        names = columns.check(names, ("next_actions", "discounts"), made)
        return (
            GoalShape(columns, names, sample) if isinstance(sample, Goals) else TransitionShape(columns, names, sample)
        )
    if isinstance(sample, Windows):
        return WindowShape(columns, columns.check(names, ["next_actions"], ["mask"]), sample)
    raise ConfigError(f"`sample` must be Transitions(...), Windows(...) or Goals(...), not {sample!r}.")
