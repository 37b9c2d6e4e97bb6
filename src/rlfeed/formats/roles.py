"""Which of a source's columns holds the observations, the actions and so on."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rlfeed.config import Config
from rlfeed.errors import DataError, suggestion
from rlfeed.sources.listing import natural_key

# For each role, in order of preference.
USUAL_NAMES = {
    "obs": ("obs", "observations", "observation", "observation.state", "state", "states"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "next.reward", "rews", "rew"),
    "new_obs": (
        "new_obs", "next_obs", "next_observations", "next_observation", "next.observation.state",
        "next.observation", "next_state", "next_states", "obs_next",
    ),
    "terminateds": (
        "terminateds", "terminated", "terminations", "terminals", "terminal", "is_terminal",
        "next.terminated", "dones", "done", "next.done",
    ),
    "truncateds": ("truncateds", "truncated", "truncations", "timeouts", "timeout", "next.truncated"),
    "eps_id": (
        "eps_id", "episode_id", "episode_index", "episode", "episode_idx", "ep_id", "traj_id", "trajectory_id",
    ),
    "t": ("t", "timestep", "time_step", "frame_index", "step_index", "step"),
    "agent": ("agent_index", "agent_id", "agent"),
}  # fmt: skip
_ANY_END = ("dones", "done", "next.done", "is_last", "dones_float", "episode_ends", "episode_end")
_START = ("is_first", "episode_starts", "episode_start")
_ENVIRONMENT = ("env_id", "env_index", "env_idx")
_NOT_TERMINAL = ("not_done", "not_dones", "not_terminal")
_HINTS = {"obs": "obs|state|feat", "actions": "act", "rewards": "rew", "eps_id": "epi|traj|_id$"}
_VECTORS = ("obs", "new_obs", "actions")
FLAGS = ("terminateds", "truncateds")


@dataclass(frozen=True)
class Source:
    """The columns behind a role. If `stacked`, they are joined into one vector."""

    names: tuple[str, ...]
    stacked: bool = False
    inverted: bool = False

    @property
    def is_done(self) -> bool:
        """True for the older flag that is set at a time limit too."""
        return "done" in self.names[0].lower()


def find_roles(names: Iterable[str], config: Config) -> dict[str, Source]:
    """Role -> source, for the roles that these columns fill. Don't change the result."""
    return _find_roles(tuple(dict.fromkeys(names)), tuple(config.columns.items()), config.episode_end)


def lacking_roles(names: Iterable[str], roles: Iterable[str]) -> str:
    """The message for data without a required column, with a map to paste."""
    found = list(dict.fromkeys(names))
    guesses = {role: [name for name in found if re.search(hint, name, re.I)] for role, hint in _HINTS.items()}
    pairs = [f"{role}: {_guess(matches)}" for role, matches in guesses.items() if matches or role in _VECTORS]
    return (
        f"has no column for {' or '.join(roles)}. Its columns are: {', '.join(found) or 'none'}. "
        f"Say which is which, for example:\n  columns: {{{', '.join(pairs)}}}"
    )


def add_source_names(known: dict[str, str], found: Mapping[str, str], file: str) -> None:
    """Raises DataError if a glob has stacked other columns than before, whose dimensions would then be mixed."""
    for role, names in found.items():
        if role.endswith("*") and known.get(role, names) != names:
            raise DataError(f"has {names} for {role[:-1]}, where other records have {known[role]}", file)
    known |= found


def plain(name: str) -> str:
    """A header as people type it, made comparable."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def _guess(matches: list[str]) -> str:
    if not matches:
        return "YOUR_COLUMN"
    numbered = [name for name in matches if name[-1].isdigit()]
    return repr(numbered[0].rstrip("0123456789") + "*" if len(numbered) > 1 else matches[0])


@functools.lru_cache(maxsize=256)
def _find_roles(
    names: tuple[str, ...], chosen: tuple[tuple[str, str | tuple[str, ...] | None], ...], episode_end: str | None
) -> dict[str, Source]:
    mapped = dict(chosen)
    roles = {role: _chosen(role, spec, names) for role, spec in chosen if spec}
    taken = {name for source in roles.values() for name in source.names}
    for role in USUAL_NAMES:
        if role not in mapped and (source := _usual(role, [n for n in names if n not in taken])):
            roles[role] = source
    if "terminateds" not in {*roles, *mapped}:
        going_on = (*_NOT_TERMINAL, "masks") if "dones_float" in names else _NOT_TERMINAL  # as jaxrl names it
        if flags := [name for name in names if plain(name) in going_on and name not in taken]:
            roles["terminateds"] = Source((flags[0],), inverted=True)
    # Environments that take turns are told apart as agents are. RLlib's ids do that already.
    if "agent" not in mapped and "agent_index" not in names:
        environments = [name for name in names if plain(name) in _ENVIRONMENT and name not in taken][:1]
        if environments:
            roles["agent"] = Source((*environments, *getattr(roles.get("agent"), "names", ())))
    if "eps_id" not in {*roles, *mapped} and (first := [n for n in names if plain(n) in _START]):
        roles["first"] = Source((first[0],))
    # Beside a terminal flag, these mark every end, so the others are time limits.
    if "truncateds" not in {*roles, *mapped} and ("terminateds" in roles or "terminateds" not in mapped):
        taken = {name for source in roles.values() for name in source.names}
        if last := [name for name in names if plain(name) in _ANY_END and name not in taken]:
            roles["last"] = Source((last[0],))
    if episode_end is not None:
        roles["episode_end"] = _chosen("episode_end", episode_end, names)
    return roles


def _chosen(role: str, spec: str | tuple[str, ...], names: tuple[str, ...]) -> Source:
    inverted = isinstance(spec, str) and spec.startswith("~")
    if inverted and role not in (*FLAGS, "episode_end"):
        raise DataError(f"`columns` inverts {role} with ~, but only a flag can be inverted")
    found: list[str] = []
    stacked = not isinstance(spec, str)
    for pattern in [spec.removeprefix("~")] if isinstance(spec, str) else spec:
        matches = [n for n in names if n == pattern] or [n for n in names if plain(n) == plain(pattern)]
        if not matches:
            stacked = True
            matches = [n for n in names if fnmatch.fnmatchcase(plain(n), plain(pattern))]
        if not matches:
            raise DataError(f"has no column {pattern!r} for {role}. {suggestion(pattern, names)}")
        found += sorted(matches, key=lambda name: natural_key(plain(name)))
    return Source(tuple(found), stacked, inverted)


def _usual(role: str, names: list[str]) -> Source | None:
    for usual in USUAL_NAMES[role]:
        matches = [n for n in names if n == usual] or [n for n in names if plain(n) == usual]
        if matches and usual == "state":  # it may as well be a status, such as RUNNING
            matches += [name for name in names if plain(name) in ("state_0", "state_1")][:1]
        if len(matches) > 1:
            raise DataError(f"both {matches[0]!r} and {matches[1]!r} could be {role}. Choose in `columns`.")
        if matches:
            return Source((matches[0],))
    for usual in USUAL_NAMES[role] if role in _VECTORS else ():
        numbered = re.compile(re.escape(usual) + r"([_.]?\d+|\[\d+\])")
        if matches := [name for name in names if numbered.fullmatch(plain(name))]:
            return Source(tuple(sorted(matches, key=lambda name: natural_key(plain(name)))), stacked=True)
    return None
