"""Minari datasets, in HDF5, Arrow or Parquet. The spaces come from metadata.json, never from an environment."""

from __future__ import annotations

import io
import json
import posixpath
import re
from collections.abc import Iterator, Set
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlfeed.batch import Array, Key, label
from rlfeed.errors import DataError, require
from rlfeed.formats.arrays import HDF5_SUFFIXES, ArrayFormat, Group
from rlfeed.formats.base import Fragment, Reading, Split
from rlfeed.formats.cells import Columns
from rlfeed.formats.episodes import episode_fragments
from rlfeed.formats.tables import add_arrow
from rlfeed.sources.files import SourceFile

_PART = re.compile(r"(.*)/(\d+)/part-\d+\.(arrow|parquet)")
_EPISODE = re.compile(r"episode_(\d+)")
_JPEG = b"\xff\xd8\xff"
Spaces = dict[Key, dict[str, Any]]


class Minari(ArrayFormat):
    suffixes = ()

    def claims(self, name: str, neighbours: Set[str]) -> bool:
        part = _PART.fullmatch(name)
        return name.endswith("/main_data.hdf5") or bool(part and f"{part[1]}/metadata.json" in neighbours)

    def accompanies(self, name: str, neighbours: Set[str]) -> bool:
        folder, base = posixpath.split(name)
        beside = ("main_data.hdf5", "part-0.arrow", "part-0.parquet", "0/part-0.arrow", "0/part-0.parquet")
        is_described = base == "metadata.json" and any(f"{folder}/{data}" in neighbours for data in beside)
        return is_described or base == "namespace_metadata.json"

    def matches(self, root: Group) -> bool:
        return bool(root.names) and all(map(_EPISODE.fullmatch, root.names))

    def read(self, split: Split, reading: Reading) -> Iterator[Fragment]:
        part = _PART.fullmatch(split.file.name)
        if part is None or split.file.suffix in HDF5_SUFFIXES:
            return super().read(split, reading)
        reading.unit = "episode"
        spaces = _read_spaces(split.file, "../metadata.json", reading)
        return _episode(_table_leaves(split.file, reading), int(part[2]), spaces, reading)

    def fragments(self, root: Group, split: Split, reading: Reading) -> Iterator[Fragment]:
        spaces = _read_spaces(split.file, "metadata.json", reading)
        numbers = sorted(int(match[1]) for match in map(_EPISODE.fullmatch, root.names) if match)
        for position in split.share(len(numbers)):
            yield from _episode(root[f"episode_{numbers[position]}"].leaves(), numbers[position], spaces, reading)


def _episode(stored: dict[Key, Any], number: int, spaces: Spaces, reading: Reading) -> Iterator[Fragment]:
    leaves: dict[Key, Any] = {("eps_id",): number}
    for key, leaf in stored.items():
        key = tuple_positions(key, spaces)
        shape = tuple(spaces.get(key, {}).get("shape", leaf.shape[1:]))
        if key[0] in ("observations", "actions") and _is_jpeg(leaf, shape):
            leaf = _Frames(leaf)
        elif shape != leaf.shape[1:] and isinstance(leaf, np.ndarray):
            leaf = leaf.reshape(len(leaf), *shape)
        leaves[key] = leaf
    # Both back ends may list a dict's keys in another order than the space does.
    order = {key: position for position, key in enumerate(spaces)}
    leaves = dict(sorted(leaves.items(), key=lambda item: order.get(item[0], len(order))))
    steps = next((leaf.shape[0] for key, leaf in leaves.items() if key[0] == "actions"), 0)
    for key, leaf in leaves.items():
        if key[0] == "observations" and steps and leaf.shape[0] != steps + 1:
            return reading.refuse(number, f"{steps} actions need {steps + 1} observations, not {leaf.shape[0]}")
    yield from episode_fragments(leaves, number, reading)


def tuple_positions(key: Key, spaces: Spaces) -> Key:
    found: Key = ()
    for name in map(str, key):
        in_tuple = re.fullmatch(r"_index_\d+", name) or spaces.get(found, {}).get("type") == "Tuple"
        found += (int(name.removeprefix("_index_")) if in_tuple else name,)
    return found


def _table_leaves(file: SourceFile, reading: Reading) -> dict[Key, Array]:
    try:
        with file.random_access() as source:
            table = pq.ParquetFile(source).read() if file.suffix == ".parquet" else pa.ipc.open_file(source).read_all()
        table.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"is not a readable Minari episode: {error}", file.name) from None
    columns = Columns(reading.config)
    for name in table.column_names:
        values = table[name].combine_chunks()
        if name == "infos":
            _add_infos(columns, (name,), values)
        else:  # all but the observations end in a row of padding
            add_arrow(columns, (name,), values if name == "observations" else values[:-1])
    return columns.leaves


def _add_infos(columns: Columns, key: Key, infos: pa.StructArray) -> None:
    for field, values in zip(infos.type, infos.flatten(), strict=True):
        child = (*key, field.name)
        if pa.types.is_struct(field.type):
            _add_infos(columns, child, values)
            continue
        add_arrow(columns, child, values)
        if b"shape" in (field.metadata or {}) and child in columns.leaves:
            shape = [int(size) for size in field.metadata[b"shape"].split(b",") if size]
            columns.leaves[child] = columns.leaves[child].reshape(len(values), *shape)


def _read_spaces(file: SourceFile, path: str, reading: Reading) -> Spaces:
    spaces: Spaces = {}
    try:
        metadata = json.loads(file.beside(path) or b"{}")
        for column, name in (("observations", "observation_space"), ("actions", "action_space")):
            if name in metadata:
                _add_space(spaces, (column,), json.loads(metadata[name]))
        for key, space in spaces.items():
            if key[0] == "actions" and space["type"] == "Box":
                reading.action_bounds[label(key)] = (np.ravel(space["low"]).tolist(), np.ravel(space["high"]).tolist())
    except (ValueError, TypeError, KeyError) as error:
        raise DataError(f"its {path} is damaged: {error}", file.name) from None
    return spaces


def _add_space(spaces: Spaces, key: Key, space: dict[str, Any]) -> None:
    spaces[key] = space
    members = space.get("subspaces", {})
    for name, member in members.items() if isinstance(members, dict) else enumerate(members):
        _add_space(spaces, (*key, name), member)


def _is_jpeg(leaf: Any, shape: tuple[int, ...]) -> bool:
    """The metadata can't be trusted to say, so the bytes decide."""
    could_be = leaf.dtype == object or (leaf.dtype == np.uint8 and len(leaf.shape) == 2 and len(shape) != 1)
    if not could_be or not leaf.shape[0]:
        return False
    first = leaf[:1][0]
    return isinstance(first, bytes | np.ndarray) and bytes(first[:3]) == _JPEG


class _Frames:
    """JPEG frames, decoded as they are sliced."""

    def __init__(self, encoded: Any) -> None:
        self._encoded = encoded
        first = self[:1]
        self.shape, self.dtype = (encoded.shape[0], *first.shape[1:]), first.dtype

    def __getitem__(self, rows: slice) -> Array:
        image = require("PIL.Image", "hdf5")
        return np.stack([image.open(io.BytesIO(bytes(frame)), formats=["JPEG"]) for frame in self._encoded[rows]])
