"""Writes episodes in each format: with the format's own writer where it installs beside RLlib, else by its layout."""

import csv
import json
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rlfeed.batch import flatten, map_leaves, slice_rows, unbatch
from rlfeed.formats.pickles import pack
from rlfeed.testing import to_steps


def states(episode):
    return map_leaves(lambda obs, new: np.concatenate([obs, new[-1:]]), episode["obs"], episode["new_obs"])


def batch_lines(steps, cuts, packed=False):
    """SampleBatch lines that divide `steps` at these rows."""
    for start, stop in zip([0, *cuts], [*cuts, None], strict=True):
        rows = slice_rows(steps, slice(start, stop))
        cells = {
            name: pack(values) if packed and "obs" in name else map_leaves(np.ndarray.tolist, values)
            for name, values in rows.items()
        }
        yield json.dumps({"type": "SampleBatch", **cells}) + "\n"


def rows(steps):
    return [map_leaves(lambda value: value.tolist(), row) for row in unbatch(steps)]


def sample_batches(episodes, path, per_line=7, first_id=0):
    steps = to_steps(episodes)
    steps["eps_id"] += first_id
    Path(path).write_text("".join(batch_lines(steps, range(per_line, len(steps["t"]), per_line), packed=True)))
    return path


def rllib_json(episodes, folder):
    from ray.rllib.offline import JsonWriter
    from ray.rllib.policy.sample_batch import SampleBatch

    writer = JsonWriter(str(folder))
    for episode in episodes:
        writer.write(SampleBatch(episode).as_multi_agent())
    return folder


def rllib_episodes(episodes, folder):
    import msgpack_numpy
    from ray.rllib.env.single_agent_episode import SingleAgentEpisode

    cells = []
    for number, episode in enumerate(episodes):
        stored = SingleAgentEpisode(
            observations=list(unbatch(states(episode))),
            actions=list(unbatch(episode["actions"])),
            rewards=list(episode["rewards"]),
            terminated=episode["terminateds"][-1],
            truncated=episode["truncateds"][-1],
            len_lookback_buffer=0,
        )
        state = (stored.to_numpy() if number % 2 else stored).get_state()
        cells.append(msgpack_numpy.packb(state))
    pq.write_table(pa.table({"item": cells}), folder / "episodes.parquet")
    return folder


def json_rows(episodes, folder):
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(to_steps(episodes))))
    return folder


def json_array(episodes, folder):
    (folder / "rows.json").write_text(json.dumps(rows(to_steps(episodes)), indent=2))
    return folder


def parquet_rows(episodes, folder):
    pq.write_table(pa.Table.from_pylist(rows(to_steps(episodes))), folder / "rows.parquet", row_group_size=4)
    return folder


def csv_rows(episodes, folder):
    table = rows(to_steps(episodes))
    with (folder / "rows.csv").open("w", newline="") as stream:
        writer = csv.DictWriter(stream, table[0])
        writer.writeheader()
        writer.writerows(table)
    return folder


def minari(episodes, folder, data_format="hdf5", obs=None, actions=None, jpeg=False):
    from gymnasium.spaces import Box
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    obs, actions = (
        space or Box(-10, 10, episodes[0][name].shape[1:]) for space, name in ((obs, "obs"), (actions, "actions"))
    )
    storage = MinariStorage.new(folder / "data", obs, actions, data_format=data_format, jpeg_encoding=jpeg)
    storage.update_metadata({"dataset_id": "test-v0", "minari_version": "0.6.0"})
    storage.update_episodes(
        EpisodeBuffer(
            observations=states(e),
            actions=e["actions"],
            rewards=e["rewards"],
            terminations=e["terminateds"],
            truncations=e["truncateds"],
            infos=e.get("infos", {}),
        )
        for e in episodes
    )
    return folder


def hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        for key, values in flatten(arrays).items():
            file["/".join(key)] = values
    return path


def d4rl(episodes, folder):
    steps = to_steps(episodes)
    names = {
        "observations": "obs",
        "next_observations": "new_obs",
        "terminals": "terminateds",
        "timeouts": "truncateds",
    }
    arrays = {name: steps[source] for name, source in names.items()}
    arrays |= {"actions": steps["actions"], "rewards": steps["rewards"][:, None], "metadata": {"algorithm": "SAC"}}
    return hdf5(folder / "data.hdf5", arrays)


def d3rlpy_v2(episodes, folder):
    arrays = {"version": "2.1", "num_episodes": len(episodes)}
    for n, e in enumerate(episodes):
        arrays |= {f"observations_{n}": e["obs"], f"actions_{n}": e["actions"], f"rewards_{n}": e["rewards"][:, None]}
        arrays[f"terminated_{n}"] = e["terminateds"][-1]
    return hdf5(folder / "data.h5", arrays)


def robomimic(episodes, folder):
    demos = {
        f"demo_{n}": {name: e[name] for name in ("obs", "actions", "rewards")}
        | {"next_obs": e["new_obs"], "dones": np.full(len(e["rewards"]), e["terminateds"][-1], int)}
        | {"states": np.zeros((len(e["rewards"]), 5)), "initial_state": {"pose": np.zeros((1, 7))}}
        for n, e in enumerate(episodes)
    }
    return hdf5(folder / "demos.hdf5", {"data": demos, "mask": {"valid": np.array([b"demo_1"])}})


def npz(path, **arrays):
    np.savez_compressed(path, **arrays)
    return path


def imitation(episodes, folder):
    steps = to_steps(episodes)
    return npz(
        folder / "rollouts.npz",
        obs=np.concatenate([states(episode) for episode in episodes]),
        acts=steps["actions"],
        rews=steps["rewards"],
        infos=np.array([{}] * len(steps["t"])),
        terminal=[episode["terminateds"][-1] for episode in episodes],
        indices=np.flatnonzero(steps["t"] == 0)[1:],
    )


def ogbench(episodes, folder):
    observations = np.concatenate([states(episode) for episode in episodes])
    actions = np.concatenate([np.concatenate([e["actions"], e["actions"][:1]]) for e in episodes])
    terminals = np.concatenate([np.arange(len(e["actions"]) + 1) == len(e["actions"]) for e in episodes])
    return npz(folder / "maze.npz", observations=observations, actions=actions, terminals=terminals, qpos=observations)


def exorl(episodes, folder):
    for number, episode in enumerate(episodes):
        results = {"action": episode["actions"], "reward": episode["rewards"], "discount": 1.0 - episode["terminateds"]}
        shifted = {key: np.concatenate([np.zeros_like(values[:1]), values]) for key, values in results.items()}
        npz(folder / f"episode_{number}_{len(episode['rewards'])}.npz", observation=states(episode), **shifted)
    return folder


def plain_arrays(episodes, folder):
    return npz(folder / "steps.npz", **to_steps(episodes))
