"""The data, as it travels inside an RLlib config."""

from __future__ import annotations

import secrets
from collections.abc import Mapping
from typing import Any

from rlfeed.config import make_config
from rlfeed.episodes import Episodes, load
from rlfeed.sources.places import credentials_in
from rlfeed.trainers.rllib.sealed import Sealed

KEY = "rlfeed"


class DataSource:
    """Names the data without holding it, so that a trial or a restored checkpoint loads it anew."""

    def __init__(self, source: Any, settings: Mapping[str, Any], options: Mapping[str, Any] | None = None) -> None:
        if isinstance(source, Episodes):
            storage = load(source, **settings).view.store.fetcher.folder.place.options
        else:
            source = make_config(source, **settings).anchored()
            storage = source.storage_options
        self._source = Sealed(source, credentials_in(storage))
        self.options = dict(options or {})
        self.environment: Any = None
        """The one that the config had when its spaces were settled."""
        self._drawn_seed = secrets.randbits(31)

    def __deepcopy__(self, _: Any) -> DataSource:
        return self

    def __repr__(self) -> str:
        """RLlib logs its config, so this must not show `storage_options`."""
        return "rlfeed.DataSource"

    def load(self) -> Episodes:
        return load(self._source.open())

    def seed(self, config: Any) -> int:
        """The config's seed, or else one that all workers and later checkpoints share."""
        return self._drawn_seed if config.seed is None else int(config.seed)
