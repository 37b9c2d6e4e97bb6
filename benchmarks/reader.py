"""`DatasetReader` and Ray shards against RLlib's and Ray's own."""

import contextlib
import io
import time

import ray.data
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.offline import dataset_reader as stock

import rlfeed
from benchmarks import data
from benchmarks.timing import compare, seconds
from rlfeed.testing import local_ray


def first_batch(module, config):
    """Seconds to the first batch, and the reader. Ray is new, so neither side finds warm workers."""
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        reader = module.DatasetReader(module.get_dataset_and_shards(config)[1][0])
    reader.next()
    return time.perf_counter() - start, reader


def epochs(reader, count):
    """Steps a second over whole epochs of 1,000 lines, and without the calls in which RLlib shuffles for the next."""
    within = starting = 0.0
    for _ in range(count):
        within += seconds(lambda: sum(reader.next().count for _ in range(999)), 1)
        starting += seconds(reader.next, 1)
    return count * 1e6 / (within + starting), count * 999e3 / within


def iterate(dataset):
    return seconds(lambda: sum(len(batch["obs"]) for batch in dataset.iter_batches(batch_size=4096)), 5)


def run(folder):
    table = data.steps(1_000_000)
    path = data.write_json(folder / "packed.json", table)
    config = AlgorithmConfig().offline_data(input_="dataset", input_config={"format": "json", "paths": path})
    ray.data.DataContext.get_current().enable_progress_bars = False
    _ = rlfeed.DatasetReader, rlfeed.get_dataset_and_shards
    results = []
    for module in (rlfeed, stock):
        with local_ray(2, log_to_driver=False):
            wait, reader = first_batch(module, config)
            results.append((wait, *epochs(reader, 3 if module is stock else 100)))
    (our_wait, our_rate, our_best), (their_wait, their_rate, their_best) = results
    yield compare("`DatasetReader.next()`, epochs of 1M steps", our_rate, "RLlib", their_rate, 150, "steps/s")
    yield compare("The same, without each epoch's first batch", our_best, "RLlib", their_best, None, "steps/s")
    yield compare("Its first batch, from cold files", our_wait, "RLlib", their_wait, 5)

    with local_ray(2, log_to_driver=False):
        shard = rlfeed.get_dataset_and_shards(config, 1)[1][1]
        shard.write_parquet(folder / "same")
        theirs = ray.data.read_parquet(str(folder / "same"))
        yield compare("Iterating a Ray shard, 1M steps", iterate(shard), "read_parquet", iterate(theirs), 1)
