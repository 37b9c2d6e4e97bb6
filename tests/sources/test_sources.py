import bz2
import gzip
import json
import os
import zipfile

import fsspec
import pytest
import smart_open

import rlfeed
from tests.support import DATA, line, observed, write_lines


def text(*obs):
    return json.dumps(line(list(obs))) + "\n"


def archive(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return str(path)


@pytest.fixture
def logs(tmp_path):
    for number, name in ((10, "part-10.json"), (2, "part-2.json"), (11, "sub.jsonl/deep/x.JSON")):
        write_lines(tmp_path / "lo[g]s" / name, line([number]))
    for marker in ("_SUCCESS", ".DS_Store", "a.crc", "__MACOSX/._x.json", ".ipynb_checkpoints/part-2.json"):
        write_lines(tmp_path / "lo[g]s" / marker, "junk")
    write_lines(tmp_path / "lo[g]s/README.md", "# Notes")
    return tmp_path / "lo[g]s"


def test_folders_globs_and_lists(logs, monkeypatch):
    episodes = rlfeed.load(logs)
    assert observed(episodes) == [[2], [10], [11]]
    assert "README.md" in episodes.notes[0]
    monkeypatch.chdir(logs)
    assert observed(rlfeed.load("part-*.json")) == [[2], [10]]
    assert observed(rlfeed.load("**/*")) == [[2], [10], [11]]
    assert observed(rlfeed.load(["sub.jsonl", "part-10.json", "part-2.json", "part-2.json"])) == [[11], [2], [10]]
    assert observed(rlfeed.load(f"file://{logs}/part-2.json")) == [[2]]


def test_the_working_folder_comes_before_base_dir(logs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert observed(rlfeed.load("part-2.json", base_dir=logs)) == [[2]]
    monkeypatch.setenv("RLFEED_BASE_DIR", str(logs))
    write_lines(tmp_path / "part-2.json", line([99]))
    assert observed(rlfeed.load(["part-2.json", "sub.jsonl"])) == [[99], [11]]
    with pytest.raises(FileNotFoundError, match=r"gone\.json.*looked for .* or "):
        rlfeed.load("gone.json")


def test_loading_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o555)
    assert len(rlfeed.load(DATA / "cartpole.zip")) == 16
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".zst"])
def test_compressed_streams(suffix, tmp_path):
    path = tmp_path / f"a.json{suffix}"
    with smart_open.open(path, "wb") as stream:
        stream.write((DATA / "pendulum.json").read_bytes())
    assert rlfeed.load(path).num_steps == 2400
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(rlfeed.DataError, match="cut short"):
        rlfeed.load(path)


MEMBERS = {
    "b/odd name.log": text(2),
    "a.json": text(1),
    "c.json.gz": gzip.compress(text(3).encode()),
    "__MACOSX/._a.json": "x",
}


def test_zip_members_under_any_names(tmp_path):
    assert observed(rlfeed.load(archive(tmp_path / "x.zip", MEMBERS))) == [[1], [2], [3]]


def test_sources_on_s3(bucket, tmp_path):
    bucket.fs.put_file(archive(tmp_path / "x.zip", MEMBERS), f"{bucket.url}/x.zip")
    bucket.fs.pipe(
        {f"{bucket.url}/d/4.json": text(4).encode(), f"{bucket.url}/d/5.json.bz2": bz2.compress(text(5).encode())}
    )
    bucket.fs.pipe(f"{bucket.url}/d/_SUCCESS", b"x")

    def load(path, **settings):
        return rlfeed.load(f"{bucket.url}/{path}", storage_options=bucket.options, **settings)

    assert observed(load("x.zip")) == [[1], [2], [3]]
    assert observed(load("d")) == observed(load("d/*.json*", parallelism=2)) == [[4], [5]]
    bucket.fs.pipe(f"{bucket.url}/d/4.json", text(6).encode())
    assert observed(load("d/")) == [[6], [5]]
    with pytest.raises(FileNotFoundError):
        load("none")


def test_any_fsspec_url():
    fsspec.filesystem("memory").pipe("/logs/a.json", (DATA / "pendulum.json").read_bytes())
    episodes = rlfeed.load("memory://logs", parallelism=3)
    assert episodes.save("memory://kept", shards=2)[11]["rewards"].tolist() == episodes[11]["rewards"].tolist()


def test_mixed_formats_in_a_folder_ask_for_one(tmp_path):
    write_lines(tmp_path / "a.json", line([1]))
    write_lines(tmp_path / "b.csv", "obs,action,reward", "2,0,1")
    with pytest.raises(rlfeed.DataError, match="several formats"):
        rlfeed.load(tmp_path)
    assert observed(rlfeed.load(tmp_path, format="csv")) == [[2]]
    assert observed(rlfeed.load([tmp_path / "a.json", tmp_path / "b.csv"])) == [[1], [2]]


class TestUnzip:
    @pytest.fixture(autouse=True)
    def _work_here(self, tmp_path, monkeypatch):
        (tmp_path / "work").mkdir()
        monkeypatch.chdir(tmp_path / "work")

    def test_one_member_takes_the_archives_name(self, tmp_path):
        archive(tmp_path / "enormous.zip", {"inner/data.json": text(1), "README": "x"})
        for _ in range(2):
            assert rlfeed.unzip_if_needed(["enormous.zip"], "json", tmp_path) == [str(tmp_path / "work/enormous.json")]
        assert os.listdir() == ["enormous.json"]

    def test_from_s3(self, tmp_path, bucket):
        bucket.fs.put_file(archive(tmp_path / "x.zip", {"a.json": text(1), "b/c.json": text(2)}), f"{bucket.url}/x.zip")
        paths = rlfeed.unzip_if_needed([f"{bucket.url}/x.zip"], "json", storage_options=bucket.options)
        assert paths == [os.path.abspath("a.json"), os.path.abspath("b/c.json")]
        assert observed(rlfeed.load(paths)) == [[1], [2]]

    def test_other_paths(self):
        paths = rlfeed.unzip_if_needed(["pendulum.json", "s3://b/k.json"], "json", DATA)
        assert paths == [str(DATA / "pendulum.json"), "s3://b/k.json"]
        with pytest.raises(FileNotFoundError):
            rlfeed.unzip_if_needed(["gone.zip"], "json")

    def test_never_over_a_different_file(self, tmp_path):
        write_lines("x.json", "mine")
        with pytest.raises(rlfeed.Error, match="differs"):
            rlfeed.unzip_if_needed([archive(tmp_path / "x.zip", {"x.json": text(1)})], "json")
        assert (tmp_path / "work/x.json").read_text() == "mine\n"

    @pytest.mark.parametrize("name", ["../out.json", "link/out.json", "ABSOLUTE"])
    def test_never_outside_the_folder(self, name, tmp_path):
        os.symlink(tmp_path, "link")
        members = {"a.json": text(1), name.replace("ABSOLUTE", str(tmp_path / "out.json")): text(2)}
        with pytest.raises(rlfeed.DataError, match="outside"):
            rlfeed.unzip_if_needed([archive(tmp_path / "x.zip", members)], "json")
        assert not (tmp_path / "out.json").exists()
