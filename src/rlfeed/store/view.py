"""A choice of a store's episodes. Nothing is copied."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import lz4.frame
import numpy as np
import pyarrow as pa
import xxhash

from rlfeed.batch import Array, Key, label
from rlfeed.errors import ConfigError, place, suggestion
from rlfeed.store import partition
from rlfeed.store.index import ENDINGS, STORED_SUCCESSOR, TERMINATED, TEXT_ID, changes, codes, offsets
from rlfeed.store.schema import CLOCK, SUCCESSOR_MASK, Spec, merge
from rlfeed.store.segments import RECORD
from rlfeed.store.store import Store


@dataclass(frozen=True, eq=False)
class View:
    """Episodes by their `numbers` in the store. Of each, `lengths` steps from step `starts` on."""

    store: Store
    numbers: Array
    starts: Array
    lengths: Array

    def __reduce__(self) -> tuple[Any, ...]:
        # Differences mostly repeat, so a view of a million episodes is small enough for a Ray task.
        differences = np.diff([self.numbers, self.starts, self.lengths], prepend=0).astype(np.int64)
        return _unpickled, (self.store, lz4.frame.compress(differences.tobytes()))

    @classmethod
    def whole(cls, store: Store) -> View:
        lengths = store.episodes["length"]
        return cls(store, np.arange(len(lengths)), np.zeros(len(lengths), np.int64), lengths)

    def __len__(self) -> int:
        return len(self.numbers)

    def select(self, positions: Array | slice) -> View:
        return View(self.store, self.numbers[positions], self.starts[positions], self.lengths[positions])

    def steps(self, start: int, stop: int) -> View:
        """A stretch of the view's steps, with its episodes laid end to end."""
        first = int(np.searchsorted(self.offsets, start, "right")) - 1
        last = int(np.searchsorted(self.offsets, stop))
        bounds = np.clip(self.offsets[first : last + 1], start, stop)
        skipped = bounds[:-1] - self.offsets[first:last]
        return View(self.store, self.numbers[first:last], self.starts[first:last] + skipped, np.diff(bounds))

    def shards(self, count: int) -> list[View]:
        bounds = partition.boundaries(self.lengths, count)
        return [self.steps(start, stop) for start, stop in itertools.pairwise(bounds)]

    def with_successors(self) -> View:
        """Without the last steps that have no successor."""
        lengths = self.lengths - ~self.has_successor
        return View(self.store, self.numbers, self.starts, lengths).select(np.flatnonzero(lengths))

    def of_policy(self, policy: str) -> View:
        names, places = self.store.policies
        if policy not in names:
            raise ConfigError(f"There is no policy {policy!r}. {suggestion(policy, names)}")
        return self.select(np.flatnonzero(places[self.numbers] == names.index(policy)))

    @functools.cached_property
    def offsets(self) -> Array:
        return offsets(self.lengths)

    @property
    def num_steps(self) -> int:
        return int(self.offsets[-1])

    @functools.cached_property
    def policies(self) -> list[str]:
        names, places = self.store.policies
        return [names[number] for number in np.flatnonzero(np.bincount(places[self.numbers]))]

    @functools.cached_property
    def schema(self) -> dict[Key, Spec]:
        """The stored leaves. Raises DataError if the view's policies have different spaces."""
        manifest, policies = self.store.manifest, self.policies or self.store.policies[0][:1]
        specs = merge(entry.layout for entry in manifest.segments if entry.layout.policy in policies)
        return {key: spec for key, spec in specs.items() if key[0] != CLOCK or manifest.own_clock}

    @functools.cached_property
    def reaches_end(self) -> Array:
        ends: Array = self.starts + self.lengths == self.store.episodes["length"][self.numbers]
        return ends

    @functools.cached_property
    def is_cut(self) -> bool:
        return bool(self.starts.any() or not self.reaches_end.all())

    @functools.cached_property
    def endings(self) -> Array:
        """The TERMINATED and TRUNCATED bits of each episode. A piece that stops early has neither."""
        return np.where(self.reaches_end, self.store.episodes["ending"][self.numbers], 0).astype(np.uint8)

    @functools.cached_property
    def has_successor(self) -> Array:
        """Whether each episode's last step has a `new_obs`."""
        stored = self.store.episodes["successor"][self.numbers] == STORED_SUCCESSOR
        found: Array = stored | ~self.reaches_end | (self.endings & TERMINATED != 0)
        return found

    @functools.cached_property
    def stores_successors(self) -> bool:
        """Whether the source recorded `new_obs` or final observations at all."""
        return bool(self.store.episodes["successor"].any() or any(s.successors for s in self.store.manifest.segments))

    @functools.cached_property
    def has_rewards(self) -> bool:
        layouts = {segment.layout for segment in self.store.manifest.segments}
        return any(leaf.key[0] == "rewards" for layout in layouts for leaf in layout.leaves)

    @functools.cached_property
    def default_columns(self) -> list[str]:
        """What a batch holds unless the user chooses."""
        rewards = ["rewards"] if any(key[0] == "rewards" for key in self.schema) else []
        new_obs = ["new_obs"] if rewards or self.stores_successors else []
        return ["obs", "actions", *rewards, *new_obs, "terminateds", "truncateds"]

    def all_columns(self, complete: bool | None = None) -> list[str]:
        """The columns that go with every step. `complete` says whether each has a successor. None asks the view."""
        names = list(dict.fromkeys([*self.default_columns, "eps_id", "t", *(str(key[0]) for key in self.schema)]))
        if "new_obs" not in names or (self.has_successor.all() if complete is None else complete):
            return names
        return [*names, SUCCESSOR_MASK] if self.stores_successors else [name for name in names if name != "new_obs"]

    @functools.cached_property
    def segments(self) -> Array:
        used = self.store.runs["segment"][self.store.episodes.runs_of(self.numbers)]
        return np.flatnonzero(np.bincount(used))

    @functools.cached_property
    def signatures(self) -> Array:
        """Four numbers an episode that follow from its content, and not from how it was read or stored."""
        episodes, runs = self.store.episodes, self.store.runs
        checksums = np.add.reduceat(runs["checksum"], episodes["first_run"], dtype=np.uint32)
        columns = (episodes["length"], episodes["ending"], checksums, runs["first_obs"][episodes["first_run"]])
        return np.stack([column[self.numbers].astype(np.uint64) for column in columns], axis=1)

    @functools.cached_property
    def fingerprint(self) -> str:
        total = xxhash.xxh3_128()
        for values in (self.signatures, self.starts, self.lengths, self.has_successor):
            total.update(np.ascontiguousarray(values).tobytes())
        return total.hexdigest()

    @functools.cached_property
    def content_key(self) -> str:
        """Changes with any byte that the view could serve. For naming what is derived from it."""
        total = xxhash.xxh3_128("".join(file.hash for file in self.store.manifest.files).encode())
        for values in (self.numbers, self.starts, self.lengths):
            total.update(np.ascontiguousarray(values).tobytes())
        return total.hexdigest()

    def extent(self) -> dict[str, int]:
        """Episodes, steps, and the bytes of the segments that a reader of this view needs."""
        size = sum(self.store.manifest.segments[number].size for number in self.segments)
        return {"episodes": len(self), "steps": self.num_steps, "bytes": size}

    def table(self, returns: Array) -> pa.Table:
        """The index as users see it."""
        store, first = self.store, self.store.episodes["first_run"][self.numbers]
        names, places = store.policies
        columns = {
            "eps_id": self.numbers,
            "length": self.lengths,
            "return": pa.array(returns) if self.has_rewards else pa.nulls(len(self), pa.float64()),
            "ending": pa.array(ENDINGS).take(self.endings),
            "source_id": self.source_ids(),
            "file": pa.array([source.name for source in store.manifest.sources]).take(store.runs["source"][first]),
            "record": store.runs["record"][first],
            "policy": pa.array(names).take(places[self.numbers]),
        }
        if len(names) > 1 or codes(store.runs["agent"]).max() > 1:
            columns["agent"] = _integers_if_possible(store.runs["agent"]).take(first)
            columns["env_episode"] = self._environment_episodes()[self.numbers]
        return pa.table(columns)

    def bounds(self, key: Key) -> tuple[Array, Array]:
        """The least and greatest values of a leaf: those that the source recorded, or else its type's."""
        dtype, shape = self.schema[key]
        widest = (
            (-np.inf, np.inf)
            if dtype.kind == "f"
            else (0, 1)
            if dtype.kind == "b"
            else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
        recorded = self.store.manifest.action_bounds.get(label(key), ([], []))
        low, high = (
            np.array([limit if v is None else v for v in values]).reshape(shape)
            if values and len(values) == np.prod(shape)
            else np.full(shape, limit)
            for values, limit in zip(recorded, widest, strict=True)
        )
        return low, high

    def seams(self) -> tuple[Array, Array, Array]:
        """Where two runs of an episode meet: the earlier run, the episode's position, and that run's last t."""
        counts = self.store.episodes["runs"][self.numbers]
        own = self.store.episodes.runs_of(self.numbers)
        position, ends = np.repeat(np.arange(len(self)), counts), offsets(self.store.runs["length"][own])
        t = ends[1:] - 1 - ends[offsets(counts)[:-1]][position]
        inside = np.flatnonzero(position[:-1] == position[1:])
        return own[inside], position[inside], t[inside]

    def broken_successors(self) -> tuple[Array, Array]:
        """The position and t of each step whose stored `new_obs` is not the next step's `obs`."""
        run, position, t = self.seams()
        final = self.store.runs["final_obs"][run]
        broken = (final != 0) & (final != self.store.runs["first_obs"][run + 1])
        return position[broken], t[broken]

    def origin(self, position: int, t: int = 0) -> str:
        """The file and the record that a step of an episode came from."""
        runs, own = self.store.runs, self.store.episodes.runs_of(self.numbers[position : position + 1])
        starts = offsets(runs["length"][own])
        place_in_episode = int(np.searchsorted(starts, t, "right")) - 1
        run = own[place_in_episode]
        record, row = int(runs["record"][run]), int(runs["row"][run])
        if later := t - int(starts[place_in_episode]):
            numbers = self.store.segments([runs["segment"][run]])[0].array(RECORD)
            record += int(numbers[row + later]) - int(numbers[row])
        source = self.store.manifest.sources[runs["source"][run]]
        return place(source.name, record, source.unit)

    def source_ids(self) -> pa.Array:
        runs = self.store.runs
        ids = runs["id"].cast(pa.string()) if runs.has(TEXT_ID).any() else _integers_if_possible(runs["id"])
        return ids.take(self.store.episodes["first_run"][self.numbers])

    def _environment_episodes(self) -> Array:
        """Agents that share an id share an episode. An agent's second use of an id is another one."""
        runs, first = self.store.runs, self.store.episodes["first_run"]
        ids, agents, policies = codes(runs["id"])[first], codes(runs["agent"])[first], self.store.policies[1]
        order = np.lexsort((policies, agents, ids))
        heads = np.where(changes(ids[order], agents[order], policies[order]), np.arange(len(order)), 0)
        uses = np.empty(len(order), np.int64)
        uses[order] = np.arange(len(order)) - np.maximum.accumulate(heads)
        _, appears, inverse = np.unique(uses << 32 | ids, return_index=True, return_inverse=True)
        numbers: Array = np.argsort(np.argsort(appears))[inverse]
        return numbers


def _unpickled(store: Store, differences: bytes) -> View:
    return View(store, *np.frombuffer(lz4.frame.decompress(differences), np.int64).reshape(3, -1).cumsum(axis=1))


def _integers_if_possible(texts: pa.Array) -> pa.Array:
    for kind in (pa.int64(), pa.uint64()):
        try:
            return texts.cast(kind)
        except pa.ArrowInvalid:
            continue
    return texts.cast(pa.string())
