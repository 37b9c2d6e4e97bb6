import gzip
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlfeed
from rlfeed.ingest.draft import Draft
from rlfeed.testing import assert_same_episodes, make_episodes, strategies, to_steps
from tests.support import LONG, UNSHARE, lengths, line, needs_namespaces, observed, python, s3, write_lines, writers


@pytest.fixture
def logs(tmp_path):
    write_lines(tmp_path / "logs/1.json", line([1, 2], eps_id=[0, 1], t=[0, 0]))
    return tmp_path / "logs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add(logs, name, obs, eps_id, t=0):
    return write_lines(logs / f"{name}.json", line([obs], eps_id=[eps_id], t=[t]))


@given(strategies.episodes(), st.data())
def test_appends_in_any_order_equal_a_fresh_run(made, data):
    steps = to_steps(made)
    lines = list(writers.batch_lines(steps, range(3, len(steps["t"]), 3)))
    with tempfile.TemporaryDirectory() as folder:
        for number in data.draw(st.permutations(range(len(lines)))):
            Path(folder, f"{number}.json").write_text(lines[number])
            assert rlfeed.shard(folder, f"{folder}/store").new_files == 1
        stored = rlfeed.load(f"{folder}/store")
        assert_same_episodes(stored.select(np.argsort(stored.index["source_id"])), made)


def test_new_changed_removed_and_moved_files(logs, out):
    assert rlfeed.shard(logs, out).committed
    first, state = rlfeed.load(out), rlfeed.load(out).batches(1, columns=["obs"]).state_dict()
    assert not rlfeed.shard(logs, out).committed
    add(logs, "0", 5, 9)
    add(logs, "2", 3, 1, t=1)
    summary = rlfeed.shard(logs, out)
    assert (summary.version, summary.new_files, summary.changed_files) == (2, 2, 0)
    assert observed(rlfeed.load(out)) == [[1], [2, 3], [5]]

    write_lines(logs / "1.json", line([1, 2], eps_id=[0, 1], t=[0, 0]), line([7], eps_id=[4], t=[0]))
    os.remove(logs / "0.json")
    summary = rlfeed.shard(logs, out)
    assert (summary.changed_files, summary.removed_files) == (1, [str(logs / "0.json")])
    assert observed(rlfeed.load(out)) == [[1], [2, 3], [5], [7]]

    assert rlfeed.shard(logs.rename(logs.with_name("moved")), out).new_files == 0
    assert observed(rlfeed.load(out)) == [[1], [2, 3], [5], [7]]

    assert observed(first) == [[1], [2]]
    with pytest.raises(rlfeed.ConfigError, match="version 1"):
        rlfeed.load(out).batches(1, columns=["obs"]).load_state_dict(state)
    rlfeed.load(out, version=state["version"]).batches(1, columns=["obs"]).load_state_dict(state)


def test_files_that_come_again_by_another_path_are_not_doubled(logs, out):
    rlfeed.shard(logs, out)
    (logs / "1.json.gz").write_bytes(gzip.compress((logs / "1.json").read_bytes()))
    os.remove(logs / "1.json")
    assert rlfeed.shard(logs, out).steps == 2
    assert set(rlfeed.load(out).index["file"].to_pylist()) == {str(logs / "1.json.gz")}
    assert not rlfeed.shard(logs, out).committed


def test_another_file_of_the_same_size_and_time_is_no_move(logs, out):
    rlfeed.shard(logs, out)
    other = write_lines(logs / "2.json", line([3, 4], eps_id=[2, 3], t=[0, 0]))
    shutil.copystat(logs / "1.json", other)
    os.remove(logs / "1.json")
    assert rlfeed.shard(logs, out).removed_files == [str(logs / "1.json")]
    assert observed(rlfeed.load(out)) == [[1], [2], [3], [4]]


def rows(path, *obs):
    return write_lines(path, *({"obs": value, "actions": 0, "dones": value == 2} for value in obs))


@pytest.mark.parametrize("name", ["a.json", "b.json"])
@pytest.mark.parametrize(
    ("obs", "expected"),
    [
        ([1, 2, 3], [[1, 2], [3]]),
        ([1, 2, 3, 4], [[1, 2], [3, 4]]),
        ([1, 3, 2], [[1, 2], [3], [1, 3, 2]]),
        ([7, 2], [[1, 2], [3], [7, 2]]),
    ],
)
def test_a_removed_file_comes_back_the_same_or_longer_or_another_takes_its_name(name, obs, expected, tmp_path, out):
    rows(tmp_path / "logs/a.json", 1, 2, 3)
    rlfeed.shard(tmp_path / "logs", out)
    os.remove(tmp_path / "logs/a.json")
    rlfeed.shard(tmp_path / "logs", out)
    rows(tmp_path / "logs" / name, *obs)
    assert len(rlfeed.shard(tmp_path / "logs", out).removed_files) == len(expected) - 2
    assert observed(rlfeed.load(out)) == expected
    assert not rlfeed.shard(tmp_path / "logs", out).committed


