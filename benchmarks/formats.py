"""Each format from cold files to a committed store, against its own library's bare read."""

import json

import h5py
import minari
import numpy as np
import pyarrow as pa
from pyarrow import csv
from pyarrow import json as arrow_json

import rlfeed
from benchmarks import data
from benchmarks.timing import cold_load, compare, in_new_process, note, seconds
from tests.support import writers

_PEAK = """
import resource, rlfeed
rlfeed.load({path!r})
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def read_hdf5(path):
    with h5py.File(path) as file:
        found = []
        file.visititems(lambda _, item: found.append(item[()]) if isinstance(item, h5py.Dataset) else None)


def read_npz(path):
    for file in [path] if path.is_file() else path.iterdir():
        with np.load(file) as arrays:
            for name in set(arrays) - {"infos"}:
                arrays[name]


def run(folder):
    made = data.episodes(1_000_000)

    def place(name):
        (folder / name).mkdir()
        return folder / name

    path = writers.minari(made, place("minari"))
    theirs = seconds(lambda: sum(1 for _ in minari.MinariDataset(path / "data").iterate_episodes()))
    yield compare("Minari HDF5, 1M steps", cold_load(path), "`iterate_episodes`", theirs, 1)
    episodes = rlfeed.load(path)
    yield compare("Its episodes, from the store", seconds(lambda: sum(1 for _ in episodes), 7), "Minari", theirs, 20)

    for name in ("d4rl", "d3rlpy_v2", "robomimic"):
        path = getattr(writers, name)(made, place(name))
        yield compare(f"{name}, 1M steps", cold_load(path), "h5py", seconds(lambda path=path: read_hdf5(path)), 0.5)
    with h5py.File(folder / "d4rl/data.hdf5") as plain, h5py.File(path := folder / "gzip.hdf5", "w") as packed:
        for name in set(plain) - {"metadata"}:
            packed.create_dataset(name, data=plain[name], compression="gzip")
    yield compare("d4rl with gzip, as published", cold_load(path), "h5py", seconds(lambda: read_hdf5(path)), 0.5)
    for name in ("imitation", "ogbench", "exorl"):
        path = getattr(writers, name)(made, place(name))
        yield compare(f"{name}, 1M steps", cold_load(path), "NumPy", seconds(lambda path=path: read_npz(path)), 0.5)

    table = data.steps(500_000)
    flat = {f"obs_{n}": v for n, v in enumerate(table["obs"].T)} | {
        f"action_{n}": v for n, v in enumerate(table["actions"].T)
    }
    csv.write_csv(
        pa.table(flat | {n: table[n] for n in ("rewards", "terminateds", "eps_id")}), path := folder / "steps.csv"
    )
    yield compare("CSV, 500k steps", cold_load(path), "pyarrow", seconds(lambda: csv.read_csv(path)), 0.5)
    (path := folder / "rows.json").write_text(
        "".join(json.dumps(row) + "\n" for row in writers.rows(data.steps(200_000)))
    )
    yield compare("JSON rows, 200k steps", cold_load(path), "pyarrow", seconds(lambda: arrow_json.read_json(path)), 0.5)

    with h5py.File(path := folder / "large.hdf5", "w") as file:
        for name, width in (("observations", 500), ("actions", 6)):
            dataset = file.create_dataset(name, (1_000_000, width), "f4")
            for start in range(0, 1_000_000, 50_000):
                dataset[start : start + 50_000] = np.random.default_rng(start).random((50_000, width), "f4")
    yield note("A 2 GB HDF5 file", f"a worker's peak memory is {in_new_process(_PEAK.format(path=str(path))):.0f} MB")
