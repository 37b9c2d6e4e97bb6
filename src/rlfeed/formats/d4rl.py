"""D4RL, and any plain arrays with a row a step. Flags, ids and `next_observations` divide the episodes."""

from __future__ import annotations

from collections.abc import Iterator

from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import flat_fragments, per_step


class D4rl(ArrayFormat):
    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        reading.unit = "row"
        leaves, steps = per_step(root.leaves(but=("metadata",)), reading)
        return flat_fragments(leaves, split.share(steps))
