"""HDF5 with a group `traj_<n>` or `demo_<n>` an episode, as ManiSkill and many scripts write it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import episode_fragments
from rlfeed.sources.listing import natural_key

_EPISODE = re.compile(r"(traj|trajectory|demo|ep|episode|rollout)[_-]?\d+")


class EpisodeGroups(ArrayFormat):
    def matches(self, root: Group) -> bool:
        names = [name for name in root.names if name != "metadata"]
        return bool(names) and all(map(_EPISODE.fullmatch, names)) and isinstance(root[names[0]], Group)

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        names = sorted(filter(_EPISODE.fullmatch, root.names), key=natural_key)
        for number in split.share(len(names)):
            yield from episode_fragments({("eps_id",): names[number]} | root[names[number]].leaves(), number, reading)