def test_equal_episodes_of_a_small_world_are_no_copies(tmp_path, out):
    rows(tmp_path / "logs/first.json", 1, 3, 2)
    for number in range(3):
        path = rows(tmp_path / f"logs/{number}.json", 1, 2)
        os.utime(path, (number, number))
        rlfeed.shard(tmp_path / "logs", out)
        os.remove(path)
    assert len(rlfeed.load(out)) == 4


def test_rotated_and_twin_logs_keep_their_numbers(logs, out):
    shutil.copy(add(logs, "2", 5, 5), logs / "3.json")
    rlfeed.shard(logs, out)
    for number in (3, 2, 1):
        os.rename(logs / f"{number}.json", logs / f"{number + 10}.json")
    add(logs, "1", 9, 9)
    assert rlfeed.shard(logs, out).removed_files == []
    assert observed(rlfeed.load(out)) == [[1], [2], [5], [5], [9]]


def test_many_small_appends_leave_few_segments(logs, out):
    for number in range(2, 80):
        add(logs, number, number, 1, t=number - 1)
        rlfeed.shard(logs, out)
    episodes = rlfeed.load(out)
    assert observed(episodes) == [[1], [2, *range(2, 80)]]
    assert len(episodes.view.segments) <= 33


def test_an_out_folder_with_other_things_or_settings(logs, out):
    write_lines(out / "segments/mine.txt", "x")
    for place in (out, logs, logs / "1.json"):
        with pytest.raises(rlfeed.ConfigError, match="Choose a new or empty folder"):
            rlfeed.shard(logs, place)
    shutil.rmtree(out)
    rlfeed.shard(logs, out)
    with pytest.raises(rlfeed.ConfigError, match="can't be added"):
        rlfeed.shard(logs, out, dtypes={"obs": "float16"})


def test_gc(logs, out):
    rlfeed.shard(logs, out)
    add(logs, "1", 9, 0)
    rlfeed.shard(logs, out)
    reader = rlfeed.load(out, version=1)
    abandoned, mine = (
        write_lines(out / f"segments/{'a' * 32}.arrow", "x"),
        write_lines(out / "segments/mine.arrow", "x"),
    )
    assert rlfeed.gc(out, 0, dry_run=True).versions == [1]
    assert (rlfeed.gc(out).versions, os.path.exists(abandoned)) == ([], False)
    assert (rlfeed.gc(out, keep=0).versions, rlfeed.verify(out)) == ([1], [])
    assert (len(list(out.glob("segments/*"))), os.path.exists(mine)) == (2, True)
    assert (observed(reader), observed(rlfeed.load(out))) == ([[1], [2]], [[9]])
    with pytest.raises(rlfeed.StoreError, match="no version 1"):
        rlfeed.load(out, version=1)


def before_commit(monkeypatch, action):
    """Runs `action` once, just before the next commit."""
    commit = Draft.commit

    def interrupted(*args, **kwargs):
        monkeypatch.setattr(Draft, "commit", commit)
        action()
        return commit(*args, **kwargs)

    monkeypatch.setattr(Draft, "commit", interrupted)


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.s3)])
def target(request, out, monkeypatch):
    if request.param == "local":
        return str(out), {}
    bucket = request.getfixturevalue("bucket")
    for name, value in bucket.environment.items():
        monkeypatch.setenv(name, value)
    return f"{bucket.url}/store", {"storage_options": bucket.options}


def test_gc_spares_a_running_writer(logs, target, monkeypatch):
    out, settings = target
    rlfeed.shard(logs, out, **settings)
    add(logs, "2", 3, 2)
    collected = []
    before_commit(monkeypatch, lambda: collected.append(rlfeed.gc(out, 0, **settings)))
    assert rlfeed.shard(logs, out, **settings).steps == 3
    assert (collected[0].writers, rlfeed.verify(out, **settings)) == (1, [])


def test_the_loser_of_a_race_tries_again(logs, target, tmp_path, monkeypatch):
    out, settings = target
    before_commit(monkeypatch, lambda: rlfeed.shard(add(tmp_path, "other", 8, 5), out, **settings))
    assert rlfeed.shard(logs, out, **settings).version == 2
    assert observed(rlfeed.load(out, **settings)) == [[8], [1], [2]]


