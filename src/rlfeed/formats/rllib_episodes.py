"""RLlib's episode recordings: each cell is the msgpack-numpy state of a SingleAgentEpisode."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

# RLlib replaces `msgpack.unpackb` with msgpack-numpy's, which runs the pickles in object arrays.
from msgpack._cmsgpack import unpackb

from rlfeed.batch import Array, Key, flatten
from rlfeed.errors import DataError
from rlfeed.formats import pickles
from rlfeed.formats.base import DEFAULT_POLICY, Fragment, Reading
from rlfeed.formats.cells import Columns, objects
from rlfeed.formats.episodes import episode_fragments


def stored_episode_fragments(cells: list[bytes], numbers: Array, reading: Reading) -> Iterator[Fragment]:
    def decode(span: slice) -> list[Fragment]:
        return [part for cell, n in zip(cells[span], numbers[span], strict=True) for part in _decode(cell, n, reading)]

    return reading.isolate(numbers, decode)


def _decode(cell: bytes, number: int, reading: Reading) -> list[Fragment]:
    try:
        state = unpackb(cell, object_hook=_numpy_value, strict_map_key=False)
        agents = state.get("agent_episodes", {None: state})
        states = agents.values() if isinstance(agents, dict) else [agent for _, agent in agents]
        return [fragment for agent in states for fragment in _agent_fragments(agent, number, reading)]
    except DataError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, SyntaxError) as error:
        raise DataError(f"is not an RLlib episode ({type(error).__name__}: {error})") from None


def _agent_fragments(state: dict[str, Any], number: int, reading: Reading) -> Iterator[Fragment]:
    columns = Columns(reading.config)
    buffers = {"obs": state["observations"], "actions": state["actions"], "rewards": state["rewards"]}
    for name, buffer in (buffers | {"infos": state.get("infos")} | (state.get("extra_model_outputs") or {})).items():
        if buffer:
            _add_buffer(columns, (name,), buffer)
    steps = len(next((leaf for key, leaf in columns.leaves.items() if key[0] == "actions"), ()))
    extras = {
        "eps_id": state.get("multi_agent_episode_id") or state["id_"],
        "t": np.arange(steps) + state.get("t_started", 0),
        "terminateds": bool(state["is_terminated"]),
        "truncateds": bool(state["is_truncated"]),
    }
    if state.get("agent_id") is not None:
        extras["agent_id"] = str(state["agent_id"])
    for fragment in episode_fragments(columns.leaves | flatten(extras), number, reading) if steps else ():
        # A stored episode may be one chunk of a longer one, so its id and `t` decide.
        fragment.declared, fragment.policy = False, str(state.get("module_id") or DEFAULT_POLICY)
        yield fragment


def _add_buffer(columns: Columns, key: Key, buffer: dict[str, Any]) -> None:
    data, lookback, space = buffer["data"], buffer["lookback"], buffer.get("space")
    if buffer["finalized"] and not columns.is_opaque(key):
        columns.leaves |= {k: np.asarray(leaf)[lookback:] for k, leaf in flatten(_tuples(data, space), key).items()}
    elif space and space["space"] in ("dict", "tuple"):
        columns.add(key, [_tuples(cell, space) for cell in data[lookback:]])
    else:
        columns.add(key, objects(data)[lookback:].tolist())


def _tuples(value: Any, space: dict[str, Any] | None) -> Any:
    """msgpack writes a tuple as a list. The space tells which lists were tuples."""
    if space and space["space"] == "tuple" and isinstance(value, list):
        return tuple(map(_tuples, value, space["spaces"]))
    if space and space["space"] == "dict" and isinstance(value, dict):
        return {name: _tuples(member, space["spaces"].get(name)) for name, member in value.items()}
    return value


def _numpy_value(fields: dict[Any, Any]) -> Any:
    if b"nd" not in fields:
        return fields
    if fields.get(b"kind") == b"O":  # msgpack-numpy's own decoder would run this pickle
        return pickles.unpickle(fields[b"data"])
    values = np.frombuffer(fields[b"data"], str(fields[b"type"]))
    return values.reshape(fields[b"shape"]) if fields[b"nd"] else values[0]
