"""OGBench's npz: `terminals` marks a last row that holds only the final observation. There are no rewards."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from rlfeed.errors import DataError
from rlfeed.formats.arrays import ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.episodes import per_step, spans

_REQUIRED = ("observations", "actions", "terminals")
_OPTIONAL = ("qpos", "qvel", "button_states")


class OgBench(ArrayFormat):
    def matches(self, root: Group) -> bool:
        if not root.has(*_REQUIRED) or not set(root.names) <= {*_REQUIRED, *_OPTIONAL}:
            return False
        final = root["terminals"][:].ravel() != 0
        lengths = np.diff(np.flatnonzero(final), prepend=-1)
        if not final[-1:].any() or (lengths < 2).any():
            return False
        if len(root.names) == len(_REQUIRED) and len(set(lengths)) > 1:
            raise DataError(
                "can be read two ways. Set `format: ogbench` if `terminals` marks an extra row with the final "
                "observation, or `format: arrays` if it marks each episode's last step."
            )
        return True

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        leaves, rows = per_step(root.leaves(but=("terminals",)), reading)
        final = root["terminals"][:].ravel() != 0
        if len(final) != rows or not final[-1:].all():
            raise DataError("`terminals` must have a row an observation and mark the last one")
        episodes = np.cumsum(final)
        for start, stop in spans(leaves, split.share(max(0, rows - 1))):
            steps = np.flatnonzero(~final[start:stop])
            read = {key: leaf[start : stop + 1] for key, leaf in leaves.items()}
            columns = {key: values[steps] for key, values in read.items()}
            columns[("new_obs",)] = read[("observations",)][steps + 1]
            columns[("truncateds",)] = final[start + steps + 1]
            yield Fragment(columns, episodes[start + steps], declared=True)