def test_many_racing_writers(logs, out):
    with ThreadPoolExecutor(4) as pool:
        summaries = list(pool.map(lambda _: rlfeed.shard(logs, out), range(4)))
    assert sum(summary.committed for summary in summaries) == 1
    assert (rlfeed.load(out).num_steps, rlfeed.verify(out)) == (2, [])


def test_an_interrupted_run_goes_on_where_it_stopped(logs, out, monkeypatch):
    before_commit(monkeypatch, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        rlfeed.shard(logs, out)
    written = list(out.glob("segments/*"))
    with pytest.raises(rlfeed.DataError):
        rlfeed.load(out)
    assert rlfeed.shard(logs, out).steps == 2
    assert (list(out.glob("segments/*")), list(out.glob("work/*"))) == (written, [])


FULL_DISK = """
import os, subprocess, sys, rlfeed
first, second, disk = sys.argv[1:]
subprocess.check_call(["mount", "-t", "tmpfs", "-o", "size=1m", "none", disk])
out = f"{disk}/store"
steps = rlfeed.shard(first, out).steps
free = os.statvfs(disk).f_bavail
for room in range(free):  # so that the disk fills at each write in turn
    with open(f"{disk}/other", "wb") as other:
        other.write(bytes((os.statvfs(disk).f_bavail - room) * os.statvfs(disk).f_bsize))
    try:
        print(rlfeed.shard([first, second], out).steps)
        break
    except rlfeed.StorageError as error:
        print(error)
    os.remove(f"{disk}/other")
    assert (rlfeed.load(out).num_steps, rlfeed.verify(out)) == (steps, [])
    rlfeed.gc(out)
assert rlfeed.verify(out) == []
"""


@needs_namespaces
def test_a_full_disk_leaves_the_last_version_whole(tmp_path):
    logs = [writers.sample_batches(make_episodes([200], seed=n), tmp_path / f"{n}.json", first_id=n) for n in range(2)]
    (tmp_path / "disk").mkdir()
    done = subprocess.run(
        [*UNSHARE, sys.executable, "-c", FULL_DISK, *logs, tmp_path / "disk"], capture_output=True, text=True
    )
    assert not done.returncode, done.stderr
    *failures, steps = done.stdout.splitlines()
    assert (steps, all("No space" in failure for failure in failures)) == ("400", True)
    assert all(any(name in failure for failure in failures) for name in ("segments/", "index/", "rlfeed-000002.json"))


KILLED = """
import sys, time, rlfeed
shard, start = rlfeed.shard, time.perf_counter()
print(flush=True)
shard(sys.argv[1], sys.argv[2], 3, parallelism=6)
"""


def test_kills_at_random_moments(target, tmp_path):
    """Every other kill is of an append."""
    (base, settings), chance, made = target, random.Random(0), make_episodes([700] * 12)
    steps = to_steps(made)
    lines = list(writers.batch_lines(steps, range(500, len(steps["t"]), 500), packed=True))
    outcomes, longest = set(), None
    for trial in range(51 if LONG else 4):
        logs, out, before = tmp_path / f"logs{trial}", f"{base}{trial}", None
        for stop in (9, len(lines)):
            for number in range(len(list(logs.glob("*"))), stop):
                write_lines(logs / f"{number}.json", lines[number].strip())
            with subprocess.Popen([sys.executable, "-c", KILLED, logs, out], stdout=subprocess.PIPE) as writer:
                writer.stdout.readline()
                started = time.perf_counter()
                if trial:
                    time.sleep(chance.uniform(0.2, 1) * longest * (trial > 1))  # one comes early under any load
                    writer.kill()
                writer.wait()
                longest = longest if trial else time.perf_counter() - started
            try:
                seen = rlfeed.load(out, **settings)
                assert rlfeed.verify(out, **settings) == []
            except (rlfeed.DataError, FileNotFoundError):
                seen = None
            after = min(500 * stop, 8400)
            assert (seen and seen.num_steps) in (before, after)
            outcomes.add((seen and seen.num_steps) == after)
            before = rlfeed.shard(logs, out, 3, parallelism=6, **settings).steps
        rlfeed.gc(out, 0, **settings)
        assert_same_episodes(rlfeed.load(out, **settings), made)
    assert outcomes == {True, False}


def test_s3_that_drops_delays_and_cuts(bucket, tmp_path):
    made = make_episodes([40] * 6)
    for number in range(3):
        path = writers.sample_batches(made[2 * number : 2 * number + 2], tmp_path / "a.json", first_id=2 * number)
        bucket.fs.put_file(str(path), f"{bucket.url}/logs/{number}.json")
    chance, seen, faults = random.Random(0), set(), []

    def fault(method, path):
        kind = (method, "list" if "list-type" in path else path.split("/")[2:4][-1][-5:])
        if kind in seen:
            return chance.choice([None, None, None, 0.05])
        seen.add(kind)
        faults.append("lose" if method == "PUT" else "cut" if method == "GET" else chance.choice(["drop", "refuse"]))
        return faults[-1]

    with s3.Proxy(bucket.endpoint, fault) as proxy:
        summary = rlfeed.shard(f"{bucket.url}/logs", f"{bucket.url}/store", 2, storage_options=bucket.through(proxy))
        assert_same_episodes(rlfeed.load(f"{bucket.url}/store", storage_options=bucket.through(proxy)), made)
    assert (summary.version, summary.committed) == (1, True)
    assert {"lose", "cut"} < set(faults)


def test_a_listing_of_more_than_1000_keys(bucket):
    bucket.fs.pipe({f"{bucket.url}/{n}.json": json.dumps(line([n])).encode() for n in range(1005)}, batch_size=8)
    assert observed(rlfeed.load(bucket.url, storage_options=bucket.options)) == [[n] for n in range(1005)]


def test_an_anonymous_bucket(bucket):
    bucket.fs.pipe(f"{bucket.url}/a.json", json.dumps(line([1])).encode())
    name = bucket.url.removeprefix("s3://")
    rule = {"Effect": "Allow", "Principal": "*", "Action": ["s3:GetObject", "s3:ListBucket"]}
    policy = {
        "Version": "2012-10-17",
        "Statement": [rule | {"Resource": [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]}],
    }
    bucket.fs.call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps(policy))
    with pytest.raises(rlfeed.StorageError, match="anon: true"):
        rlfeed.load(bucket.url, storage_options={"endpoint_url": bucket.endpoint})
    assert rlfeed.load(bucket.url, storage_options={"endpoint_url": bucket.endpoint, "anon": True}).num_steps == 1


