import numpy as np
import pytest
from hypothesis import given

import rlfeed
from rlfeed.batch import flatten
from rlfeed.testing import make_episodes, strategies, to_steps
from tests.support import of


def column(values):
    return of({"obs": values, "actions": np.zeros(len(values)), "eps_id": np.arange(len(values)) // 100})


@given(strategies.episodes())
def test_equal_to_numpys(made):
    chosen = made[::2]
    found = of(made)[::2].stats(["obs", "rewards"]).leaves
    for key, stats in found.items():
        values = flatten(to_steps(chosen))[key].astype(float)
        for name in ("mean", "std", "min", "max"):
            np.testing.assert_allclose(getattr(stats, name), getattr(values, name)(axis=0), atol=1e-12)
        np.testing.assert_allclose(stats.quantile(0.3), np.quantile(values, 0.3, axis=0), atol=1e-12)
        assert (stats.count == len(values)).all()


def test_quantiles_are_right_across_shards(tmp_path):
    assert column(np.repeat([10, 50], [900, 100])).save(tmp_path, shards=10).stats()["obs"].quantile(0.99) == 50


def test_a_large_mean_costs_no_precision():
    episodes = column(np.float32([10000, 10001, 10002]))
    assert episodes.stats()["obs"].std == pytest.approx(0.8165, abs=1e-4)
    assert next(episodes.batches(3, shuffle=False, normalize=["obs"]))["obs"] == pytest.approx(
        [-1.2247, 0, 1.2247], abs=1e-4
    )


def test_values_that_are_not_finite_are_not_counted():
    stats = column(np.array([1, np.nan, 3, np.inf])).stats()["obs"]
    assert (stats.count, stats.mean, stats.max, stats.quantile(0.5)) == (2, 2, 3, 2)


def test_many_chunks_and_sampled_quantiles(monkeypatch):
    monkeypatch.setattr("rlfeed.sampling.statistics.EXACT_NUMBERS", 1000)
    monkeypatch.setattr("rlfeed.sampling.statistics._SAMPLED_NUMBERS", 50_000)
    values = np.arange(300_000.0)
    stats = column(values).stats()["obs"]
    assert [stats.mean, stats.std, stats.quantile(1)] == pytest.approx(
        [values.mean(), values.std(), 299_999], rel=1e-12
    )
    assert stats.quantile(0.25) == pytest.approx(75_000, rel=0.03)


def test_normalising_with_saved_statistics(tmp_path):
    train, valid = of(make_episodes([30] * 6, obs={"a": (2,), "b": ((3,), np.uint8)})).split(0.5)
    train.stats(["obs"]).save(tmp_path / "stats.json")
    stats = rlfeed.Stats.load(tmp_path / "stats.json")
    own = next(train.batches(90, normalize=["obs"]))["obs"]["b"]
    assert (own.dtype, own.mean(), own.std()) == (np.float32, pytest.approx(0, abs=1e-5), pytest.approx(1, abs=1e-5))
    raw, scaled = (next(valid.batches(90, rlfeed.Goals(), seed=0, normalize=given)) for given in ((), stats))
    for name in ("obs", "new_obs", "goals"):
        np.testing.assert_equal(scaled[name], stats.normalize("obs", raw[name]))
        np.testing.assert_allclose(stats.denormalize("obs", scaled[name])["b"], raw[name]["b"], atol=1e-4)
    windows = next(valid.batches(90, rlfeed.Windows(5), normalize=stats))
    assert not windows["obs"]["a"][~windows["mask"]].any()


def test_a_mix_is_normalised_as_one():
    batch = next(rlfeed.mix([column(np.zeros(10)), column(np.ones(900))]).batches(100, normalize=["obs"]))
    assert set(batch["obs"]) == {-1, 1}


def test_kept_statistics_that_were_cut_short_are_computed_again(cache):
    episodes = of({"obs": [1.0, 3.0], "actions": [0, 0]})
    episodes.stats()
    for size, path in zip((0, 100), cache.rglob("*.npz"), strict=True):
        path.write_bytes(path.read_bytes()[:size])
    assert episodes.stats()["obs"].mean == 2


def test_a_mix_is_scaled_by_the_sources_that_it_serves():
    zeros, ones = column(np.zeros(4)), column(np.ones(4))
    assert next(rlfeed.mix([zeros, ones], [1, 0]).batches(3, normalize=["obs"]))["obs"].tolist() == [0, 0, 0]
    with pytest.raises(rlfeed.ConfigError, match="shape of 'obs'"):
        rlfeed.mix([zeros, column(np.ones((4, 2)))]).stats()
    with pytest.raises(rlfeed.ConfigError, match="weights name"):
        rlfeed.mix({"a": zeros}, {"a": 1, "b": 1})


def test_text_beside_numbers_is_left_as_it_is():
    stats = of([{"obs": (["left", "right"], np.array([[0.0], [2.0]])), "actions": [0, 0]}]).stats()
    assert stats["obs"][0] is None and stats["obs"][1].mean == [1]
    assert stats.normalize("obs", ("up", [3.0])) == ("up", [2.0])
    with pytest.raises(rlfeed.ConfigError, match=r"'obs/1' has shape \(1,\)"):
        stats.normalize("obs", ("up", [3.0, 4.0]))
