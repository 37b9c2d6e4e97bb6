"""atheris on the decoders: any bytes must give steps or a DataError, and the JSON scanner must agree with Python."""

import json
import pickle
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["rlfeed"], exclude=["rlfeed.compiled", "rlfeed.formats.json_scan"]):
    from rlfeed.config import make_config
    from rlfeed.errors import DataError
    from rlfeed.formats import delimited, json_lines, layouts, pickles, rllib_episodes  # noqa: F401
    from rlfeed.formats.base import Reading, Split
    from rlfeed.formats.json_parser import LONG_LINE_BYTES, LineParser
    from rlfeed.formats.registry import get_format
    from rlfeed.ingest.collector import Collector
    from rlfeed.sources.files import SourceFile
    from rlfeed.sources.places import Place

CONFIG, SCANNER = make_config("x", limits={"array_bytes": 2**24}), LineParser(scan=True)


class Discard:
    def add(self, piece):
        pass


def collect(decode):
    reading = Reading(CONFIG, "x")
    collector = Collector(Discard(), CONFIG, [reading])
    for fragment in decode(reading):
        collector.add(fragment, 0)
    collector.finish()


def as_file(kind):
    def decode(data):
        file = SourceFile(Place("x", "memory://x"), len(data), limits=CONFIG.limits, fetched=(0, data))
        collect(lambda reading: get_format(kind).read(Split(file), reading))

    return decode


def scan(data):
    def canonical(value):
        if isinstance(value, dict):
            return {key: canonical(member) for key, member in value.items()}
        if isinstance(value, list | np.ndarray):
            return [canonical(member) for member in value]
        return value if value is None or isinstance(value, str) else repr(float(value) + 0.0)

    found = SCANNER.parse(b" " * LONG_LINE_BYTES + data)
    if len(max(data.split(b","), key=len)) < 300 and data.count(b"[") < 200:
        assert canonical(found) == canonical(json.loads(data.decode()))


def episode(data):
    collect(lambda reading: rllib_episodes.stored_episode_fragments([data], np.ones(1, int), reading))


DECODERS = [as_file("json"), as_file("csv"), as_file("npz"), pickles.unpickle, scan, episode]


def one_input(data):
    try:
        DECODERS[data[0] % len(DECODERS)](data[1:]) if len(data) > 1 else None
    except DataError:
        return


def seeds(folder):
    import pyarrow.parquet as pq

    from rlfeed.testing import make_episodes, to_steps
    from tests.support import writers

    made, nested = make_episodes([2, 1], obs=(2,)), to_steps(make_episodes([3], obs={"a": (2,)}, actions=[2, (1,)]))
    for write in (writers.json_rows, writers.json_array, writers.csv_rows, writers.imitation, writers.rllib_episodes):
        write(made, folder)
    for packed in (False, True):
        yield 0, "".join(writers.batch_lines(nested, [2], packed)).encode()
    for number, name in ((0, "rows.jsonl"), (0, "rows.json"), (1, "rows.csv"), (2, "rollouts.npz")):
        yield number, (folder / name).read_bytes()
    yield from ((3, pickle.dumps(nested, protocol)) for protocol in (2, 5))
    yield (
        4,
        json.dumps(
            {"a": np.random.default_rng(0).random((4, 2)).tolist(), "b": [False] * 12, "c": pickles.pack([1] * 9)}
        ).encode(),
    )
    yield from ((5, cell) for cell in pq.read_table(folder / "episodes.parquet")["item"].to_pylist())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as corpus:
        for count, (number, seed) in enumerate(seeds(Path(scratch))):
            Path(corpus, str(count)).write_bytes(bytes([number]) + seed)
            one_input(bytes([number]) + seed)
        seconds = sys.argv[1] if sys.argv[1:] else 60
        atheris.Setup(
            [
                sys.argv[0],
                corpus,
                f"-max_total_time={seconds}",
                "-timeout=10",
                "-rss_limit_mb=4096",
                "-malloc_limit_mb=2048",
            ],
            one_input,
        )
        atheris.Fuzz()
