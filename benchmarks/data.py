"""Benchmark inputs. Unless a suite says otherwise: 17 float32 observations, 6 actions, episodes of 1,000 steps."""

import json

import numpy as np
import pyarrow as pa

from rlfeed.batch import flatten, map_leaves
from rlfeed.formats.pickles import pack
from rlfeed.testing import make_episodes, to_steps


def episodes(steps, length=1000, obs=(17,), actions=(6,), seed=0, endings=("terminated",)):
    return make_episodes([length] * (steps // length), obs=obs, actions=actions, seed=seed, endings=endings)


def steps(count, length=1000, obs=(17,), actions=(6,)):
    """One table of steps, made without a Python step for each episode."""
    table = to_steps(episodes(count, count, obs, actions))
    table["eps_id"], table["t"] = np.divmod(np.arange(count), length)
    table["terminateds"] = table["t"] == length - 1
    table["new_obs"] = map_leaves(np.copy, table["new_obs"])
    for leaf in flatten(table["new_obs"]).values():
        leaf[length - 1 :: length] += 1
    return table


def write_json(path, table, per_line=1000, packed=True, first_id=0):
    """SampleBatch lines, as RLlib's JsonWriter writes them."""
    with open(path, "w") as stream:
        for start in range(0, len(table["t"]), per_line):
            rows = {name: values[start : start + per_line] for name, values in table.items()}
            rows["eps_id"] = rows["eps_id"] + first_id
            cells = {n: pack(v) if packed and n in ("obs", "new_obs") else v.tolist() for n, v in rows.items()}
            stream.write(json.dumps({"type": "SampleBatch", **cells}) + "\n")
    return str(path)


def arrow_table(table):
    def column(values):
        if isinstance(values, dict):
            return pa.StructArray.from_arrays(list(map(column, values.values())), list(values))
        if values.ndim == 1:
            return pa.array(values)
        return pa.ListArray.from_arrays(np.arange(len(values) + 1) * values[0].size, values.reshape(-1))

    return pa.table({name: column(values) for name, values in table.items()})
