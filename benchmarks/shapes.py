"""Every interface on inputs of awkward shapes. Times are beside the plainest way to touch the same bytes."""

import shutil
import subprocess
import sys

import numpy as np
import pyarrow.parquet as pq

import rlfeed
from benchmarks import data, peers
from benchmarks.timing import cold_load, rate, seconds, show
from rlfeed.batch import flatten, slice_rows
from rlfeed.testing import local_ray
from rlfeed.trainers.torch import BatchDataset

HEADINGS = (
    "Input", "`load`", "`read_table`", "CLI", "Batches", "`np.take`", "Torch", "Reader", "Ray", "`read_parquet`",
    "Export", "`inspect`", "`check`",
)  # fmt: skip
NESTED = {"arm": (7,), "hand": {"force": (3,), "grip": (1,)}}


def with_columns(table, count):
    return table | {f"sensor{n}": table["rewards"] + n for n in range(count)}


SHAPES = {
    "1,000 steps": (lambda: data.steps(1000), 1),
    "10M steps": (lambda: data.steps(10_000_000, obs=(8,), actions=(2,)), 10),
    "1M one-step episodes": (lambda: data.steps(1_000_000, 1), 1),
    "One episode of 5M steps": (lambda: data.steps(5_000_000, 5_000_000, obs=(8,), actions=(2,)), 1),
    "10,000 tiny files": (lambda: data.steps(100_000, 10), 10_000),
    "One 2 GB file": (lambda: data.steps(1_000_000, obs=(250,)), 1),
    "200 columns": (lambda: with_columns(data.steps(300_000), 200), 1),
    "Nested observations": (lambda: data.steps(300_000, obs=NESTED), 1),
    "84 x 84 images": (lambda: data.steps(30_000, obs=((84, 84), np.uint8)), 1),
}


def iterate(dataset):
    return seconds(lambda: sum(1 for _ in dataset.iter_batches(batch_size=16384)), 1)


def measure(table, files, folder):
    (source := folder / "source").mkdir(parents=True)
    rows = len(table["t"]) // files
    for number in range(files):
        part = data.arrow_table(slice_rows(table, slice(number * rows, (number + 1) * rows)))
        pq.write_table(part, source / f"{number}.parquet", max(1, 2**26 * rows // part.nbytes), use_dictionary=False)
    repeats = 1 if files > 10 or part.nbytes * files > 2**28 else 3
    times = [cold_load(source, repeats), seconds(lambda: pq.read_table(source), repeats)]
    command = [sys.executable, "-m", "rlfeed", "shard", source, "--out", folder / "store", "--shards", "2"]
    times.append(seconds(lambda: subprocess.check_call(command, stdout=subprocess.DEVNULL), 1))
    episodes = rlfeed.load(folder / "store")
    reader = rlfeed.DatasetReader(episodes, rlfeed.IOContext(config={"train_batch_size": 256}))
    leaves = flatten({name: table[name] for name in peers.COLUMNS})
    rates = [
        rate(episodes.batches(256, epochs=None), 256, 0.2),
        rate(peers.numpy_take(leaves, 256), 256, 0.1),
        rate(iter(BatchDataset(episodes, 256, epochs=None)), 256, 0.1),
        rate(reader.next, 256, 0.1),
    ]
    later = [seconds(lambda: episodes.export(folder / "export", "parquet"), 1)]
    later += [seconds(lambda work=work: work(episodes), 1) for work in (rlfeed.inspect, rlfeed.check)]
    with local_ray(2, log_to_driver=False):
        import ray.data

        ray.data.DataContext.get_current().enable_progress_bars = False
        episodes.to_ray().write_parquet(folder / "same")  # which also starts the workers
        datasets = episodes.to_ray(), ray.data.read_parquet(str(folder / "same"))
        on_ray = list(map(iterate, datasets))
    shutil.rmtree(folder)
    return [show(t, "s") for t in times] + [f"{r / 1e6:.3g}M/s" for r in rates] + [show(t, "s") for t in on_ray + later]


def run(folder):
    for name, (make, files) in SHAPES.items():
        yield f"| {' | '.join([name, *measure(make(), files, folder / 'shape')])} |"
