import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlfeed
from rlfeed.formats.json_parser import LineParser, load_scanner
from tests.support import DATA, endings, lengths, line, observed, write_lines

GOOD = line([[1.0, 2.0], [3.0, 4.0]])


def test_a_bom_crlf_blank_lines_and_nan_are_ordinary(tmp_path):
    text = "\ufeff" + json.dumps(line([1.5, float("nan")])) + "\r\n\r\n  \r\n" + json.dumps(line([float("-inf")]))
    (tmp_path / "a.json").write_bytes(text.encode())
    np.testing.assert_array_equal(rlfeed.load(tmp_path)[0]["obs"], [1.5, np.nan, -np.inf])


@pytest.mark.parametrize("parallelism", [1, 3])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (json.dumps(GOOD)[:-9], "cut short"),
        ("{oops}", "not valid JSON"),
        ("12", "not a JSON object"),
        (GOOD | {"actions": [0]}, "'rewards' has 2 rows and 'actions' has 1"),
        (GOOD | {"obs": [[1.0, 2.0], [3.0]]}, "differ in shape"),
        (GOOD | {"obs": [[1.0, 2.0], None]}, "no value in 'obs'"),
        (GOOD | {"obs": "BCJNGGhA!!"}, "damaged"),
        (GOOD | {"rewards": ["a", "b"]}, "must be numbers"),
        (GOOD | {"dones": [0, 2]}, "not true or false"),
        (GOOD | {"new_obs": [[1.0], [2.0]]}, "differ in shape"),
        ({"type": "SampleBatch", "obs": [[1.0, 2.0]]}, "no column for actions"),
    ],
)
def test_a_bad_line_is_named_or_skipped(bad, cause, parallelism, tmp_path):
    path = write_lines(tmp_path / "a.json", *[GOOD] * 6, "", bad, GOOD)
    with pytest.raises(rlfeed.DataError, match=f"{re.escape(path)}, line 8: .*{cause}"):
        rlfeed.shard(path, tmp_path / "out", parallelism=parallelism)
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    episodes = rlfeed.load(path, on_error="skip", parallelism=parallelism)
    assert lengths(episodes) == [12, 2]
    assert [(entry["file"], entry["record"]) for entry in episodes.skipped] == [(path, 8)]


def test_shapes_that_disagree_name_both_places(tmp_path):
    write_lines(tmp_path / "a.json", line([1], extra=[[1, 2]]))
    write_lines(tmp_path / "b.json", line([1], extra=[[1, 2]]), line([1], extra=[[1, 2, 3]]))
    with pytest.raises(
        rlfeed.DataError, match=r"b\.json, line 2: column 'extra' .*\(3,\).*\(2,\) in .*a\.json, line 1"
    ):
        rlfeed.load(tmp_path)
    assert rlfeed.load(tmp_path, dtypes={"extra": "object"})[1]["extra"].tolist() == [[1, 2], [1, 2, 3]]
    assert "extra" not in rlfeed.load(tmp_path, exclude="extra").schema


@pytest.mark.parametrize("content", ["", "\n\n", json.dumps(line([]))])
def test_no_data_at_all(content, tmp_path):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(rlfeed.DataError, match="no steps"):
        rlfeed.load(tmp_path / "a.json")


def test_values_do_not_change(tmp_path):
    ids = [2**63 + 5, 2**53 + 1]
    infos = [{"a": {"b": [1, None]}, "nan": float("inf")}, {}]
    extras = {"big": ids, "exact": [0.5, 2], "fine": [0.1, 0.2], "name": ["é", "BC"], "infos": infos}
    episodes = rlfeed.load(write_lines(tmp_path / "a.json", line([1, 2], eps_id=[ids[0]] * 2, **extras)))
    assert {name: episodes[0][name].tolist() for name in extras} == extras
    assert [episodes.schema[name].dtype for name in ("exact", "fine", "big")] == [np.float32, np.float64, np.uint64]
    assert episodes.index["source_id"].to_pylist() == ids[:1]


@pytest.mark.parametrize("parallelism", [1, 3])
def test_types_are_the_widest_whatever_the_parallelism(parallelism, tmp_path):
    for name, obs, more in (("a", 1, {"x": [3]}), ("b", 0.5, {}), ("c", 2, {"x": [4]})):
        write_lines(tmp_path / f"{name}.json", line([obs], rewards=[0.1 if name == "c" else 1.0], **more))
    batch = next(
        rlfeed.load(tmp_path, parallelism=parallelism).batches(3, columns=["obs", "rewards", "x"], shuffle=False)
    )
    assert (batch["obs"].dtype, batch["obs"].tolist(), batch["rewards"].tolist()) == (
        np.float32,
        [1, 0.5, 2],
        [1, 1, 0.1],
    )
    np.testing.assert_array_equal(batch["x"], [3, np.nan, 4])


def test_numbers_written_as_text(tmp_path):
    path = write_lines(tmp_path / "a.json", line([["0.5", "1"]]))
    with pytest.raises(rlfeed.DataError, match="written as text"):
        rlfeed.load(path)
    assert observed(rlfeed.load(path, dtypes={"obs": "float32"})) == [[[0.5, 1]]]


