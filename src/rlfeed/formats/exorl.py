"""ExORL and Dreamer v2: a file an episode, whose row t holds s(t) and the action and reward that led to it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlfeed.batch import Key
from rlfeed.errors import DataError
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import episode_fragments

_RESULTS = ("action", "reward", "discount")
_MARKS = ("is_first", "is_last", "is_terminal")


class Exorl(ArrayFormat):
    def matches(self, root: Group) -> bool:
        if not root.has("action", "reward") or not (root.has("discount") or root.has("is_first")):
            return False
        if root["action"][:1].any() or (root.has("is_first") and root["is_first"][1:].any()):
            raise DataError(
                "can be read two ways. Set `format: exorl` if it is one episode whose row 0 has a dummy action "
                "and reward, or `format: arrays` if each row's action was taken in that row's observation."
            )
        return True

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        if split.part:
            return iter(())
        leaves: dict[Key, Any] = root.leaves(but=_RESULTS + _MARKS)
        if not root.has("observation"):  # Dreamer keeps each part of the observation under its own name
            leaves = {("obs", *key[len(leaves) == 1 :]): leaf for key, leaf in leaves.items()}
        leaves |= {(name,): root[name][1:] for name in _RESULTS if root.has(name)}
        if root.has("is_terminal"):
            terminated = bool(root["is_terminal"][-1:].any())
        else:
            terminated = root.has("discount") and not root["discount"][-1:].any()
        return episode_fragments(leaves | {("terminateds",): terminated, ("truncateds",): not terminated}, 0, reading)
