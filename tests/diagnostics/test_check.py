import numpy as np
import pytest

import rlfeed
from rlfeed.testing import make_episodes, to_steps
from tests.support import DATA, SHARED, defects, endings, line, needs_shared, of, write_lines, writers


def kinds(source, **settings):
    return {finding.kind: finding for finding in rlfeed.check(source, **settings).findings}


@pytest.mark.parametrize("kind", defects.KINDS)
def test_a_planted_defect_and_nothing_else(kind):
    assert defects.found_in(defects.planted(defects.clean_pendulum(), kind, seed=2)) == {kind}


def test_clean_data_has_no_findings():
    assert (
        kinds(DATA / "pendulum.json")
        == kinds(of(make_episodes(range(50, 59), obs={"a": (3,), "b": ((9, 9), np.uint8)})))
        == {}
    )


def test_a_flag_a_row_early(tmp_path):
    rows = [{"obs": obs, "action": obs, "done": obs == 1} for obs in (0, 1, 2, 100, 101)]
    jump = kinds(write_lines(tmp_path / "a.json", *rows))["jump"]
    assert (jump.count, jump.places) == (1, [f"{tmp_path}/a.json, line 4 (episode 1, step 1)"])


def test_a_bad_final_observation_and_a_broken_successor(tmp_path):
    found = kinds(write_lines(tmp_path / "a.json", line([1, 2], new_obs=[7, float("nan")], t=[0, 1])))
    assert (found["not_finite"].count, found["broken_successor"].count) == (1, 1)


def test_recorded_bounds(tmp_path):
    made = make_episodes([20, 20])
    made[1]["actions"][5, 0] = 11
    assert kinds(writers.minari(made, tmp_path))["action_out_of_bounds"].episodes.tolist() == [1]


def test_the_advice_cures():
    steps = defects.planted(defects.clean_pendulum(), "time_limit_as_terminal", 0)
    assert "`columns: {truncateds: dones}`" in kinds(of(steps))["time_limit_as_terminal"].advice
    assert set(endings(of(steps, columns={"truncateds": "dones"}))) == {"truncated"}
    episodes = of(to_steps(make_episodes([5, 6]) * 2))
    assert rlfeed.check(episodes).without().tolist() == [True, True, False, False]


@needs_shared
def test_real_defects():
    pendulum = kinds(SHARED / "rllib/pendulum/large.json")
    assert pendulum["foreign_successor"].count + pendulum["blank_successor"].count == 30
    assert "8995" in pendulum["outlier"].message
    assert rlfeed.check(SHARED / "rllib/pendulum/large.json", exclude="new_obs").ok
    assert (
        kinds(SHARED / "rllib/pendulum/large.json", action_bounds=(-2, 2))["action_out_of_bounds"].severity == "error"
    )
    assert kinds(SHARED / "recorded/new_columns_cartpole_two_samples/data")["duplicate_episode"].count == 3
    assert kinds(SHARED / "other/d4rl-push-ball.hdf5")["time_limit_as_terminal"].count == 20
    assert rlfeed.check(SHARED / "rllib/cartpole/large.json").ok


def test_a_duplicate_with_another_ending():
    made = make_episodes([5, 6], endings=["terminated"])
    assert "duplicate_episode" in kinds(of([*made, made[0] | {"terminateds": False}]))


def test_one_open_bound_still_allows_rounding():
    episodes = of({"obs": np.arange(3.0), "actions": np.float32([0, -5, 0.1])})
    assert "action_out_of_bounds" not in kinds(episodes, action_bounds=(-np.inf, 0.1))
    with pytest.raises(rlfeed.ConfigError, match="lower one first"):
        kinds(episodes, action_bounds=(1, -1))
