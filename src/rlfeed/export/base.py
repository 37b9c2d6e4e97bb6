"""What every export does first: settle what the target can hold."""

from __future__ import annotations

from pathlib import Path

from rlfeed.errors import ConfigError
from rlfeed.sampling.columns import Columns
from rlfeed.store.view import View


class Target:
    """The constructor writes nothing. It fills `losses`, and narrows `view` and `names` to what can be held."""

    def __init__(self, view: View) -> None:
        self.view, self.names = view, view.all_columns(complete=True)
        self.losses: list[str] = []
        if ("infos",) in view.schema and not any(
            c[("infos",)].astype(bool).any() for c in Columns(view).scan(["infos"])
        ):
            self.names.remove("infos")  # nothing but empty dicts

    def write(self, path: Path) -> None:
        raise NotImplementedError

    def settle_successors(self, required: bool) -> None:
        """No target has a mark for a missing `new_obs`. Some can do without the column."""
        if not required and not self.view.stores_successors:
            self.names = [name for name in self.names if name != "new_obs"]
            return
        self.names += [] if "new_obs" in self.names else ["new_obs"]
        if lacking := int((~self.view.has_successor).sum()):
            self.losses.append(f"The last step of {lacking:,} episodes has no successor, and is left out.")
            self.view = self.view.with_successors()
        if not len(self.view):
            raise ConfigError("No step has a successor, which this format needs.")

    def leave_out(self, name: str, reason: str) -> None:
        if name in ("obs", "actions"):
            raise ConfigError(f"Column {name!r} can't be exported to this format: {reason}.")
        if name in self.names:
            self.losses.append(f"Column {name!r} is left out: {reason}.")
            self.names.remove(name)
