import gzip
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import rlfeed
from tests.support import lengths, line, observed, write_lines


@pytest.fixture
def logs(tmp_path):
    add(tmp_path / "logs", "1", 1)
    return tmp_path / "logs"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def add(logs, name, obs):
    return Path(write_lines(logs / f"{name}.json", line([obs], eps_id=[obs], t=[0])))


def commits(source, out, settle=0.0, errors=None):
    for event in rlfeed.watch(source, out, interval=0.02, settle=settle):
        if isinstance(event, Exception):
            errors.append(str(event))
        else:
            yield observed(rlfeed.load(out))


def test_a_name_is_used_again_after_the_folder_was_empty(logs, out):
    events = commits(logs, out)
    next(events)
    (logs / "1.json").unlink()
    assert next(events) == [[1]]
    add(logs, "1", 2)
    assert next(events) == [[1], [2]]


def test_a_rotated_log_is_never_doubled(logs, out):
    events, is_busy = commits(logs, out, settle=0.5), threading.Event()
    next(events)
    (logs / "1.json").rename(logs / "old.json")

    def keep_writing():
        while not is_busy.wait(0.02):
            add(logs, "1", 2)

    add(logs, "1", 2)
    threading.Thread(target=keep_writing, daemon=True).start()
    rotated = next(events)
    is_busy.set()
    assert (rotated, next(events)) == ([[1]], [[1], [2]])


def test_an_original_that_goes_after_its_copy_was_stored(logs, out):
    (logs / "1.json.gz").write_bytes(gzip.compress((logs / "1.json").read_bytes()))
    assert rlfeed.shard(logs, out).steps == 2
    (logs / "1.json").unlink()
    assert rlfeed.shard(logs, out).steps == 1


def test_stray_entries_do_not_hold_up_good_files(logs, out):
    add(logs, "2", 2)
    (logs / "latest.log").symlink_to("gone")
    (logs / "progress.csv").write_text("loss\n1\n")
    errors = []
    events = commits([logs, logs.parent / "other/*"], out, errors=errors)
    assert next(events) == [[1], [2]]
    add(logs, "3", 3)
    assert next(events) == [[1], [2], [3]]
    assert len(errors) == 3


def test_a_link_to_the_latest_run(logs, out):
    add(logs / "run1", "a", 2)
    (logs / "latest").symlink_to("run1")
    (logs / "0-newest.json").symlink_to("1.json")
    for source in (logs, logs / "**/*.json", sorted(logs.iterdir())):
        assert sorted(rlfeed.load(source).index["file"].to_pylist()) == [f"{logs}/1.json", f"{logs}/run1/a.json"]
    rlfeed.shard(logs, out)
    (logs / "run1/a.json").unlink()
    (logs / "latest").unlink()
    (logs / "latest").symlink_to(add(logs / "run2", "a", 3).parent)
    assert rlfeed.shard(logs, out).steps == 3


def test_a_signal_to_the_group_still_commits(logs, out):
    (logs / "1.json").write_text('{"obs": [1, 2], "action": 0}\n' * 1_500_000)
    command = [sys.executable, "-m", "rlfeed", "shard", logs, "--out", out, "--watch", "--json", "--settle=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as watcher:
        while not list(out.glob("work/*")) and not list(out.glob("*.json")):
            time.sleep(0.01)
        time.sleep(0.2)
        os.killpg(watcher.pid, signal.SIGTERM)
        assert json.loads(watcher.communicate(timeout=60)[0])["steps"] == 1_500_000
    assert watcher.returncode == 0 and lengths(rlfeed.load(out)) == [1_500_000]


def test_gc_of_a_copy_without_empty_folders(logs, out):
    rlfeed.shard(logs, out)
    (out / "work").rmdir()
    assert rlfeed.gc(out, dry_run=True).files == [] and not (out / "work").exists()
    assert rlfeed.gc(out / "rlfeed-000001.json").files == []
