"""D4RL, and any plain arrays with a row a step. Flags, ids, `next_observations` or a list of lengths divide them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlfeed.batch import Key, label
from rlfeed.errors import DataError
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import flat_fragments, per_step
from rlfeed.formats.minari import tuple_positions
from rlfeed.formats.roles import USUAL_NAMES


class D4rl(ArrayFormat):
    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        reading.unit = "row"
        leaves = {tuple_positions(key, {}): leaf for key, leaf in root.leaves(but=("metadata",)).items()}
        leaves, steps = per_step(leaves if root.has_actions() else _out_of_groups(leaves, reading), reading)
        return flat_fragments(leaves, split.share(steps))


def _out_of_groups(leaves: dict[Key, Any], reading: Reading) -> dict[Key, Any]:
    """Lifts arrays out of Diffusion Policy's two groups. Raises DataError for actions in any other."""
    if {key[0] for key in leaves if len(key) > 1} <= {"data", "meta"}:
        leaves = {key[1:] or key: leaf for key, leaf in leaves.items()}
    actions = [key for key in leaves if key[-1] in USUAL_NAMES["actions"]]
    if actions and min(map(len, actions)) > 1 and "actions" not in reading.config.columns:
        raise DataError(
            f"keeps its steps in groups such as {label(actions[0][:-1])!r}, which may or may not be an episode "
            "each. Groups that are all named like traj_0 are read as episodes. Read others in a loader function."
        )
    return leaves
