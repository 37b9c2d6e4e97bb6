"""Episodes in other tools' formats, so that nobody is locked in."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rlfeed.errors import ConfigError, suggestion
from rlfeed.export.base import Target
from rlfeed.export.hdf5 import D4rlTarget, MinariTarget
from rlfeed.export.rllib import JsonTarget, ParquetTarget
from rlfeed.sources.places import Place
from rlfeed.store.view import View

TARGETS: dict[str, type[Target]] = {
    "parquet": ParquetTarget,
    "json": JsonTarget,
    "minari": MinariTarget,
    "d4rl": D4rlTarget,
}


def export(
    view: View,
    path: str | os.PathLike[str],
    to: str,
    allow_loss: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write `view` to a new file or folder, and return what the target could not hold.

    Unless `allow_loss`, anything that it can't hold is a ConfigError, raised before anything is written.
    """
    if to not in TARGETS:
        raise ConfigError(f"Can't export to {to!r}. {suggestion(to, TARGETS)}")
    if not len(view):
        raise ConfigError("There are no episodes to export: the selection is empty.")
    if len(view.policies) > 1:
        raise ConfigError(f"An export holds one policy. Choose one of {', '.join(view.policies)} with `policy`.")
    target, place = TARGETS[to](view), Place.of(path, storage_options)
    if target.losses and not allow_loss:
        listed = "".join(f"\n- {loss}" for loss in target.losses)
        raise ConfigError(
            f"{to} can't hold all of this data:{listed}\nTo export the rest, pass --allow-loss (allow_loss=True)."
        )
    with place.guard():
        if place.fs.exists(place.path) and (place.fs.isfile(place.path) or place.fs.ls(place.path)):
            raise ConfigError(f"{place.name} exists already. Choose a new name.")
        if place.is_local:
            os.makedirs(place.parent.path, exist_ok=True)
        # Written aside and then moved, so that a failure leaves nothing that looks like an export.
        with tempfile.TemporaryDirectory(prefix=".rlfeed-", dir=place.parent.path if place.is_local else None) as aside:
            written = Path(aside, os.path.basename(place.path))
            target.write(written)
            _deliver(written, place)
    return target.losses


def _deliver(written: Path, place: Place) -> None:
    if not place.is_local:
        for file in [written] if written.is_file() else filter(Path.is_file, sorted(written.rglob("*"))):
            place.fs.put_file(str(file), place.path + str(file).removeprefix(str(written)))
    elif os.path.isdir(place.path):
        for entry in [written] if written.is_file() else written.iterdir():
            shutil.move(entry, place.path)
    else:
        written.rename(place.path)
