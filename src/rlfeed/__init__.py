"""Offline reinforcement-learning data, from wherever it was recorded to the trainer."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from rlfeed.errors import (
    ConfigError,
    DataError,
    Error,
    MissingExtraError,
    MissingPathError,
    StorageError,
    StoreError,
)

if TYPE_CHECKING:
    from rlfeed.batch import Batch
    from rlfeed.diagnostics.checks import check
    from rlfeed.diagnostics.profiling import profile
    from rlfeed.diagnostics.summary import inspect
    from rlfeed.episodes import Episodes, Mixture, load, mix
    from rlfeed.profiles import Profile
    from rlfeed.reader import DatasetReader, IOContext
    from rlfeed.sampling.feed import Feed
    from rlfeed.sampling.kinds import Blocks, Goals, Transitions, Windows
    from rlfeed.sampling.stats import Stats
    from rlfeed.service import gc, shard, verify, watch
    from rlfeed.shards import get_dataset_and_shards
    from rlfeed.sources.unzip import unzip_if_needed

__version__ = "0.1.0"
__all__ = [
    "Batch", "Blocks", "ConfigError", "DataError", "DatasetReader", "Episodes", "Error", "Feed", "Goals",
    "IOContext", "MissingExtraError", "MissingPathError", "Mixture", "Profile", "Stats", "StorageError",
    "StoreError", "Transitions", "Windows", "check", "gc", "get_dataset_and_shards", "inspect", "load", "mix",
    "profile", "shard", "unzip_if_needed", "verify", "watch",
]  # fmt: skip

# Imported on first use, so that `import rlfeed` and `rlfeed --help` wait for nothing.
_HOMES = {
    "batch": ("Batch",),
    "diagnostics.checks": ("check",),
    "diagnostics.profiling": ("profile",),
    "diagnostics.summary": ("inspect",),
    "episodes": ("Episodes", "Mixture", "load", "mix"),
    "profiles": ("Profile",),
    "reader": ("DatasetReader", "IOContext"),
    "sampling.feed": ("Feed",),
    "sampling.kinds": ("Blocks", "Goals", "Transitions", "Windows"),
    "sampling.stats": ("Stats",),
    "service": ("gc", "shard", "verify", "watch"),
    "shards": ("get_dataset_and_shards",),
    "sources.unzip": ("unzip_if_needed",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            globals()[name] = value = getattr(importlib.import_module(f"rlfeed.{module}"), name)
            return value
    raise AttributeError(f"module 'rlfeed' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
