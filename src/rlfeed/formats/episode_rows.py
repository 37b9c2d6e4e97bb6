"""Tables and arrays in which a row holds a whole episode, with the steps inside its cells."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rlfeed.config import Config
from rlfeed.errors import DataError
from rlfeed.formats.base import Fragment, Reading
from rlfeed.formats.cells import objects
from rlfeed.formats.episodes import episode_fragments
from rlfeed.formats.roles import FLAGS, Source, find_roles


def doubt(fragment: Fragment, config: Config) -> str | None:
    """Why it is not plain that the rows are steps, or where their episodes end."""
    if fragment.declared:
        return None
    names = [str(key[0]) for key in fragment.columns]
    try:
        roles = find_roles(names, config)
    except DataError:
        return None
    if not {"obs", "actions"} <= roles.keys():
        return None
    if "step_type" in names and roles.keys() <= {"obs", "actions", "rewards", "agent"}:
        return (
            "has only 'step_type' to divide its episodes, and recorders differ in which row holds a step's action "
            "and reward. Align them in a loader function, or list the column in `exclude` if it means nothing such."
        )
    # RLlib's own names for an id and a counter, which exports have too, are of steps.
    is_counted = all(getattr(fragment.columns.get((name,)), "ndim", 0) == 1 for name in ("eps_id", "t"))
    if config.record_is is None and not is_counted and (steps := _inner_steps(fragment, roles)) > 1:
        return (
            f"can be read two ways. Set `record_is: episode` if it holds a whole episode of {steps} steps, or "
            f"`record_is: step` if it is one step. If it is one step each of {steps} environments, part them "
            "in a loader function."
        )
    return None


def _inner_steps(fragment: Fragment, roles: Mapping[str, Source]) -> int:
    """How many steps each row would hold if it were an episode. 0 if it can't be one."""
    obs, actions, rewards = (
        [leaf for key, leaf in fragment.columns.items() if role in roles and key[0] in roles[role].names]
        for role in ("obs", "actions", "rewards")
    )
    lengths = {leaf.shape[1:2] for leaf in actions + rewards}
    steps = max(max(lengths), default=0)
    # Without rewards, vectors of one length are too common to ask about.
    is_deep = all(leaf.ndim > 2 or leaf.dtype.kind in "iu" for leaf in actions) and any(leaf.ndim > 2 for leaf in obs)
    fits = len(lengths) == 1 and all(leaf.shape[1:2] in ((steps,), (steps + 1,)) for leaf in obs)
    return steps if fits and (rewards or is_deep) else 0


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
