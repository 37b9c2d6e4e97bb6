import json
import shutil

import numpy as np
import pytest

import rlfeed
from rlfeed.testing import make_episodes
from tests.support import DATA, SHARED, needs_shared, of, python


def test_the_summary(tmp_path):
    rlfeed.shard(DATA / "cartpole.zip", tmp_path, 3)
    summary, episodes = rlfeed.inspect(tmp_path), rlfeed.load(tmp_path)
    assert (
        sum(summary["endings"].values()) == sum(summary["length"]["counts"]) == sum(summary["return"]["counts"]) == 16
    )
    assert sum(shard["steps"] for shard in summary["shards"]) == summary["sources"][0]["steps"] == episodes.num_steps
    assert summary["columns"][0]["std"] == pytest.approx(np.concatenate([e["obs"] for e in episodes]).std())
    code = f"import sys, rlfeed; rlfeed.inspect({str(tmp_path)!r}); print('numba' in sys.modules)"
    assert python("-c", code).stdout == "False\n"  # the statistics were kept


def test_one_episode_and_where_it_came_from():
    episode = rlfeed.inspect(DATA / "pendulum.json", 4)
    assert episode["starts_at"] == episode["ends_at"] == f"{DATA / 'pendulum.json'}, line 2"
    assert len(episode["columns"]["obs"]) == 200


def test_awkward_values_stay_valid_json():
    episodes = of({"obs": [np.nan], "actions": ["a"], "rewards": [np.inf], "blob": [b"\xff"]})
    assert json.dumps([rlfeed.inspect(episodes), rlfeed.inspect(episodes, 0)], allow_nan=False)


@needs_shared
@pytest.mark.parametrize("name", ["old_multiagent/data", "minari_hdf5_dict/tiny-v0"])
def test_pages_of_other_shapes(name, tmp_path):
    rlfeed.inspect(SHARED / "recorded" / name, html=tmp_path / "page.html")
    assert (tmp_path / "page.html").read_text().count("<img") >= 6


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(tmp_path):
    from playwright.sync_api import sync_playwright

    hostile = "<img src=x onerror=\"document.title='taken'\">$\\x$"
    made = make_episodes([9, 4], obs={hostile: (2,), "camera": ((16, 16, 3), np.uint8)})
    rlfeed.inspect(of(made * 2), html=tmp_path / "page.html")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "page.html").as_uri())
        text, widths = page.inner_text("body"), page.eval_on_selector_all("img", "all => all.map(i => i.naturalWidth)")
        assert page.title() == "rlfeed report"
    assert all(words in text for words in (hostile, "repeat an earlier one", "some frames", "Best and worst"))
    assert len(widths) == 7
    assert min(widths) > 0
    assert [url for url in requests if not url.startswith("data:")] == [(tmp_path / "page.html").as_uri()]
