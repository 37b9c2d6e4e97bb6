"""Tables and arrays in which a row holds a whole episode, with the steps inside its cells."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key
from rlfeed.errors import DataError
from rlfeed.formats.base import Fragment, Reading
from rlfeed.formats.cells import objects
from rlfeed.formats.episodes import episode_fragments
from rlfeed.formats.roles import FLAGS, Source, find_roles


def require_steps(columns: Mapping[Key, Array], roles: Mapping[str, Source]) -> None:
    """Raises DataError if the rows could as well be episodes."""

    def shapes(role: str) -> list[tuple[int, ...]]:
        names = roles[role].names if role in roles else ()
        return [leaf.shape[1:] for key, leaf in columns.items() if key[0] in names]

    actions, rewards = shapes("actions"), shapes("rewards")
    lengths = {shape[:1] for shape in actions + rewards}
    if len(lengths) > 1 or not (rewards or all(len(shape) > 1 for shape in actions)):
        return
    steps = max(lengths.pop(), default=0)
    if steps > 1 and all(shape[:1] in ((steps,), (steps + 1,)) for shape in shapes("obs")):
        raise DataError(
            f"can be read two ways. Set `record_is: episode` if it holds a whole episode of {steps} steps, or "
            f"`record_is: step` if it is one step. If it is one step each of {steps} environments, part them "
            "in a loader function."
        )


def unfold(fragment: Fragment, reading: Reading) -> Iterator[Fragment]:
    """Each row as a declared episode."""
    for row, record in enumerate(fragment.records.tolist()):
        absent = {key for key, missing in fragment.missing.items() if missing[row]}
        leaves = {key: _steps(leaf[row]) for key, leaf in fragment.columns.items() if key not in absent}
        roles = find_roles((str(key[0]) for key in leaves), reading.config)
        flags = [
            (source, leaves.get(source.names[:1], 0)) for role, source in roles.items() if role in (*FLAGS, "last")
        ]
        early = [source for source, flag in flags if np.ndim(flag) and ((flag[:-1] != 0) != source.inverted).any()]
        if early:
            cause = f"sets {early[0].names[0]!r} before its last step. If padding follows, cut it in a loader function."
            reading.refuse(record, cause)
            continue
        for episode in episode_fragments(leaves, record, reading):
            episode.policy = fragment.policy
            yield episode


def _steps(cell: Any) -> Any:
    return objects(cell) if isinstance(cell, list) else cell
