import re

import pytest

import rlfeed
from rlfeed.config import make_config
from tests.support import DATA, ROOT, python


@pytest.mark.parametrize(("name", "episodes"), [("local_json", 12), ("parquet_columns", 16), ("zip", 16)])
def test_example_configs_work_from_any_folder(name, episodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(rlfeed.load(ROOT / "configs" / f"{name}.yaml")) == episodes


def test_the_s3_example_works(bucket, monkeypatch):
    bucket.fs.mkdir("rollouts")
    bucket.fs.put_file(str(DATA / "pendulum.json"), "rollouts/pendulum/a.json")
    assert len(rlfeed.load(ROOT / "configs/s3.yaml", storage_options=bucket.options)) == 12


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"path": "x"}, "Did you mean 'paths'"),
        ({"paths": "x", "columns": {"action": "a"}}, "Did you mean 'actions'"),
        ({"paths": "x", "csv_options": {"delimeter": ";"}}, "Did you mean 'delimiter'"),
        ({"paths": "x", "parallelism": 0}, "parallelism"),
        ({"paths": "x", "dtypes": {"obs": "floot"}}, "floot"),
        ({"paths": "x", "format": "jsno"}, "Did you mean 'json'"),
        ({"loader_fn": "nowhere:f"}, "Can't find"),
        ({"input": "dataset", "paths": "x"}, "inside `input_config`"),
    ],
)
def test_bad_settings_name_the_fault(settings, message):
    with pytest.raises(rlfeed.ConfigError, match=re.escape(message)):
        rlfeed.load(settings)


@pytest.mark.parametrize(
    ("text", "message"),
    [("paths: a\npaths: b", "twice"), ("- a", "must map"), ("paths: !!python/name:os.system", "YAML")],
)
def test_bad_yaml(text, message, tmp_path):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(rlfeed.ConfigError, match=message):
        rlfeed.load(tmp_path / "c.yaml")


def test_a_config_that_is_only_found_is_never_read(tmp_path):
    (tmp_path / "c.yaml").write_text("loader_fn: os:abort")
    (tmp_path / "a.json").write_bytes((DATA / "pendulum.json").read_bytes())
    assert len(rlfeed.load(tmp_path)) == 12


def test_a_loader_is_found_beside_its_config(tmp_path):
    (tmp_path / "beside.py").write_text("def make(): return {'obs': [1, 2], 'actions': [0, 0]}")
    (tmp_path / "c.yml").write_text("loader_fn: beside:make")
    assert rlfeed.load(tmp_path / "c.yml").num_steps == 2


def test_secrets_are_not_shown():
    assert "hunter2" not in repr(make_config("x", storage_options={"secret": "hunter2"}))


def test_importing_and_loading_are_light():
    code = f"import sys, rlfeed; rlfeed.load({str(DATA / 'pendulum.json')!r}); "
    code += "print({'ray', 'numba'} & set(sys.modules))"
    assert python("-c", code).stdout.strip() == "set()"


def test_a_missing_extra_is_named(tmp_path):
    (tmp_path / "a.hdf5").write_bytes(b"\x89HDF")
    code = f"import sys, rlfeed; sys.modules['h5py'] = None; rlfeed.load({str(tmp_path)!r})"
    assert 'pip install ".[hdf5]"' in python("-c", code, check=False).stderr


def test_a_keyword_adds_to_a_files_map(tmp_path):
    (tmp_path / "a.csv").write_text("x,action,reward,shaped\n0,0,1,100\n")
    (tmp_path / "c.yaml").write_text("paths: a.csv\ncolumns: {rewards: shaped}\n")
    assert rlfeed.load(tmp_path / "c.yaml", columns={"obs": "x"}).returns.tolist() == [100]


def test_the_parent_of_a_linked_folder(tmp_path):
    (tmp_path / "real/configs").mkdir(parents=True)
    (tmp_path / "configs").symlink_to("real/configs")
    (tmp_path / "real/a.csv").write_text("obs,action\n7,0\n")
    (tmp_path / "configs/c.yaml").write_text("paths: ../*.csv\n")
    assert rlfeed.load(tmp_path / "configs/c.yaml")[0]["obs"].tolist() == [7]


@pytest.mark.parametrize("value", ["*hunter2", "!hunter2 x", "!hunter2!x y", "2024-13-45"])
def test_a_yaml_error_keeps_the_secret(value, tmp_path):
    (tmp_path / "c.yaml").write_text(f"paths: a\nstorage_options:\n  secret: {value}\n")
    with pytest.raises(rlfeed.ConfigError, match="YAML") as caught:
        rlfeed.load(tmp_path / "c.yaml")
    assert "hunter2" not in str(caught.value).replace(str(tmp_path), "")
