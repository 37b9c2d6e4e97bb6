"""Each stage is really slowed in turn, and the verdict must name it."""

import time

import pytest

import rlfeed
from rlfeed.formats.json_lines import Json
from rlfeed.profiles import Profile, Queue, Stage
from rlfeed.sampling.sampler import Sampler
from rlfeed.store import segments
from rlfeed.testing import make_episodes
from tests.support import of, s3, writers


def slow(monkeypatch, owner, name, seconds):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: time.sleep(seconds) or original(*args))


@pytest.mark.parametrize("stage", ["fetch", "decode", "write"])
def test_a_slow_stage_of_ingest(stage, bucket, tmp_path, monkeypatch):
    data = writers.sample_batches(make_episodes([5]), tmp_path / "a.json").read_bytes()
    bucket.fs.pipe({f"{bucket.url}/{number}.json": data for number in range(24)})
    if stage != "fetch":
        slow(monkeypatch, *{"decode": (Json, "read", 0.15), "write": (segments, "_to_table", 4)}[stage])
    with s3.Proxy(
        bucket.endpoint, lambda _, path: 1.0 if stage == "fetch" and path.endswith(".json") else None
    ) as proxy:
        profile = rlfeed.profile(bucket.url, seconds=0.1, parallelism=1, storage_options=bucket.through(proxy))
    assert profile.bottlenecks()[0].kind == stage
    assert {"fetch": "nearer the bucket", "decode": "`parallelism`", "write": "faster disk"}[stage] in profile.verdict()


def test_a_slow_trainer_and_a_slow_gather(monkeypatch):
    episodes = of(make_episodes([500], obs=(2000,)))
    profile = rlfeed.profile(episodes, step_seconds=0.03, seconds=1)
    assert ([stage.kind for stage in profile.bottlenecks()], profile.waiting_share < 0.1) == (["trainer"], True)
    slow(monkeypatch, Sampler, "take", 0.05)
    feed = episodes.batches(256, epochs=None)
    for _ in range(20):
        next(feed)
    assert ([stage.kind for stage in feed.profile().bottlenecks()], feed.profile().waiting_share > 0.8) == (
        ["gather"],
        True,
    )
    assert feed.profile().verdict().startswith("The trainer waits for data")


def tree(*usages):
    """Stages 0 and 1 feed stage 2, which feeds the consumer, 3."""
    queues = [Queue(10, 10 * usage, usage, [1, 2]) for usage in usages]
    links = [("fetch a", 2, []), ("fetch b", 2, []), ("decode", 3, [0, 1]), ("trainer", None, [2])]
    return Profile(
        [Stage(n, kind, 1, 9 - n, 0, 0, *link, [*queues, None][n]) for n, (kind, *link) in enumerate(links)], 1, 0
    )


@pytest.mark.parametrize(
    ("usages", "expected"),
    [
        ((0.9, 0.8, 0.1), [2]),
        ((0.9, 0.5, 0.1), []),
        ((1, 1, 0.8), [3]),
        ((0, 0.1, 0), [0, 1]),
        ((0.5, 0.5, 0.5), []),
        ((0, 0, 1), []),
    ],
)
def test_the_rule(usages, expected):
    assert [stage.id for stage in tree(*usages).bottlenecks()] == expected


def test_a_saved_profile_can_be_queried(tmp_path):
    tree(0.5, 0.5, 0.1).save(tmp_path / "p.json")
    profile = Profile.load(tmp_path / "p.json")
    assert profile == tree(0.5, 0.5, 0.1)
    assert [stage.id for stage in profile.bottlenecks(high=0.4)] == [2]
    assert [s.id for s in profile.query({"kind": {"contains": "fetch"}, "id": {"not_in": [0]}})] == [1]
    assert [s.id for s in profile.query({"kind": {"in": ["decode", "trainer"]}}, sort="seconds")] == [3, 2]
    assert (profile.query()[0].queue.samples, profile.query(samples=True)[0].queue.samples) == (None, [1, 2])
    stage, parent, queue = profile.lookup(2)
    assert (stage.kind, parent.kind, queue.usage) == ("decode", "trainer", 0.1)
    with pytest.raises(rlfeed.ConfigError, match="no stage 9"):
        profile.lookup(9)
