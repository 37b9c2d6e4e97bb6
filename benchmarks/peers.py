"""Other samplers, each set up as its documentation advises for speed. All deliver every column."""

import os
import sys
from pathlib import Path

import cpprb
import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyTensorStorage, ReplayBuffer, SliceSampler

from benchmarks.timing import in_new_process

COLUMNS = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
D3RLPY_PYTHON = Path(os.environ.get("D3RLPY_PYTHON", Path(sys.prefix).with_name(".venv-d3rlpy") / "bin/python"))


def numpy_take(columns, size):
    """Arrays in RAM, a permutation an epoch, and `np.take`."""
    random, columns = np.random.default_rng(0), {name: np.ascontiguousarray(v) for name, v in columns.items()}
    while True:
        order = random.permutation(len(next(iter(columns.values()))))
        for start in range(0, len(order) - size + 1, size):
            rows = order[start : start + size]
            yield {name: np.take(values, rows, axis=0) for name, values in columns.items()}


def torchrl(table, size, window=None):
    count = len(table["t"])
    steps = TensorDict({name: torch.from_numpy(np.ascontiguousarray(table[name])) for name in COLUMNS}, [count])
    options = {}
    if window:
        steps["episode"] = torch.from_numpy(table["eps_id"])
        options["sampler"] = SliceSampler(slice_len=window, traj_key="episode", cache_values=True, truncated_key=None)
    buffer = ReplayBuffer(storage=LazyTensorStorage(count), batch_size=size * (window or 1), **options)
    buffer.extend(steps)
    return buffer.sample


def cpprb_buffer(table, size, n_step=1, stack=1):
    """cpprb folds n steps as they are added. Its frames are stored stacked, which is its fastest way."""
    columns = {name: table[name] for name in COLUMNS}
    for name in ("obs", "new_obs") if stack > 1 else ():
        columns[name] = np.stack([np.roll(columns[name], lag, axis=0) for lag in range(stack)], axis=1)
    columns["done"] = columns.pop("terminateds")
    layout = {name: {"shape": values.shape[1:] or 1, "dtype": values.dtype} for name, values in columns.items()}
    folding = {"Nstep": {"size": n_step, "gamma": 0.99, "rew": "rewards", "next": "new_obs"}} if n_step > 1 else {}
    if folding:
        layout["done"]["dtype"] = np.float32
    buffer = cpprb.ReplayBuffer(len(table["t"]), layout, **folding)
    ends = np.flatnonzero(table["terminateds"]) + 1 if folding else [len(table["t"])]
    for start, stop in zip([0, *ends], ends, strict=False):
        buffer.add(**{name: values[start:stop] for name, values in columns.items()})
        buffer.on_episode_end()
    return lambda: buffer.sample(size)


def d3rlpy(shape, steps, picker="None", draw="sample_transition_batch(256)", per_call=256, dtype="float32"):
    """Steps a second, in d3rlpy's own environment. None if `make bench` has not made that."""
    if not D3RLPY_PYTHON.exists():
        return None
    code = f"""
import time, numpy as np
from d3rlpy.dataset import *
episodes = [
    Episode(np.random.rand(1000, *{shape}).astype("{dtype}"), np.random.rand(1000, 6).astype("f4"),
            np.random.rand(1000, 1).astype("f4"), True)
    for _ in range({steps // 1000})
]
buffer = create_infinite_replay_buffer(episodes, transition_picker={picker})
start, calls = time.perf_counter(), 0
while time.perf_counter() - start < 2:
    buffer.{draw}
    calls += 1
print(calls * {per_call} / (time.perf_counter() - start))
"""
    return in_new_process(code, D3RLPY_PYTHON)