def test_no_credential_is_written_or_shown(bucket, logs, cache):
    rlfeed.shard(logs, f"{bucket.url}/store", storage_options=bucket.options)
    rlfeed.shard(f"{bucket.url}/store", cache / "copy", storage_options=bucket.options)
    written = [
        *bucket.fs.cat(bucket.fs.find(bucket.url)).values(),
        *(p.read_bytes() for p in cache.rglob("*") if p.is_file()),
    ]
    flags = [f"--storage-option={name}={value}" for name, value in bucket.options.items()]
    for arguments in (
        [f"{bucket.url}/none"],
        [f"nothing://me:{s3.SECRET}@host/x"],
        [bucket.url, f"--storage-option=bad={s3.SECRET}"],
    ):
        done = python("-m", "rlfeed", "inspect", *arguments, *flags, check=False)
        assert done.stderr.startswith("Error")
        written.append(done.stderr.encode())
    assert not any(secret.encode() in data for data in written for secret in (s3.KEY, s3.SECRET))


def test_watch_waits_for_files_and_survives_bad_ones(logs, out):
    stop = threading.Event()
    events = rlfeed.watch(logs, out, interval=0.02, settle=0.4, stop=stop)
    assert next(events).steps == 2
    text = json.dumps(line([3], eps_id=[1], t=[1]))

    def write_slowly():
        with open(logs / "2.json", "w", buffering=1) as stream:
            for start in range(0, len(text), 8):
                print(text[start : start + 8], end="", file=stream, flush=True)
                time.sleep(0.1)

    threading.Thread(target=write_slowly).start()
    assert next(events).steps == 3
    write_lines(logs / "3.json", "{bad")
    write_lines(logs / "4.zip", "not a zip")
    write_lines(logs / "5.json", line([[1, 2]]))
    add(logs, "6", 6, 6)
    found = [next(events) for _ in range(4)]
    assert sorted(Path(event.file).name for event in found if isinstance(event, Exception)) == [
        "3.json",
        "4.zip",
        "5.json",
    ]
    add(logs, "3", 7, 7)
    assert next(events).steps == 5
    stop.set()
    assert list(events) == []
    assert lengths(rlfeed.load(out)) == [1, 2, 1, 1]


def test_watch_logs_json_and_stops_on_sigterm(logs, out):
    command = [
        sys.executable,
        "-m",
        "rlfeed",
        "shard",
        logs,
        "--out",
        out,
        "--watch",
        "--json",
        "--settle=0",
        "--interval=60",
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as watcher:
        event = json.loads(watcher.stdout.readline())
        watcher.terminate()
        assert watcher.wait(20) == 0
    assert (event["event"], event["version"], event["steps"]) == ("commit", 1, 2)
    assert not list(out.glob("work/*"))
