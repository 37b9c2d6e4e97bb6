"""Gives a fragment's columns their roles, and settles what each null cell means."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rlfeed.batch import Array, Key, column, label, named
from rlfeed.config import Config
from rlfeed.dtypes import blanks, joint_type, least_type, nullable, overflows
from rlfeed.errors import DataError, brief
from rlfeed.formats.base import Fragment
from rlfeed.formats.roles import FLAGS, Source, find_roles, lacking_roles, plain
from rlfeed.store.index import CLOSING, DECLARED, ENDS, STARTS, TERMINATED, TRUNCATED
from rlfeed.store.schema import CLOCK, SUCCESSOR_MASK

_TIME_LIMIT = "TimeLimit.truncated"
_RLDS_MARKS = {"is_first", "is_last", "is_terminal"}
_RESERVED = {"obs", "actions", "rewards", "new_obs", *FLAGS, "eps_id", "t", CLOCK, "_record"}


@dataclass
class Rows:
    """Steps in source order. `successors` has the keys of `obs`, and is empty without a `new_obs`."""

    columns: dict[Key, Array]
    successors: dict[Key, Array]
    has_successor: Array
    ids: Array | None
    agents: Array | None
    t: Array | None
    flags: Array
    faults: list[tuple[Array, Callable[[int], str]]]
    """The bad rows of each kind, and how to tell what is wrong with one."""
    source_names: dict[str, str] = field(default_factory=dict)


def assign_roles(fragment: Fragment, config: Config) -> Rows:
    """Raises DataError for a fault of the columns as a whole."""
    return _Assignment(fragment, config).rows()


class _Assignment:
    def __init__(self, fragment: Fragment, config: Config) -> None:
        self._fragment, self._config, self._count = fragment, config, len(fragment.records)
        self._by_name: dict[str, dict[Key, Array]] = {}
        for key, leaf in fragment.columns.items():
            self._by_name.setdefault(str(key[0]), {})[key] = _storable(key, leaf)
        self._roles = find_roles(self._by_name, config)
        if lacking := [role for role in ("obs", "actions") if role not in self._roles]:
            raise DataError(lacking_roles(self._by_name, lacking))
        self._faults: list[tuple[Array, Callable[[int], str]]] = []
        self._closing = self._absent("actions", np.all)
        if "rewards" in self._roles:
            self._closing &= self._absent("rewards", np.all)
        if not fragment.declared and self._by_name.keys() >= _RLDS_MARKS and "new_obs" not in self._roles:
            self._closing |= self._filled_in_last_rows()

    def rows(self) -> Rows:
        self._require("obs", np.all if self._roles["obs"].stacked else np.any, on_closing_rows=True)
        actions = self._leaves("actions")
        if any(leaf.dtype.kind != "f" or leaf.ndim > 1 + self._roles["actions"].stacked for leaf in actions.values()):
            self._require("actions", np.any)
        has_successor = self._successor_mask()
        columns, successors = self._observations(has_successor)
        columns |= named("actions", actions)
        if "rewards" in self._roles:
            columns |= named("rewards", {k: self._numeric("rewards", v) for k, v in self._leaves("rewards").items()})
        t = self._clock(columns)
        for key, leaf in self._other_columns().items():
            columns[key] = leaf
        for leaves in (columns, successors):
            for key in leaves:
                leaves[key] = self._cast(key, leaves[key])
        ids, agents = self._identity("eps_id"), self._identity("agent")
        names = {role: source.names[0] for role, source in self._roles.items() if not source.stacked}
        for role, spec in self._config.columns.items():
            if isinstance(spec, str) and role in self._roles and self._roles[role].stacked:
                names[f"{role}*"] = ", ".join(map(plain, self._roles[role].names))
        return Rows(columns, successors, has_successor, ids, agents, t, self._flags(), self._faults, names)

    def _filled_in_last_rows(self) -> Array:
        """RLDS gives the final observation a row, with zeros for its action and reward."""
        keys = [
            ("is_first",),
            *(key for role in ("actions", "rewards") if role in self._roles for key in self._keys(role)),
        ]
        cells = [self._fragment.columns.get(key, np.ones(self._count)) for key in [("is_last",), *keys]]
        is_last, *others = ((leaf.reshape(self._count, -1) != 0).any(axis=1) for leaf in cells)
        return np.asarray(is_last & ~np.any(others, axis=0))

    def _keys(self, role: str) -> list[Key]:
        return [key for name in self._roles[role].names for key in self._by_name[name]]

    def _absent(self, role: str, combine: Any) -> Array:
        masks = [self._fragment.missing.get(key) for key in self._keys(role)]
        none = np.zeros(self._count, bool)
        if all(mask is None for mask in masks):
            return none
        return np.asarray(combine([none if mask is None else mask for mask in masks], axis=0))

    def _require(self, role: str, combine: Any, on_closing_rows: bool = False) -> None:
        absent = self._absent(role, combine)
        masks = {key: self._fragment.missing[key] for key in self._keys(role) if key in self._fragment.missing}

        def tell(row: int) -> str:
            return f"has no value in {', '.join([label(key) for key, mask in masks.items() if mask[row]][:3])!r}"

        self._faults.append((absent if on_closing_rows else absent & ~self._closing, tell))

    def _leaf(self, key: Key, unused: Array | None = None) -> Array:
        """A leaf with its null cells marked, but for those in rows where nothing reads them."""
        leaf, missing = self._by_name[str(key[0])][key], self._fragment.missing.get(key)
        if missing is None or leaf.dtype.kind not in "biu":
            return leaf
        if not (gaps := missing & ~(self._closing if unused is None else unused)).any():
            return leaf
        try:
            is_cast = str(key[0]) in self._config.dtypes
            leaf = leaf.astype(np.float64 if is_cast else nullable(key, leaf.dtype, least_type(leaf)))
        except DataError as error:
            cause = error.cause
            self._faults.append((gaps, lambda _: cause))
            return leaf
        leaf[missing] = blanks((), leaf.dtype)
        return leaf

    def _leaves(self, role: str, unused: Array | None = None) -> dict[Key, Array]:
        source = self._roles[role]
        # A row without an action is refused or closes its episode, so actions keep their type.
        unused = np.ones(self._count, bool) if role == "actions" else unused
        leaves = {key: self._leaf(key, unused) for key in self._keys(role)}
        if not source.stacked:
            return column(leaves, source.names[0])
        parts = [self._numeric(role, leaf, key).reshape(self._count, -1) for key, leaf in leaves.items()]
        return {(): np.concatenate(parts, axis=1, dtype=joint_type(parts), casting="unsafe")}

    def _numeric(self, role: str, leaf: Array, key: Key = ()) -> Array:
        if leaf.dtype.kind not in "biuf":
            found = next((value for value in leaf.ravel() if value is not None), None)
            name = label(key) or self._roles[role].names[0]
            raise DataError(f"column {name!r} holds {brief(found)}, but {role} must be numbers")
        return leaf[:, 0] if leaf.shape[1:] == (1,) else leaf

    def _single(self, role: str) -> Array:
        keys = self._keys(role)
        leaf = self._by_name[str(keys[0][0])][keys[0]]
        if len(keys) > 1 or leaf.size != self._count:
            raise DataError(f"column {keys[0][0]!r} must hold one value a step to be {role}")
        return leaf.reshape(-1)

    def _successor_mask(self) -> Array:
        if "new_obs" not in self._roles:
            return np.zeros(self._count, bool)
        mask: Array = ~self._absent("new_obs", np.all if self._roles["new_obs"].stacked else np.any)
        if SUCCESSOR_MASK in self._by_name:
            mask &= self._by_name[SUCCESSOR_MASK][(SUCCESSOR_MASK,)] != 0
        return mask & ~self._closing

    def _observations(self, has_successor: Array) -> tuple[dict[Key, Array], dict[Key, Array]]:
        obs = named("obs", self._leaves("obs", self._absent("obs", np.all)))
        if "new_obs" not in self._roles:
            return obs, {}
        new_obs = named("obs", self._leaves("new_obs", ~has_successor))
        shapes = [{label(key): leaf.shape[1:] for key, leaf in leaves.items()} for leaves in (obs, new_obs)]
        if shapes[0] != shapes[1]:
            raise DataError(f"obs and new_obs differ in shape: {shapes[0]} against {shapes[1]}")
        for key in obs:
            if obs[key].dtype != new_obs[key].dtype:
                pair = obs[key], new_obs[key]
                dtype = joint_type(pair)
                obs[key], new_obs[key] = (leaf.astype(dtype, copy=False) for leaf in pair)
        return obs, {key: new_obs[key] for key in obs}

    def _other_columns(self) -> dict[Key, Array]:
        kept_too = {"agent", "first", "last", *(("terminateds", "episode_end") if self._config.episode_end else ())}
        used = {name for role, source in self._roles.items() if role not in kept_too for name in source.names}
        return {
            (f"{name}_in_source" if name in _RESERVED else name, *key[1:]): self._leaf(key)
            for name, leaves in self._by_name.items()
            if name not in used and name != SUCCESSOR_MASK
            for key in leaves
        }

    def _cast(self, key: Key, leaf: Array) -> Array:
        name = str(key[0])
        spellings = [label(key), name, *(self._roles[name].names if name in self._roles else ())]
        dtype = next((self._config.dtypes[s] for s in spellings if s in self._config.dtypes), None)
        if dtype is None and name in ("obs", "actions") and leaf.dtype == object and _is_quoted_number(leaf[:8]):
            raise DataError(
                f"column {label(key)!r} holds numbers written as text, such as {brief(leaf[0])}. "
                f"Set `dtypes: {{{name}: float32}}` to convert them, or `object` to keep them."
            )
        if dtype is None or dtype == "object":
            return leaf
        try:
            values = np.asarray(leaf.tolist()) if leaf.dtype == object else leaf
            with np.errstate(invalid="ignore", over="ignore"):
                cast = values.astype(dtype, copy=False)
        except (ValueError, TypeError, OverflowError) as error:
            raise DataError(f"column {name!r} can't be cast to {dtype}: {error}") from None
        if values.dtype.kind in "iuf" and not np.can_cast(values.dtype, dtype):
            bad = overflows(values, cast).reshape(self._count, -1).any(axis=1) & ~self._closing
            self._faults.append(
                (bad, lambda row: f"column {name!r} holds {brief(values[row].tolist())}, which {dtype} can't")
            )
        return _storable(key, cast)

    def _identity(self, role: str) -> Array | None:
        if role not in self._roles:
            return None
        if len(self._roles[role].names) > 1:  # several columns that name an episode together
            parts = [self._by_name[str(key[0])][key].tolist() for key in self._keys(role)]
            return np.array(["/".join(map(str, row)) for row in zip(*parts, strict=True)], object)
        values = self._single(role)
        self._require(role, np.any, on_closing_rows=True)
        if values.dtype.kind == "f":
            self._faults.append((np.isnan(values), lambda _: f"has no value in {self._roles[role].names[0]!r}"))
            whole = np.nan_to_num(values, posinf=0.5, neginf=0.5)
            if (whole == np.trunc(whole)).all() and np.abs(whole).max() < 2**63:
                return whole.astype(np.int64)
        if values.dtype == object and set(map(type, values)) != {str}:
            return np.array([str(value) for value in values], object)
        return values

    def _clock(self, columns: dict[Key, Array]) -> Array | None:
        if "t" not in self._roles:
            return None
        values = self._single("t")
        self._require("t", np.any)
        if values.dtype == object:
            try:
                with warnings.catch_warnings(action="ignore"):  # that an offset becomes UTC
                    values = np.array(values.tolist(), "datetime64[us]")
            except (ValueError, TypeError, AttributeError) as error:
                raise DataError(
                    f"column {self._roles['t'].names[0]!r} must hold numbers or ISO times: {error}"
                ) from None
        columns[(CLOCK,)] = values
        t = (values.view(np.int64) if values.dtype.kind in "Mm" else values).astype(np.float64)
        self._faults.append((~np.isfinite(t) & ~self._closing, lambda _: "has no value for `t`"))
        t[self._absent("t", np.any)] = np.nan
        return t

    def _flag(self, role: str) -> Array:
        source: Source | None = self._roles.get(role)
        if source is None:
            return np.zeros(self._count, bool)
        values, absent = self._numeric(role, self._single(role)), self._absent(role, np.any)
        if values.dtype != bool:
            bad = (values != 0) & (values != 1) & ~absent
            name = source.names[0]
            self._faults.append((bad, lambda row: f"column {name!r} holds {values[row]}, which is not true or false"))
        flag: Array = ((values != 0) != source.inverted) & ~absent
        return flag

    def _time_limits(self) -> Array:
        limits = np.zeros(self._count, bool)
        for key, leaf in self._fragment.columns.items():
            if str(key[-1]).endswith(_TIME_LIMIT) and leaf.size == self._count:
                limits |= leaf.reshape(-1) == 1
            elif key in (("infos",), ("info",)) and leaf.dtype == object:
                limits |= [
                    type(info) is dict and _TIME_LIMIT in info and bool(info[_TIME_LIMIT]) for info in leaf.tolist()
                ]
        return limits

    def _flags(self) -> Array:
        terminated, truncated = self._flag("terminateds"), self._flag("truncateds") | self._time_limits()
        if "terminateds" in self._roles and self._roles["terminateds"].is_done:
            terminated &= ~truncated
        truncated |= self._flag("last") & ~terminated
        ends = terminated | truncated
        if "episode_end" in self._roles:
            ends = self._flag("episode_end")
            terminated &= ends
            truncated = ends & (truncated | ~terminated)
        flags = np.full(self._count, DECLARED * self._fragment.declared, np.uint8)
        marks = {TERMINATED: terminated, TRUNCATED: truncated, ENDS: ends, CLOSING: self._closing}
        for bit, flag in (marks | ({STARTS: self._flag("first")} if "first" in self._roles else {})).items():
            flags |= flag.view(np.uint8) * np.uint8(bit)
        return flags


def _is_quoted_number(cells: Array) -> bool:
    try:
        values = np.array(cells.tolist())
        return values.dtype.kind == "U" and bool(values.astype(float).size)
    except ValueError:
        return False


def _storable(key: Key, leaf: Array) -> Array:
    kind = leaf.dtype.kind
    if kind in "US":
        leaf = leaf.astype(str).astype(object)
    elif kind not in "biufMmO" or leaf.dtype.itemsize > 8:
        raise DataError(f"column {label(key)!r} has the unsupported type {leaf.dtype}. List it in `exclude`.")
    if leaf.dtype == object and leaf.ndim > 1:
        return np.fromiter(leaf.tolist(), object, len(leaf))
    return leaf if leaf.dtype.isnative else leaf.astype(leaf.dtype.newbyteorder("="))
