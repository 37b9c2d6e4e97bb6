"""stable-baselines' expert npz: `episode_starts` marks first steps, and nothing says how an episode ended."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import flat_fragments, per_step


class StableBaselines(ArrayFormat):
    def matches(self, root: Group) -> bool:
        if not root.has("episode_starts", "actions"):
            return False
        return bool(root["episode_starts"].shape[:1] >= root["actions"].shape[:1])  # a mark a step, and no list

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        leaves, steps = per_step(root.leaves(but=("episode_starts", "episode_returns")), reading)
        return flat_fragments(leaves, split.share(steps), np.flatnonzero(root["episode_starts"][1:steps]) + 1)
