"""Columns by name: the stored ones, and those that follow from them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlfeed.batch import Array, Batch, Key, nest, split_rows
from rlfeed.dtypes import blanks
from rlfeed.errors import ConfigError, suggestion
from rlfeed.sampling import kernels
from rlfeed.sampling.steps import Cursor, Steps
from rlfeed.store.index import TERMINATED, TRUNCATED, offsets
from rlfeed.store.schema import SUCCESSOR_MASK
from rlfeed.store.view import View

RETURNS = ("returns_to_go", "discounted_returns_to_go")
Leaves = dict[Key, Array]
Plan = Mapping[str, tuple[str, Cursor]]
"""For each column to make: the column to read, and where."""
_SCAN_BYTES = 4 * 2**20
_LONG_STRETCH = 4
_FLAG_BITS = {"terminateds": np.uint8(TERMINATED), "truncateds": np.uint8(TRUNCATED)}


class Columns:
    def __init__(self, view: View) -> None:
        self.view, self.steps = view, Steps(view)
        self.stored: dict[str, list[Key]] = {}
        for key in view.schema:
            self.stored.setdefault(str(key[0]), []).append(key)
        self._returns: dict[float, Leaves] = {}

    def check(self, names: Sequence[str], also: Sequence[str] = (), made: Sequence[str] = ()) -> list[str]:
        """`also` can be derived. `made` are in every batch, and hide stored columns of the same names."""
        known = [*self.stored, "new_obs", *_FLAG_BITS, "eps_id", "t", *also, *made]
        known += RETURNS if "rewards" in self.stored else ()
        names = [names] if isinstance(names, str) else list(dict.fromkeys(names))
        for name in names:
            if name in made:
                refuse_if_stored(name, self.view)
            if name not in known and not self._keys(str(name)):
                hint = "The data has no rewards." if name in ("rewards", *RETURNS) else suggestion(str(name), known)
                raise ConfigError(f"There is no column {name!r}. {hint}")
        if not names:
            raise ConfigError("`columns` is empty.")
        return names

    def open(self, names: Sequence[str]) -> None:
        """Fetch and map all that reading these columns anywhere in the view needs."""
        self.steps.open(key for name in names for key in self._keys(name))

    def step_bytes(self, names: Sequence[str]) -> int:
        specs = [self.view.schema[key] for name in names for key in self._keys(name)]
        return 8 + sum(
            int(np.prod(spec.shape)) * (64 if spec.dtype == object else spec.dtype.itemsize) for spec in specs
        )

    def read(self, plan: Plan, gamma: float = 1.0, adjacent: bool = False) -> Leaves:
        leaves: Leaves = {}
        requests, targets = [], []
        for name, (source, at) in plan.items():
            keys = self._keys(source)
            for key in keys:
                targets.append((name, *key[1:]))
                requests.append((key, at.nexts if source == "new_obs" else at.rows))
                leaves[targets[-1]] = at.rows  # holds the column's place in the order
            if not keys:
                leaves |= {(name, *rest): leaf for rest, leaf in self._derive(source, at, gamma).items()}
        leaves.update(zip(targets, self.steps.gather(requests, adjacent), strict=True))
        return leaves

    def stretches(self, names: Sequence[str], episodes: Array, starts: Array, lengths: Array) -> Leaves:
        """Consecutive steps of each of these episodes, end to end. A missing successor is blank."""
        at = self.steps.walk(episodes, starts, lengths)
        leaves = self.read({name: (name, at) for name in names}, adjacent=len(at.t) >= _LONG_STRETCH * len(episodes))
        if SUCCESSOR_MASK in names:
            for key, leaf in leaves.items():
                if key[0] == "new_obs":
                    leaf[at.nexts == 0] = blanks((), leaf.dtype)
        return leaves

    def scan(self, names: Sequence[str], chunk_bytes: int = _SCAN_BYTES) -> Iterator[Leaves]:
        """All the view's steps in order, a bounded number at a time."""
        self.open(names)
        view, rows = self.view, max(1, chunk_bytes // (32 + self.step_bytes(names)))
        for start in range(0, view.num_steps, rows):
            part = view.steps(start, min(start + rows, view.num_steps))
            first = int(np.searchsorted(view.offsets, start, "right")) - 1
            yield self.stretches(names, np.arange(first, first + len(part)), part.starts, part.lengths)

    def episodes(self, names: Mapping[bool, Sequence[str]]) -> Iterator[Batch]:
        """Each episode in turn, with the columns in `names[whether its last step has a successor]`."""
        view, every = self.view, list(dict.fromkeys([*names[True], *names[False]]))
        self.open(every)
        first, rows = 0, _SCAN_BYTES // 2 // self.step_bytes(every)
        while first < len(view):
            stop = max(first + 1, int(np.searchsorted(view.offsets, view.offsets[first] + rows, "right")) - 1)
            own = slice(first, stop)
            columns = nest(self.stretches(every, np.arange(first, stop), view.starts[own], view.lengths[own]))
            bounds = (view.offsets[first : stop + 1] - view.offsets[first]).tolist()
            for complete, episode in zip(
                view.has_successor[own].tolist(), split_rows(Batch(columns), bounds), strict=True
            ):
                yield episode if names[complete] == every else Batch({name: episode[name] for name in names[complete]})
            first = stop

    def returns(self, gamma: float) -> Leaves:
        """Each step's return to go, by the keys under `rewards`, over the view's episodes taken whole."""
        if gamma not in self._returns:
            whole = Columns(View.whole(self.view.store).select(self.view.numbers)) if self.view.is_cut else self
            chunks = list(whole.scan(["rewards"]))
            found = {}
            for key in chunks[0]:
                sums = np.concatenate([chunk[key] for chunk in chunks], dtype=np.float64)
                kernels.accumulate_backwards(sums.reshape(len(sums), -1), self._whole_offsets, gamma)
                found[key[1:]] = sums.astype(float_type(chunks[0][key].dtype), copy=False)
            self._returns[gamma] = found
        return self._returns[gamma]

    @functools.cached_property
    def _whole_offsets(self) -> Array:
        return offsets(self.view.store.episodes["length"][self.view.numbers])

    def _keys(self, name: str) -> list[Key]:
        name = "obs" if name == "new_obs" else name
        return self.stored.get(name) or self.stored.get(name.removesuffix("_in_source"), [])

    def _derive(self, name: str, at: Cursor, gamma: float) -> Leaves:
        if name in _FLAG_BITS:
            return {(): at.endings & _FLAG_BITS[name] != 0}
        if name == SUCCESSOR_MASK:
            return {(): at.nexts != 0}
        if name == "t":
            return {(): np.maximum(at.t, 0)}
        episode = at.episode if at.t.ndim == 1 else np.broadcast_to(at.episode[:, None], at.t.shape)
        if name == "eps_id":
            return {(): self.view.numbers.take(episode)}
        places = self._whole_offsets.take(episode) + np.maximum(at.t, 0)
        leaves = {key: sums.take(places, 0) for key, sums in self.returns(gamma if name == RETURNS[1] else 1.0).items()}
        for leaf in leaves.values() if at.t.ndim > 1 else ():
            leaf[at.t < 0] = 0
        return leaves


def refuse_if_stored(name: str, view: View) -> None:
    if any(key[0] == name for key in view.schema):
        raise ConfigError(
            f"These batches always have a {name!r} of their own, and the data has one too. "
            f"Leave it out of `columns`, and ask for '{name}_in_source' to get the stored one."
        )


def float_type(dtype: np.dtype[np.generic]) -> type[np.floating]:
    """The type of sums and scalings of such values."""
    return np.float64 if dtype == np.float64 else np.float32
