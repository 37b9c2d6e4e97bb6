"""Appends, S3, the size of the index, and a store larger than memory."""

import os
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import numpy as np

import rlfeed
from benchmarks import data
from benchmarks.timing import cold_load, compare, in_new_process, note, rate, seconds
from tests.support import s3

CAP = 500 * 2**20
CGROUPS = Path("/sys/fs/cgroup")
_CAPPED = """
import os, time
open({group!r} + "/cgroup.procs", "w").write(str(os.getpid()))
import rlfeed
from itertools import islice
start = time.perf_counter()
{work}
"""
_INGEST = "rlfeed.shard({source!r}, {store!r}); print(time.perf_counter() - start)"
_SAMPLE = """
feed = rlfeed.load({store!r}).batches(256, shuffle={shuffle}, seed=0, epochs=None)
next(feed)
start, count = time.perf_counter(), 0
while time.perf_counter() - start < 15:
    count += len(next(feed))
print(count / (time.perf_counter() - start))
"""


def appends(folder):
    (logs := folder / "logs").mkdir()
    table = data.steps(30_000)
    first = Path(data.write_json(logs / "0.json", table)).read_text()

    def write(number):
        (logs / f"{number}.json").write_text(first)

    for number in range(100):
        write(number)
    stores = iter(range(3))
    whole = seconds(lambda: rlfeed.shard(logs, folder / f"store{next(stores)}", 4))
    times = []
    for number in range(100, 200):
        write(number)
        times.append(seconds(lambda: rlfeed.shard(logs, folder / "store0", 4), 1))
    yield compare("Appending 1% to 3M steps", np.median(times[:5]), "all of it", whole, 10)
    rlfeed.shard(logs, folder / "fresh", 4)
    grown, fresh = (
        rate(rlfeed.load(folder / name).batches(256, rlfeed.Windows(32), epochs=None), 256 * 32)
        for name in ("store0", "fresh")
    )
    yield compare("Windows after 100 appends", grown, "a fresh store of the same files", fresh, None, "steps/s")

    for number in range(32, 200):
        (logs / f"{number}.json").unlink()
    with s3.server() as endpoint:
        bucket = s3.Bucket(endpoint)
        bucket.fs.put(f"{logs}/*", f"{bucket.url}/logs/")
        keys = bucket.fs.find(bucket.url)
        with ThreadPoolExecutor(8) as pool:
            download = seconds(
                lambda: list(pool.map(lambda key: bucket.fs.get_file(key, folder / Path(key).name), keys))
            )
        name, slower = max(("download", download), ("local ingest", cold_load(logs)), key=lambda pair: pair[1])
        yield compare(
            "Ingest from S3, 340 MB",
            cold_load(f"{bucket.url}/logs", 3, storage_options=bucket.options),
            name,
            slower,
            1 / 1.5,
        )


def index(folder):
    table = data.steps(2_000_000, length=2, obs=(2,), actions=(1,))
    profile = rlfeed.profile(lambda: table, seconds=0, out=folder / "index")
    size = sum(path.stat().st_size for path in (folder / "index/index").iterdir())
    driver = sum(stage.seconds for stage in profile.stages if stage.kind in ("stitch", "commit"))
    yield note("The index, 1M episodes", f"{size / 1e6:.0f} bytes and {driver:.2f} µs of the driver an episode")


def mixing(episodes):
    def episodes_in_a_batch(shuffle):
        feed = episodes.batches(256, columns=["eps_id"], shuffle=shuffle, seed=0)
        return np.mean([len(set(batch["eps_id"])) for batch in islice(feed, 200)])

    full, blocks = episodes_in_a_batch(True), episodes_in_a_batch(rlfeed.Blocks(window_bytes=2**27))
    return note("Distinct episodes in a batch of 256", f"{blocks:.0f} with blocks, {full:.0f} with the full shuffle")


def capped(folder):
    is_v1 = (CGROUPS / "memory").is_dir()
    own = next(
        (line.split(":")[2] for line in Path("/proc/self/cgroup").read_text().split() if is_v1 == (":memory:" in line)),
        "/",
    )
    group = Path(f"{CGROUPS}{'/memory' * is_v1}{own}") / f"rlfeed-{uuid.uuid4().hex}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if is_v1 else "memory.max")).write_text(str(CAP))
    except OSError as error:
        yield note("A store larger than memory", f"not run: it needs a memory cgroup ({error.strerror})")
        return
    try:
        table = data.steps(1_000_000, obs=(100,))
        (source := folder / "large").mkdir()
        for number in range(5):
            np.savez(
                source / f"{number}.npz", **{name: table[name] for name in ("obs", "actions", "rewards", "terminateds")}
            )
        names = {"source": str(source), "store": str(folder / "capped")}

        def measure(work, **more):
            # Pages that are cached already would not count against the cap.
            for path in filter(Path.is_file, [*source.iterdir(), *(folder / "capped").rglob("*")]):
                with path.open("rb") as stream:
                    os.fsync(stream.fileno())
                    os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            return in_new_process(_CAPPED.format(group=str(group), work=work.format(**names, **more)))

        took = measure(_INGEST)
        size = rlfeed.load(names["store"]).view.extent()["bytes"]
        yield note(f"Ingest of {size / 1e9:.1f} GB with {CAP >> 20} MiB of memory", f"{took:.1f} s")
        blocks, full = (measure(_SAMPLE, shuffle=shuffle) for shuffle in ("rlfeed.Blocks(window_bytes=2**27)", "True"))
        yield compare("Block shuffle under that cap", blocks, "full shuffle", full, None, "steps/s")
        yield mixing(rlfeed.load(names["store"]))
    finally:
        group.rmdir()


def run(folder):
    yield from appends(folder)
    shutil.rmtree(folder / "logs")
    yield from index(folder)
    yield from capped(folder)
