"""HDF5 and npz are containers. The names of the arrays inside tell the layout."""

from __future__ import annotations

from collections.abc import Iterator
from typing import ClassVar

from rlfeed.formats.arrays import HDF5_MAGIC, HDF5_SUFFIXES, ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.d3rlpy import D3rlpy
from rlfeed.formats.d4rl import D4rl
from rlfeed.formats.exorl import Exorl
from rlfeed.formats.groups import EpisodeGroups
from rlfeed.formats.imitation import Imitation
from rlfeed.formats.minari import Minari
from rlfeed.formats.ogbench import OgBench
from rlfeed.formats.robomimic import Robomimic
from rlfeed.formats.stable_baselines import StableBaselines


class _Container(ArrayFormat):
    layouts: ClassVar[tuple[ArrayFormat, ...]]

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        # With a column map the user has said what the arrays are, so no layout shifts them.
        is_mapped = {"obs", "actions"} <= reading.config.columns.keys()
        layouts = [layout for layout in self.layouts if not is_mapped or isinstance(layout, Robomimic | EpisodeGroups)]
        return next((layout for layout in layouts if layout.matches(root)), D4rl()).fragments(root, split, reading)


class Hdf5(_Container):
    suffixes = HDF5_SUFFIXES
    magic = (HDF5_MAGIC[:4],)
    layouts = (Minari(), D3rlpy(), Robomimic(), EpisodeGroups())


class Npz(_Container):
    suffixes = (".npz",)
    layouts = (Imitation(), StableBaselines(), Exorl(), OgBench())
