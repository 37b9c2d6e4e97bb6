"""The data, as it travels inside an RLlib config."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from rlfeed.config import make_config
from rlfeed.episodes import Episodes, load

KEY = "rlfeed"


class DataSource:
    """Names the data without holding it, so that a trial or a restored checkpoint loads it anew."""

    def __init__(self, source: Any, settings: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> None:
        self._source = (
            load(source, **settings) if isinstance(source, Episodes) else make_config(source, **settings).anchored()
        )
        self.options = dict(options or {})
        self._drawn_seed = secrets.randbits(31)

    def __deepcopy__(self, _: Any) -> DataSource:
        return self

    def __repr__(self) -> str:
        """RLlib logs its config, so this must not show `storage_options`."""
        return "rlfeed.DataSource"

    def load(self) -> Episodes:
        return load(self._source)

    def seed(self, config: Any) -> int:
        """The config's seed, or else one that all workers and later checkpoints share."""
        return self._drawn_seed if config.seed is None else int(config.seed)
