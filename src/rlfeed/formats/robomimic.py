"""robomimic and Isaac Lab: a group `data/demo_<n>` an episode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlfeed.batch import Key
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import episode_fragments
from rlfeed.sources.listing import natural_key


class Robomimic(ArrayFormat):
    def matches(self, root: Group) -> bool:
        return root.has("data") and isinstance(data := root["data"], Group) and not data.has_actions()

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        data = root["data"]
        demos = sorted(data.names, key=natural_key)
        masks = root["mask"].leaves(("mask",)) if root.has("mask") else {}
        members = {key: set(names[:]) for key, names in masks.items()}
        for number in split.share(len(demos)):
            name, demo = demos[number], data[demos[number]]
            if not isinstance(demo, Group):
                reading.notes.add(f"The array data/{name} is left out: it is no demo.")
                continue
            leaves: dict[Key, Any] = demo.leaves(but=("initial_state",))
            # `dones` may mean success and be set on many steps, so it is kept as a column and ends nothing.
            done = ("dones",) in leaves and bool(leaves[("dones",)][:][-1:].any())
            if (success := demo.attribute("success")) is not None:  # Isaac Lab's
                leaves.setdefault(("success",), bool(success))
                done = done or bool(success)
            leaves |= {("terminateds",): done, ("eps_id",): name}
            leaves |= {("demo_mask", *key[1:]): name in names for key, names in members.items()}
            yield from episode_fragments(leaves, number, reading)
