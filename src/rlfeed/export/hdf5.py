"""Minari datasets and D4RL files."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rlfeed.batch import Key, flatten, map_leaves, nest
from rlfeed.errors import ConfigError, require
from rlfeed.export.base import Target
from rlfeed.sampling.columns import Columns
from rlfeed.sampling.statistics import compute_stats
from rlfeed.store.view import View

_MINARI_VERSION = "0.6.0"


class _Hdf5(Target):
    renamed: ClassVar[dict[str, str]]

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self._h5py = require("h5py", "hdf5")
        self.names = [name for name in self.names if name not in ("eps_id", "t")]
        for key, spec in view.schema.items():
            if spec.dtype.kind not in "biuf":
                self.leave_out(str(key[0]), "it holds text, times or objects")
            elif any("/" in str(part) or part in ("", ".") for part in key):
                self.leave_out(str(key[0]), "HDF5 can't hold a name like this")
        among_infos = {key[1:2] for key in view.schema if key[0] == "infos" and "infos" in self.names}
        for name in [name for name in self.names if name not in (*self.renamed, "infos", "new_obs")]:
            if (name,) in among_infos or () in among_infos:
                self.leave_out(name, "it would go among the infos, where its place is taken")

    def path_of(self, key: Key) -> str:
        """Columns that the format has no name for go among the infos."""
        top = self.renamed.get(str(key[0])) or ("infos" if key[0] == "infos" else f"infos/{key[0]}")
        return "/".join([top, *(f"_index_{part}" if isinstance(part, int) else part for part in key[1:])])


class D4rlTarget(_Hdf5):
    renamed: ClassVar = {
        "obs": "observations",
        "actions": "actions",
        "rewards": "rewards",
        "new_obs": "next_observations",
        "terminateds": "terminals",
        "truncateds": "timeouts",
    }

    def __init__(self, view: View) -> None:
        super().__init__(view)
        self.settle_successors(required=False)
        if unfinished := int((self.view.endings[:-1] == 0).sum()):
            self.losses.append(
                f"{unfinished:,} unfinished episodes are marked as timed out, since only flags divide episodes."
            )

    def write(self, path: Path) -> None:
        view, start = self.view, 0
        with self._h5py.File(path, "w") as file:
            for chunk in Columns(view).scan(self.names):
                rows = len(chunk[("truncateds",)])
                ends = view.offsets[1:-1][view.endings[:-1] == 0] - 1 - start
                chunk[("truncateds",)][ends[(ends >= 0) & (ends < rows)]] = True
                for key, leaf in chunk.items():
                    dataset = file.require_dataset(self.path_of(key), (view.num_steps, *leaf.shape[1:]), leaf.dtype)
                    dataset[start : start + rows] = leaf
                start += rows


class MinariTarget(_Hdf5):
    renamed: ClassVar = {
        "obs": "observations",
        "actions": "actions",
        "rewards": "rewards",
        "terminateds": "terminations",
        "truncateds": "truncations",
    }

    def __init__(self, view: View) -> None:
        super().__init__(view)
        if ("rewards",) not in view.schema or view.schema[("rewards",)].shape:
            raise ConfigError("Minari needs one reward a step, and rewards are never made up.")
        self.settle_successors(required=True)
        if broken := len(self.view.broken_successors()[0]):
            self.losses.append(f"{broken:,} steps have a `new_obs` that is not the next `obs`, which takes its place.")

    def write(self, path: Path) -> None:
        (path / "data").mkdir(parents=True)
        with self._h5py.File(path / "data/main_data.hdf5", "w", track_order=True) as file:
            for number, episode in enumerate(Columns(self.view).episodes({True: self.names, False: self.names})):
                group, steps = file.create_group(f"episode_{number}"), len(episode)
                group.attrs.update({"id": number, "total_steps": steps})
                group.create_group("infos")
                final = episode.pop("new_obs")
                episode["obs"] = map_leaves(lambda obs, new: np.concatenate([obs, new[-1:]]), episode["obs"], final)
                for key, leaf in flatten(episode).items():
                    group.create_dataset(self.path_of(key), data=leaf)
        name = re.sub(r"[^-\w]", "-", path.name)
        metadata = {
            "total_episodes": len(self.view),
            "total_steps": self.view.num_steps,
            "data_format": "hdf5",
            "jpeg_encoding": False,
            "observation_space": json.dumps(self._space("obs")),
            "action_space": json.dumps(self._space("actions")),
            "dataset_id": name if re.search(r"-v\d+$", name) else f"{name}-v0",
            "dataset_size": round((path / "data/main_data.hdf5").stat().st_size / 1e6, 1),
            "minari_version": _MINARI_VERSION,
        }
        (path / "data/metadata.json").write_text(json.dumps(metadata))

    def _space(self, name: str) -> Any:
        def compose(tree: Any) -> Any:
            if isinstance(tree, dict):
                return {"type": "Dict", "subspaces": {key: compose(member) for key, member in tree.items()}}
            return (
                {"type": "Tuple", "subspaces": list(map(compose, tree))}
                if isinstance(tree, tuple)
                else json.loads(tree)
            )

        return compose(nest({key[1:]: json.dumps(self._leaf_space(key)) for key in self.view.schema if key[0] == name}))

    def _leaf_space(self, key: Key) -> dict[str, Any]:
        dtype, shape = self.view.schema[key]
        if dtype.kind == "i" and not shape:
            stats = compute_stats(self.view, [str(key[0])], self.view.store.fetcher.cache).leaves[key]
            start = min(0, int(stats.min))
            return {"type": "Discrete", "dtype": "int64", "start": start, "n": int(stats.max) + 1 - start}
        low, high = self.view.bounds(key)
        return {"type": "Box", "dtype": dtype.name, "shape": shape, "low": low.tolist(), "high": high.tolist()}
