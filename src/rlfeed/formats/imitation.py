"""imitation's npz: episodes end to end, each with one more observation than actions."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlfeed.errors import DataError
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import ending_flags, spans


class Imitation(ArrayFormat):
    def matches(self, root: Group) -> bool:
        return root.has("obs", "acts", "indices")

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        obs, steps = root["obs"], root["acts"].shape[0]
        ends = np.append(root["indices"][:], steps).astype(np.int64)
        if obs.shape[0] != steps + len(ends) or (np.diff(ends, prepend=0) < 1).any():
            raise DataError(
                f"{len(ends)} episodes of {steps} actions in all need {steps + len(ends)} observations "
                f"and rising `indices`, but there are {obs.shape[0]}"
            )
        leaves = root.leaves(but=("obs", "indices", "terminal")) | ending_flags(ends, root["terminal"][:])
        for start, stop in spans(root.leaves(), split.share(steps)):
            episodes = np.searchsorted(ends, np.arange(start, stop), "right")
            rows = np.arange(stop - start) + episodes - episodes[0]
            seen = obs[start + episodes[0] : stop + episodes[-1] + 1]
            columns = {("obs",): seen[rows], ("new_obs",): seen[rows + 1]}
            yield Fragment(columns | {k: leaf[start:stop] for k, leaf in leaves.items()}, episodes, declared=True)