def test_time_limits(tmp_path):
    limit = [{}, {"TimeLimit.truncated": True}]
    lines = [
        line([1, 2], dones=[0.0, 1.0], infos=limit),
        line([3, 4], dones=[0, 0], infos=limit),
        line([5], dones=[1], infos=[{}]),
    ]
    episodes = rlfeed.load(write_lines(tmp_path / "a.json", *lines))
    assert endings(episodes) == ["truncated", "truncated", "terminated"]
    assert endings(rlfeed.load(tmp_path, columns={"truncateds": "dones"})) == ["truncated"] * 3


def test_per_sequence_columns_are_reported(tmp_path):
    episodes = rlfeed.load(write_lines(tmp_path / "a.json", line([1, 2, 3], seq_lens=[3], state_in_0=[[0.0]])))
    assert (episodes.num_steps, len(episodes.notes)) == (3, 2)


def test_documents(tmp_path):
    records = [json.loads(text) for text in (DATA / "pendulum.json").read_text().splitlines()] * 2
    for number, text in enumerate((json.dumps(records), "\n".join(json.dumps(r, indent=4) for r in records))):
        (path := tmp_path / f"{number}.json").write_text(text)
        assert rlfeed.load(path).num_steps == 4800
        path.write_text(text[:-100])
        with pytest.raises(rlfeed.DataError, match="cut short"):
            rlfeed.load(path)


def test_a_closing_row(tmp_path):
    rows = [{"obs": 1, "action": 5, "reward": 1}, {"obs": 2, "action": 6, "reward": 1}, {"obs": 3}]
    for parallelism in (1, 2):
        episodes = rlfeed.load(write_lines(tmp_path / "a.json", *rows * 2), parallelism=parallelism)
        assert observed(episodes) == [[1, 2], [1, 2]]
        assert (episodes[1]["new_obs"].tolist(), episodes[1]["actions"].dtype) == ([2, 3], np.int64)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(member) for key, member in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value


NUMBERS = st.floats() | st.integers(-(2**53), 2**53)
LISTS = st.one_of(
    *(
        st.lists(items, max_size=5)
        for items in (NUMBERS, st.booleans(), st.integers(0, 2**64 - 1), st.text('NaI"\\[]'))
    ),
    st.lists(st.lists(NUMBERS, min_size=1, max_size=3), max_size=4),
    st.lists(st.lists(st.lists(NUMBERS, min_size=1, max_size=2), min_size=2, max_size=2), max_size=3),
)


@given(
    st.dictionaries(st.text(max_size=3), LISTS | NUMBERS | st.dictionaries(st.just("k"), LISTS)),
    st.sampled_from([",", " , "]),
)
def test_long_lines_parse_as_python_does(record, comma):
    record = {"padding": "x" * 9000, **record}
    record = {key: value * 9 if isinstance(value, list) else value for key, value in record.items()}
    text = json.dumps(record, separators=(comma, ":")).encode()
    np.testing.assert_equal(plain(LineParser(scan=True).parse(text)), record)


def test_the_scanner_rounds_as_python_does():
    random = np.random.default_rng(0)
    floats = random.standard_normal(200_000) * 10.0 ** random.choice([*range(-40, 14), *range(30, 40)], 200_000)
    texts = {
        "shortest": map(repr, floats.tolist()),
        "from float32": map(repr, random.standard_normal(200_000, np.float32).tolist()),
        "any digits": (
            f"{d}e{e}"
            for d, e in zip(
                random.integers(10**19, size=200_000, dtype="u8"), random.integers(-80, -5, 200_000), strict=True
            )
        ),
        "edges": [
            "0.0",
            "-0.0",
            "1",
            "0.5",
            "1E+22",
            "0.99999999999999999",
            "0.00001234567890123456789",
            "NaN",
            "-Infinity",
        ]
        * 999,
    }
    for name, numbers in texts.items():
        text = f"[{','.join(numbers)}]"
        found = LineParser(scan=True).parse(text.encode())
        assert isinstance(found, np.ndarray), name
        assert found.astype(float).tobytes() == np.array(json.loads(text)).tobytes(), name


@pytest.mark.parametrize("odd", ["9007199254740993.0", "1e23", "5e-324", "1e400", "0." + "3" * 30, str(2**63)])
def test_the_scanner_leaves_hard_numbers_to_the_parser(odd):
    text = f"[{'1, ' * 4000}{odd}]"
    assert list(LineParser(scan=True).parse(text.encode())) == json.loads(text)


@pytest.mark.parametrize("odd", ["01", "1.", ".5", "1e", "--1", "+1", "1 2", "", "-NaN", "truex", "[1"])
def test_the_scanner_accepts_no_bad_json(odd):
    with pytest.raises(rlfeed.DataError):
        LineParser(scan=True).parse(f"[{'1, ' * 4000}{odd}, 1]".encode())


def test_rows_that_are_too_long_and_too_short_by_as_much(tmp_path):
    load_scanner()
    obs = [[0.123456789, 0.123456789]] * 1000 + [[1.0], [1.0, 2.0, 3.0]]
    with pytest.raises(rlfeed.DataError, match="differ in shape"):
        rlfeed.load(write_lines(tmp_path / "a.json", line(obs)))
