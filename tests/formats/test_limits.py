"""Each input here is loaded in a process whose memory is capped."""

import base64
import gzip
import io
import json
import pickle
import zipfile

import h5py
import lz4.frame
import numpy as np
import pytest

from tests.support import line, python, write_lines

LOAD = """
import re, resource, sys, rlfeed
load = rlfeed.load
used = int(re.search(r"VmData:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30, used + 2**30))
try:
    print(load(sys.argv[1], parallelism=1, limits=eval(sys.argv[2])).num_steps)
except rlfeed.DataError as error:
    print(error)
print(int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024)
"""
SMALL = {"line_bytes": 2**22, "array_bytes": 2**22}


def outcome(path, limits=None):
    message, _, megabytes = python("-c", LOAD, path, limits or {}, timeout=60).stdout.strip().rpartition("\n")
    return message, int(megabytes)


def packed_line(blob, **options):
    return json.dumps(line([1]) | {"obs": base64.b64encode(lz4.frame.compress(blob, **options)).decode()}).encode()


def archive(name, content):
    with zipfile.ZipFile(stream := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as file:
        file.writestr(name, content)
    return stream.getvalue()


def laughs():
    value = [0]
    for _ in range(40):
        value = [value, value]
    return pickle.dumps(value)


def huge_header():
    np.lib.format.write_array_header_1_0(
        stream := io.BytesIO(), {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
    )
    return stream.getvalue()


BOMBS = {
    "long.json": (lambda: b'{"a":"' + bytes(2**23), "line_bytes"),
    "deep.json": (lambda: b'{"obs":' + b"[" * 10**5 + b"]" * 10**5 + b"}", "nested"),
    "keys.json": (lambda: b'{"actions":1,"obs":' + b'{"a":' * 100 + b"1" + b"}" * 101, "64 levels"),
    "blank.json.gz": (lambda: gzip.compress(b" " * 2**20 + b"\n") * 200, "unpack_ratio"),
    "blank.zip": (lambda: archive("a.json", bytes(2**25)), "unpack_ratio"),
    "frame.json": (lambda: packed_line(bytes(2**25)), "array_bytes"),
    "unsized.json": (lambda: packed_line(bytes(2**25), store_size=False), "array_bytes"),
    "laughs.json": (lambda: packed_line(laughs()), "expands"),
    "memo.json": (lambda: packed_line(b"\x80\x02Nr\xff\xff\xff\x7f."), "memo"),
    "declared.npz": (lambda: archive("obs.npy", huge_header()), "unpack_ratio"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_past_a_limit(name, tmp_path):
    make, cause = BOMBS[name]
    (tmp_path / name).write_bytes(make())
    assert cause in outcome(tmp_path / name, SMALL)[0]


def test_a_declared_hdf5_array(tmp_path):
    with h5py.File(tmp_path / "a.hdf5", "w") as file:
        for name in ("observations", "actions"):
            file.create_dataset(name, (10**12, 4), "f4", chunks=(1024, 4))
    assert "unpacks to more than" in outcome(tmp_path)[0]


def test_long_lines_load_in_bounded_memory(tmp_path):
    text = json.dumps(line(np.random.default_rng(0).random((4000, 100)).tolist()))
    assert len(text) > 8e6
    (few, small), (many, large) = (
        outcome(write_lines(tmp_path / f"{count}.json", *[text] * count)) for count in (25, 100)
    )
    assert (few, many) == ("100000", "400000")
    assert large < 1.3 * small
