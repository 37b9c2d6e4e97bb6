import json
import multiprocessing
import os
import pickle
import shutil
import stat

import numpy as np
import polars
import pyarrow as pa
import pytest

import rlfeed
from rlfeed import arrow
from rlfeed.store.cache import items, prune
from rlfeed.store.manifest import digest
from rlfeed.testing import assert_same_episodes, make_episodes
from tests.data import make_store_v1
from tests.support import DATA, of, s3

MADE = make_episodes([20, 30, 25, 25])


@pytest.fixture
def store(tmp_path):
    of(MADE).save(tmp_path / "store", shards=4)
    return tmp_path / "store"


def edit_manifest(store, change):
    manifest = json.loads((store / "rlfeed-000001.json").read_text())
    change(manifest)
    (store / "rlfeed-000001.json").write_text(json.dumps(manifest))


def test_a_store_of_format_1_opens_whole():
    path = DATA / "store-v1"
    assert rlfeed.verify(path) == []
    assert_same_episodes(rlfeed.load(path), make_store_v1.expected())
    assert rlfeed.load(path).index["source_id"].to_pylist() == ["e0", "e1", "e2", "e3"]
    assert_same_episodes(rlfeed.load(path, version=1)[:2], make_store_v1.expected()[:2])


def test_segments_are_plain_arrow(store):
    for read in (polars.read_ipc, lambda path: pa.ipc.open_file(path).read_all()):
        assert sorted(len(read(path)["obs"]) for path in store.glob("segments/*")) == [20, 25, 25, 30]


def test_each_shard_has_its_own_segments(tmp_path):
    summary = rlfeed.shard(DATA / "cartpole.zip", tmp_path, shards=5)
    used = [n for rank in range(5) for n in rlfeed.load(tmp_path).shard(rank, 5).view.segments]
    assert sorted(used) == list(range(len(list(tmp_path.glob("segments/*")))))
    assert sum(shard["steps"] for shard in summary.shards) == summary.steps


def test_a_moved_store_opens_by_folder_or_manifest(store, tmp_path, bucket):
    bucket.fs.put(str(store), f"{bucket.url}/copy", recursive=True)
    shutil.rmtree(store)
    bucket.fs.get(f"{bucket.url}/copy", str(tmp_path / "back"), recursive=True)
    for place in (f"{bucket.url}/copy", tmp_path / "back"):
        for path in (place, f"{place}/rlfeed-000001.json"):
            assert_same_episodes(rlfeed.load(path, storage_options=bucket.options), MADE)


def test_a_folder_of_stores_lists_them(store):
    shutil.copytree(store, store.with_name("other"))
    with pytest.raises(rlfeed.StoreError, match=r"not a store itself.*other.*store"):
        rlfeed.load(store.parent)


def test_settings_that_cant_apply_to_a_store(store):
    with pytest.raises(rlfeed.ConfigError, match="dtypes"):
        rlfeed.load(store, dtypes={"obs": "float16"})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=2, segments=None), "Upgrade rlfeed"),
        (lambda m: m["segments"][0].update(path="../x.arrow"), "outside the store"),
        (lambda m: m["runs"].update(path="/etc/hostname"), "outside the store"),
        (lambda m: m["segments"][0].update(rows=10**6), "damaged"),
        (lambda m: m["segments"][0].update(successors=50), "damaged"),
        (lambda m: m["segments"].reverse(), "damaged"),
        (lambda m: m["segments"].pop(), "damaged"),
        (lambda m: m["layouts"][0]["leaves"][0].update(shape=[400]), "damaged"),
        (lambda m: m["layouts"][0]["leaves"][0].update(dtype="float64"), "damaged"),
        (lambda m: m["layouts"][0]["leaves"][0].update(dtype="object"), "damaged"),
        (lambda m: m.pop("episodes"), "not a valid manifest"),
    ],
)
def test_an_inconsistent_manifest(store, change, message):
    edit_manifest(store, change)
    with pytest.raises(rlfeed.StoreError, match=message):
        list(rlfeed.load(store).batches(10))


