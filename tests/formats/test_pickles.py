import collections
import os
import pickle
from unittest import mock

import msgpack
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlfeed
from rlfeed.batch import unbatch
from rlfeed.formats.pickles import deflate, inflate, pack, pickle_rows, unpickle
from rlfeed.testing import make_episodes
from tests.support import line, write_lines


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize(
    "value",
    [
        np.arange(6, dtype=">i4").reshape(2, 3),
        np.asfortranarray(np.arange(6.0).reshape(2, 3)),
        np.float32(1.5),
        np.array([{"a": 1}, None]),
        collections.OrderedDict(a=np.zeros(2), b=(np.zeros(2), [1, "x"])),
        {"a": np.zeros(2), "b": np.zeros(2), "c": {}},
    ],
)
def test_arrays_and_containers(value, protocol):
    for _ in range(2):  # the second time from the template
        np.testing.assert_equal(unpickle(pickle.dumps(value, protocol)), value)


def test_a_template_is_not_applied_to_another_pickle():
    for value in (np.zeros((2, 3), "f4"), np.ones((3, 2), "f4"), np.ones((3, 2), "i4"), np.full((3, 2), 2, "i4")):
        found = unpickle(pickle.dumps(value, 5))
        assert (found.dtype, found.tolist()) == (value.dtype, value.tolist())


@pytest.mark.parametrize(
    "space",
    [{"a": (2, 3), "b": 4}, [2, (1,), ((2,), bool)], {"a": ((), bool), "b": (0,)}, [((1,), "u1")] * 2, [(2000,)]],
)
def test_rows_pickled_from_a_mould_are_pythons_own(space):
    columns = make_episodes([9], obs=space)[0]["obs"]
    for blob, row in zip(pickle_rows(columns), unbatch(columns), strict=True):
        np.testing.assert_equal(pickle.loads(blob), row)
        assert repr(pickle.loads(blob)) == repr(row)


def carriers(trap):
    tag = {"ARROW:extension:name": "ray.data.arrow_pickled_object", "ARROW:extension:metadata": ""}
    tagged = pa.schema([pa.field("obs", pa.large_binary(), metadata=tag), ("actions", pa.int64())])
    cell = {b"nd": True, b"kind": b"O", b"type": "|O", b"shape": [1], b"data": pickle.dumps(trap)}
    return {
        "packed": pa.table({"obs": [pack(trap)], "actions": [0]}),
        "tagged": pa.table({"obs": [pickle.dumps(trap)], "actions": [0]}, tagged),
        "episode": pa.table({"item": [msgpack.packb({"observations": cell})]}),
    }


@pytest.fixture
def unpickling_hooks():
    """Ray Data and RLlib each put code in place that unpickles."""
    import ray.data  # noqa: F401
    from ray.rllib.utils.checkpoints import try_import_msgpack

    # RLlib patches the module for good, and this process would then send arrays that Ray's workers can't read.
    with mock.patch.dict(vars(msgpack)):
        try_import_msgpack(error=True)
        yield


@pytest.mark.usefixtures("unpickling_hooks")
@pytest.mark.parametrize("kind", ["json", "packed", "tagged", "episode", "npz"])
def test_data_never_runs_code(kind, tmp_path):
    trap = Trap(tmp_path / "ran")
    if kind == "json":
        write_lines(tmp_path / "a.json", line([1]) | {"obs": pack(trap)})
    elif kind == "npz":
        np.savez(tmp_path / "a.npz", obs=np.array([trap]), actions=[0])
    else:
        pq.write_table(carriers(trap)[kind], tmp_path / "a.parquet")
    with pytest.raises(
        rlfeed.DataError, match="pickled objects" if kind == "npz" else r"(line|row) 1: .*names \w+\.mkdir"
    ):
        rlfeed.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_many_small_cells_decode_together_and_a_cut_one_is_found():
    blobs = [pickle.dumps(np.random.default_rng(n).random(8)) for n in range(100)]
    cells = deflate(blobs)
    assert inflate(cells, 2**30) == blobs
    cells[50] = cells[50][:-12]
    with pytest.raises(rlfeed.DataError, match="damaged"):
        inflate(cells, 2**30)
