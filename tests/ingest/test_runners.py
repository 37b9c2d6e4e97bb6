import gc
import re
import sys
from contextlib import suppress
from pathlib import Path

import fsspec.asyn
import pytest

from rlfeed.ingest.runners import LocalRunner
from rlfeed.sources.places import Place
from tests.support import s3


def watched_sockets():
    """What this process's event loops listen to. A forked child shares these lists."""
    watched = set()
    for info in Path("/proc/self/fdinfo").iterdir():
        with suppress(OSError):
            watched |= set(re.findall(r"^tfd:.* ino:(\w+)", info.read_text(), re.MULTILINE))
    return watched


@pytest.mark.skipif(sys.platform != "linux", reason="workers fork only on Linux")
def test_a_worker_leaves_its_parents_connections_alone(bucket):
    async def collect():
        gc.collect()

    def task():
        fsspec.asyn.sync(fsspec.asyn.get_loop(), collect)
        return place.read()

    bucket.fs.pipe(f"{bucket.url}/a", b"x")
    with s3.Proxy(bucket.endpoint) as proxy:
        place, idle = Place.of(f"{bucket.url}/a", bucket.through(proxy)), watched_sockets()
        place.read()
        connections = watched_sockets() - idle
        assert list(LocalRunner().run([task, task], [place])) == [b"x"] * 2
        assert connections and connections <= watched_sockets()
