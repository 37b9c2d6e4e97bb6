"""Several real Ray nodes on this machine. One of them can't see the driver's folder."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import numpy as np
import psutil
import pytest
import ray

import rlfeed
from rlfeed.testing import assert_same_episodes, local_ray, make_episodes
from tests.support import UNSHARE, cli, joined, needs_namespaces, python, s3, writers

MADE = make_episodes([300] * 16)
pytestmark = needs_namespaces


# `ray start` refuses to join a cluster that is confined to loopback, so start the node as Ray's own tests do.
JOIN = """
import signal, subprocess, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
hidden, name, address = sys.argv[1:]
subprocess.check_call(["mount", "-t", "tmpfs", "none", hidden])
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
settings = RayParams(gcs_address=address, num_cpus=1, resources={name: 9}, object_store_memory=10**8, **ports)
node = Node(settings, head=False)
signal.pause()
"""


class Node:
    def __init__(self, name, hidden):
        command = [*UNSHARE, sys.executable, "-c", JOIN, hidden, name, ray.get_runtime_context().gcs_address]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
        while name not in ray.cluster_resources():
            assert self.process.poll() is None
            time.sleep(0.2)

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def kill(self):
        for process in [*self.descendants(), self.process] if self.process.poll() is None else ():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def hidden(tmp_path_factory):
    return tmp_path_factory.mktemp("hidden")


@pytest.fixture(scope="module", autouse=True)
def far(hidden):
    with local_ray(1, _system_config={"health_check_period_ms": 500, "health_check_failure_threshold": 10}):
        node = Node("far", hidden)
        yield node
        node.kill()


@pytest.fixture
def one_file(bucket, tmp_path):
    bucket.fs.put_file(str(writers.sample_batches(MADE, tmp_path / "a.json", 70)), f"{bucket.url}/a.json")
    return f"{bucket.url}/a.json"


def test_local_files_and_shards_reach_a_node_that_cant_see_them(hidden):
    path = writers.sample_batches(MADE, hidden / "a.json", 70)
    settings = {"paths": path, "parallelism": 4, "cache_dir": hidden / "cache"}
    _, shards = rlfeed.get_dataset_and_shards({"input": "dataset", "input_config": settings}, 2)

    @ray.remote(resources={"far": 1}, num_cpus=0)
    def read(shard):
        return os.path.exists(path), rlfeed.DatasetReader(
            shard, rlfeed.IOContext(config={"train_batch_size": 2400})
        ).next()

    for _ in range(2):
        is_visible, batch = ray.get(read.remote(shards[2]), timeout=120)
        assert not is_visible
        assert sorted(batch["rewards"]) == sorted(joined(MADE[8:], "rewards"))
    mapped = shards[1].map_batches(lambda batch: batch, resources={"far": 1}, num_cpus=0.5)
    assert np.isclose(joined(mapped.iter_batches(), "rewards").sum(), joined(MADE[:8], "rewards").sum(), atol=1e-3)


def test_one_file_is_split_and_no_steps_pass_through_the_driver(bucket, one_file, monkeypatch):
    driver = os.getpid()
    for name in ("rlfeed.ingest.collector.Collector.add", "rlfeed.store.segments.Segment.__init__"):
        monkeypatch.setattr(name, lambda *_: pytest.fail(f"steps in the driver, {driver}"))
    with s3.Proxy(bucket.endpoint) as proxy:
        rlfeed.shard(one_file, f"{bucket.url}/store", 3, parallelism=4, storage_options=bucket.through(proxy))
    monkeypatch.undo()
    assert sum(method == "PUT" and "/segments/" in path for method, path in proxy.requests) >= 4
    assert_same_episodes(rlfeed.load(f"{bucket.url}/store", storage_options=bucket.options), MADE)


def test_the_cli_joins_a_cluster(bucket, one_file):
    address = ray.get_runtime_context().gcs_address
    flags = [f"--storage-option={name}={value}" for name, value in bucket.options.items()]
    done = cli("shard", one_file, "--out", f"{bucket.url}/store", "--ray-address", address, *flags)
    assert "16 episodes" in done.stdout


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_ingest_survives_a_loss(victim, bucket, one_file, hidden, far):
    node = Node("doomed", hidden) if victim == "node" else far
    released = threading.Event()

    def hold(method, path):
        if method == "PUT" and "/segments/" in path:
            released.wait(120)

    def ingesting():
        with suppress(psutil.Error):
            return [process for process in node.descendants() if "rlfeed.ingest" in " ".join(process.cmdline())]

    def kill():
        deadline = time.monotonic() + 90
        while not (busy := ingesting()) and time.monotonic() < deadline:
            time.sleep(0.1)
        killed.extend(busy)
        node.kill() if victim == "node" else busy[0].send_signal(signal.SIGKILL)
        released.set()

    killed, killer = [], threading.Thread(target=kill)
    killer.start()
    with s3.Proxy(bucket.endpoint, hold) as proxy:
        rlfeed.shard(one_file, f"{bucket.url}/store", parallelism=6, storage_options=bucket.through(proxy))
    killer.join()
    assert killed
    assert_same_episodes(rlfeed.load(f"{bucket.url}/store", storage_options=bucket.options), MADE)


OWN_RAY = """
import os, subprocess, sys, time, psutil
subprocess.check_call("ip link set lo up", shell=True)
import ray, rlfeed
dataset = rlfeed.load(lambda: {"obs": [1, 2], "actions": [0, 0]}).to_ray()
assert dataset.map(lambda row: {"home": os.environ["HOME"]}).take(1) == [{"home": os.environ["HOME"]}]
listening = {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"}
assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}, listening
counters = dict(zip(*(row.split() for row in open("/proc/net/snmp").readlines()[:2])))
print(counters["OutNoRoutes"])
"""


@pytest.mark.skipif(os.geteuid() != 0 or subprocess.call("command -v ip", shell=True), reason="needs root and iproute2")
def test_a_ray_that_rlfeed_starts_stays_on_loopback(tmp_path):
    """With none of the tests' settings, in a network of its own that has no way out."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(tmp_path)}
    done = python(
        "-c", f"import os; os.execvp('unshare', ['unshare', '--net', {sys.executable!r}, '-c', {OWN_RAY!r}])", env=plain
    )
    assert done.stdout.split()[-1] == "0"
