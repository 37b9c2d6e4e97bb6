"""D4RL, and any plain arrays with a row a step. Flags, ids, `next_observations` or a list of lengths divide them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key
from rlfeed.errors import DataError
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import flat_fragments, per_step
from rlfeed.formats.minari import tuple_positions
from rlfeed.formats.roles import find_roles

_ENDS = "episode_ends"
_LENGTHS = ("traj_lengths", "traj_lens", "episode_lengths", "ep_len", "ep_lens")


class D4rl(ArrayFormat):
    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        leaves = {tuple_positions(key, {}): leaf for key, leaf in root.leaves(but=("metadata",)).items()}
        ends = _take_ends(leaves, reading)
        reading.unit = "row" if ends is None else "episode"
        leaves, steps = per_step(leaves, reading)
        return flat_fragments(leaves, split.share(steps), ends)


def _take_ends(leaves: dict[Key, Any], reading: Reading) -> Array | None:
    """The row after each episode, if an array lists them and no column tells them all. That array is removed."""
    name = next((name for name in (_ENDS, *_LENGTHS) if (name,) in leaves and name not in reading.config.exclude), None)
    roles = find_roles((str(key[0]) for key in leaves), reading.config).keys()
    if name is None or {"eps_id", "t", "truncateds", "episode_end"} & roles:
        return None
    steps = per_step({key: leaf for key, leaf in leaves.items() if key != (name,)}, reading)[1]
    if leaves[name,].shape[:1] in ((), (steps,)):
        return None
    values = np.ravel(leaves[name,][:]).astype(np.int64)
    ends = values if name == _ENDS else values.cumsum()
    if ends[-1:].tolist() == [steps] and (np.diff(ends, prepend=0) > 0).all():
        del leaves[name,]
        return ends
    if "terminateds" in roles:  # then the list may be a mere statistic
        return None
    raise DataError(f"{name!r} does not divide the {steps:,} steps into episodes. Mend it, or list it in `exclude`.")
