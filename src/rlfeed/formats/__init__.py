"""One file a format. Each turns a part of a file into fragments of steps.

The names here are what another package needs to add a format: see docs/architecture.md.
"""

from rlfeed.formats.base import Format, Fragment, Reading, Split
from rlfeed.formats.episodes import episode_fragments
from rlfeed.formats.tables import table_fragments

__all__ = ["Format", "Fragment", "Reading", "Split", "episode_fragments", "table_fragments"]
