"""From cold files to a committed store, against one pass of the usual reader."""

import zipfile

import pyarrow.parquet as pq
from ray.rllib.offline import JsonReader

import rlfeed
from benchmarks import data
from benchmarks.timing import RECORDED, cold_load, compare, in_new_process, note, seconds

_PEAK = """
import resource, time, rlfeed
load = rlfeed.load
start = time.perf_counter()
load({path!r}, cache_dir={cache!r})
took = time.perf_counter() - start
print(took if {timed} else resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def json_reader(path):
    return seconds(lambda: sum(batch.count for batch in JsonReader(path).read_all_files()))


def run(folder):
    table = data.steps(1_000_000)
    packed = data.write_json(folder / "packed.json", table)
    first = cold_load(packed)
    yield compare("Packed JSON, 1M steps", first, "JsonReader", json_reader(packed), 12)
    rlfeed.load(packed)
    yield compare("Reopening it from the cache", seconds(lambda: rlfeed.load(packed), 9), "first load", first, 20)

    path = data.write_json(folder / "plain.json", data.steps(300_000), packed=False)
    yield compare("Plain JSON, 300k steps", cold_load(path), "JsonReader", json_reader(path), 12)

    path = data.write_json(folder / "single.json", data.steps(100_000), per_line=1)
    yield compare("A step a line, 100k steps", cold_load(path), "JsonReader", json_reader(path), 12)
    if (replay := RECORDED / "rllib/pendulum/pendulum_replay_v1.1.0.zip").exists():
        path = zipfile.ZipFile(replay).extract("pendulum_replay_v1.1.0.json", folder)
        yield compare("A step a line, Ray's Pendulum replay", cold_load(path), "JsonReader", json_reader(path), 12)

    pq.write_table(data.arrow_table(table), path := folder / "steps.parquet", row_group_size=125_000)
    yield compare("Parquet, 1M steps", cold_load(path), "read_table", seconds(lambda: pq.read_table(path), 5), 1 / 3)

    yield from growth(folder, table)


def growth(folder, table):
    (folder / "many").mkdir()
    paths = [data.write_json(folder / f"many/{n}.json", table, first_id=1000 * n) for n in range(10)]
    for timed, unit in ((True, "s"), (False, "MB")):
        small, large = (
            in_new_process(_PEAK.format(path=path, cache=f"{folder}/growth-{unit}", timed=timed))
            for path in (paths[0], paths)
        )
        what = "Time" if timed else "A worker's peak memory"
        met = large / small < (12 if timed else 1.5)
        yield note(
            f"{what}, 1M and 10M steps", f"{small:.3g} and {large:.3g} {unit}", "in step" if timed else "level", met
        )
