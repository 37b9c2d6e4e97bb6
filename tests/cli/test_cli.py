import json
import os
import pty
import subprocess
import sys

import pytest

from tests.support import DATA, ROOT, cli, line, python, write_lines

PENDULUM = DATA / "pendulum.json"


def as_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def test_a_stores_life(tmp_path):
    store = tmp_path / "store"
    rows = cli("shard", ROOT / "configs/local_json.yaml", "--out", store, "--shards", 2).stdout.splitlines()[-3:]
    assert [row.split()[:3] for row in rows] == [
        ["shard", "episodes", "steps"],
        ["0", "6", "1,200"],
        ["1", "6", "1,200"],
    ]
    assert as_json("shard", PENDULUM, "--out", store, "--format", "json")["committed"] is False
    assert as_json("verify", store) == {"ok": True, "damaged": []}
    assert as_json("gc", store, "--keep", "1h")["versions"] == []
    assert as_json("export", store, "--to", "d4rl", "--out", tmp_path / "a.hdf5")["steps"] == 2400
    damaged = next(store.glob("segments/*"))
    damaged.write_bytes(b"x")
    done = cli("verify", store, check=False)
    assert (done.returncode, damaged.name in done.stdout) == (1, True)


def test_sharding_starts_no_ray_and_draws_a_bar_on_a_terminal(tmp_path):
    ours, theirs = pty.openpty()
    code = "import atexit, sys; from rlfeed.cli.app import main\n"
    code += "atexit.register(lambda: print('ray' in sys.modules)); main()"
    arguments = ["shard", PENDULUM, "--out", tmp_path, "--parallelism", "2"]
    done = subprocess.run(
        [sys.executable, "-c", code, *arguments],
        stderr=theirs,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm"},
    )
    assert done.stdout.endswith(b"False\n")
    assert b"100%" in os.read(ours, 10**5)


def test_flags_set_the_config():
    columns = ["obs=state_0,state_2", "actions=push", "terminateds=~alive"]
    summary = as_json(
        "inspect",
        DATA / "cartpole.parquet",
        *(f"--column={c}" for c in columns),
        "--dtype=obs=float16",
        "--exclude=gain",
    )
    assert (summary["columns"][0]["dtype"], summary["columns"][0]["shape"], summary["episodes"]) == ("float16", [2], 16)
    assert "gain" not in [column["name"] for column in summary["columns"]]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["shard", "bad.json", "--out", "out"], 1, "bad.json, line 2: is cut short"),
        (["inspect", "gone.json"], 1, "no such file"),
        (["inspect", PENDULUM, "--episode", 12], 2, "no episode 12"),
        (["shard", PENDULUM, "--out", "out", "--shards", 9999], 2, "Ask for fewer"),
        (["check", PENDULUM, "--action-bounds", "2"], 2, "must look like"),
        (["gc", "."], 1, "is not a store"),
    ],
)
def test_errors_have_no_traceback(arguments, status, message, tmp_path):
    write_lines(tmp_path / "bad.json", line([1]), '{"obs": [1')
    done = cli(*arguments, check=False, cwd=tmp_path)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (status, True, False)


def test_check_gates_a_pipeline():
    assert as_json("check", PENDULUM) == {"ok": True, "findings": []}
    done = cli("check", PENDULUM, "--action-bounds=-1:1", check=False)
    assert (done.returncode, done.stdout.splitlines()[0]) == (1, "ERROR action_out_of_bounds")


def test_profile_and_query(tmp_path):
    assert cli("profile", PENDULUM, "--seconds", 0.3, "--save", tmp_path / "p.json").stdout.startswith("The trainer")
    found = as_json("profile", "--load", tmp_path / "p.json", "--where", "kind=decode,write", "--descending")
    assert [stage["kind"] for stage in found["stages"]] == ["write", "decode"]
    assert [stage["kind"] for stage in as_json("profile", "--load", tmp_path / "p.json", "--stage", 0)["stages"]] == [
        "decode",
        "group",
    ]


def test_the_cache():
    cli("inspect", PENDULUM)
    assert str(PENDULUM) in [entry["label"] for entry in as_json("cache", "list")["entries"]]
    cli("cache", "prune")
    assert "0 bytes" in cli("cache", "list").stdout


@pytest.mark.parametrize("command", [["inspect"], ["inspect", "--episode=0"], ["check"], ["profile", "--seconds=0.1"]])
def test_output_fits_80_columns_and_names_stay_text(command, tmp_path):
    name = "[bold red]\x1b[2J" + "long_" * 9
    write_lines(tmp_path / "a.json", line([0] * 9) | {"obs": {name: [[1e-9 * n] * 30 for n in range(9)]}})
    text = cli(*command, "a.json", cwd=tmp_path, env=os.environ | {"COLUMNS": "80"}).stdout
    assert "\x1b" not in text
    assert max(len(row) for row in text.splitlines() if str(tmp_path) not in row) <= 80


def test_help_imports_nothing_heavy():
    code = "import sys, rlfeed.cli.app; print({'numpy', 'pyarrow', 'ray', 'pydantic'} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
