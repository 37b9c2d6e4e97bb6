"""d3rlpy's HDF5 files. Neither version stores an episode's final observation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlfeed.batch import Key
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import ending_flags, episode_fragments, flat_fragments, per_step


class D3rlpy(ArrayFormat):
    def matches(self, root: Group) -> bool:
        return root.has("episode_terminals") or root.has("num_episodes", "version")

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        return (_version_2 if root.has("num_episodes") else _version_1)(root, split, reading)


def _version_1(root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
    described = ("episode_terminals", "terminals", "version", "discrete_action", "create_mask", "mask_size")
    leaves, steps = per_step(root.leaves(but=described), reading)
    ends = np.flatnonzero(root["episode_terminals"][:]) + 1
    # `terminals` is also set on the step before the last, so only its value at the end counts.
    flags = ending_flags(ends, root["terminals"][:].ravel()[ends - 1] != 0)
    leaves |= {key: np.pad(flag, (0, steps - len(flag))) for key, flag in flags.items()}
    return flat_fragments(leaves, split.share(steps), ends)


def _version_2(root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
    names = set(root.names)
    for number in split.share(int(root["num_episodes"][()])):
        terminated = bool(root[f"terminated_{number}"][()])
        leaves: dict[Key, Any] = {("terminateds",): terminated, ("truncateds",): not terminated}
        for column in ("observations", "actions", "rewards"):
            member = 0
            while f"{column}_{number}_{member}" in names:
                leaves[column, member] = root[f"{column}_{number}_{member}"]
                member += 1
            if not member:
                leaves[(column,)] = root[f"{column}_{number}"]
        yield from episode_fragments(leaves, number, reading)
