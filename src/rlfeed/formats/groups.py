"""HDF5 with a group `traj_<n>` or `demo_<n>` an episode, as ManiSkill and many scripts write it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import episode_fragments
from rlfeed.formats.roles import find_roles
from rlfeed.sources.listing import natural_key

_EPISODE = re.compile(r"((traj|trajectory|demo|ep|episode|rollout)[_-]?)?\d+")


class EpisodeGroups(ArrayFormat):
    def matches(self, root: Group) -> bool:
        holder = _holder(root)
        names = [name for name in holder.names if name != "metadata"]
        if holder is root and any(map(str.isdigit, names)):
            return False  # they may as well be workers
        return bool(names) and all(map(_EPISODE.fullmatch, names)) and isinstance(holder[names[0]], Group)

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        holder = _holder(root)
        names = sorted(filter(_EPISODE.fullmatch, holder.names), key=natural_key)
        for number in split.share(len(names)):
            if not isinstance(group := holder[names[number]], Group):
                reading.refuse(number, "is an array, where the others are groups")
                continue
            leaves = group.leaves()
            # A flag may mean success and be set on many steps. It ends nothing there, so it is kept too.
            roles = find_roles(group.names, reading.config)
            flag = roles["terminateds"].names[0] if "terminateds" in roles else None
            leaves |= {(f"{flag}_in_source",): leaf for key, leaf in leaves.items() if key == (flag,)}
            yield from episode_fragments({("eps_id",): names[number]} | leaves, number, reading)


def _holder(root: Group) -> Group:
    inner = root["episodes"] if root.has("episodes") else None
    return inner if isinstance(inner, Group) else root