@pytest.mark.parametrize("table", ["runs", "episodes"])
def test_an_index_that_points_outside_its_segments(store, table):
    entry = json.loads((store / "rlfeed-000001.json").read_text())[table]
    whole = pa.ipc.open_file((store / entry["path"]).read_bytes()).read_all()
    for name in {"segment", "row", "length", "successor", "first_run", "runs"} & set(whole.column_names):
        for wrong in (-5, 10**6) if (table, name) != ("episodes", "successor") else ():
            changed = whole.set_column(whole.column_names.index(name), name, pa.array([wrong] * 4, whole[name].type))
            with (store / entry["path"]).open("wb") as stream:
                arrow.write_table(stream, changed)
            edit_manifest(store, lambda m: m[table].update(hash=digest((store / entry["path"]).read_bytes())))
            with pytest.raises(rlfeed.StoreError, match="does not fit"):
                list(rlfeed.load(store).batches(10))


def test_verify_names_the_damaged_file(store):
    assert rlfeed.verify(store) == []
    flipped, cut, gone, _ = sorted(store.glob("segments/*"))
    data = bytearray(flipped.read_bytes())
    data[len(data) // 2] ^= 1
    flipped.write_bytes(data)
    os.truncate(cut, 100)
    with pytest.raises(rlfeed.StoreError, match=cut.name):
        rlfeed.load(store)
    gone.unlink()
    assert sorted(error.file for error in rlfeed.verify(store)) == [str(flipped), str(cut), str(gone)]


def read_shard(url, options):
    assert_same_episodes(rlfeed.load(url, storage_options=options).shard(1, 4), MADE[1:2])


@pytest.mark.parametrize("compress", [False, True])
def test_a_worker_downloads_only_its_shard_and_once(bucket, compress):
    of(MADE).save(bucket.url, shards=4, compress=compress, storage_options=bucket.options)
    with s3.Proxy(bucket.endpoint) as proxy, multiprocessing.get_context("fork").Pool(3) as pool:
        pool.starmap(read_shard, [(bucket.url, bucket.through(proxy))] * 3)
    assert sum(method == "GET" and "/segments/" in path for method, path in proxy.requests) == 1


def test_a_download_is_checked_and_a_bad_one_is_not_kept(bucket):
    of(MADE).save(bucket.url, storage_options=bucket.options)
    (path,) = bucket.fs.ls(f"{bucket.url}/segments")
    whole = bucket.fs.cat(path)
    bucket.fs.pipe(path, whole[:999] + b"?" + whole[1000:])
    with pytest.raises(rlfeed.StoreError, match=r"segments/.*hash"):
        rlfeed.load(bucket.url, storage_options=bucket.options)[0]
    bucket.fs.pipe(path, whole)
    assert_same_episodes(rlfeed.load(bucket.url, storage_options=bucket.options), MADE)


def test_compression(tmp_path):
    made = [{"obs": np.zeros((1000, 50)), "actions": np.zeros(1000)}]
    saved = of(made).save(tmp_path, compress=True)
    assert saved.view.extent()["bytes"] < 10_000
    assert_same_episodes(saved, made)


def test_the_cache_keeps_to_its_limit_but_never_evicts_what_is_in_use(cache, monkeypatch):
    held = pickle.loads(pickle.dumps(rlfeed.load(DATA / "pendulum.json")))
    rlfeed.load(DATA / "cartpole.zip")
    assert [item.in_use for item in items(cache)] == [True, False]
    monkeypatch.setenv("RLFEED_CACHE_LIMIT", "1KB")
    of(MADE)
    assert [item.label for item in items(cache)] == [str(DATA / "pendulum.json"), "loader <lambda>"]
    assert [item.label for item in prune(cache, 0)] == ["loader <lambda>"]
    assert held[11].count == 200
    assert stat.S_IMODE(next(cache.iterdir()).stat().st_mode) == 0o700
