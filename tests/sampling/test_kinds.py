import json
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlfeed
from rlfeed import Goals, Transitions, Windows
from rlfeed.batch import flatten, map_leaves
from rlfeed.store import segments
from rlfeed.testing import make_episodes, strategies, to_steps
from tests.sampling import twin
from tests.support import DATA, joined, of

OPTIONAL = [
    "actions",
    "rewards",
    "new_obs",
    "terminateds",
    "truncateds",
    "eps_id",
    "t",
    "next_actions",
    "returns_to_go",
    "discounted_returns_to_go",
]
COLUMNS = st.lists(st.sampled_from(OPTIONAL), unique=True).map(lambda names: ["obs", *names])
GAMMAS = st.sampled_from([0.0, 0.5, 0.99, 1.0])


@st.composite
def views(draw):
    """Any selection of episodes that lie scattered over several segments, and the plain episodes."""
    made = draw(strategies.episodes())
    if draw(st.booleans()):
        made = [{name: values for name, values in episode.items() if name != "new_obs"} for episode in made]
    steps = to_steps(made)
    order = np.argsort(steps["t"] // draw(st.integers(1, 12)), kind="stable")
    with pytest.MonkeyPatch.context() as patch:
        for module in ("formats.episodes", "ingest.collector"):
            patch.setattr(f"rlfeed.{module}.FRAGMENT_BYTES", 300)
        patch.setattr(segments, "SEGMENT_BYTES", 400)
        episodes = of(map_leaves(lambda leaf: leaf[order], steps))
    chosen = draw(st.lists(st.integers(0, len(made) - 1), min_size=1, max_size=4))
    return episodes.select(chosen), [(number, made[number]) for number in chosen]


def compare(episodes, kind, columns, expected):
    if not expected:
        with pytest.raises(rlfeed.ConfigError):
            episodes.batches(4, kind, columns=columns)
        return
    (batch,) = episodes.batches(999, kind, columns=columns, shuffle=False)
    twin.assert_close(batch, expected)
    order = rlfeed.sampling.order.shuffled(np.arange(len(expected)), len(expected), rlfeed.sampling.order.derive(3))
    twin.assert_close(next(episodes.batches(999, kind, columns=columns, seed=3)), [expected[n] for n in order])


@given(
    views(),
    st.builds(Transitions, st.integers(1, 4), GAMMAS, st.integers(1, 3), st.sampled_from(["repeat", "zero"])),
    COLUMNS,
)
def test_transitions(view, kind, columns):
    compare(view[0], kind, columns, list(twin.transitions(view[1], kind, columns)))


@given(
    views(),
    st.builds(Windows, st.integers(1, 10), st.sampled_from(["right", "left", None]), st.integers(1, 4), GAMMAS),
    COLUMNS,
)
def test_windows(view, kind, columns):
    fits = kind.length <= max(len(episode["rewards"]) for _, episode in view[1])
    compare(view[0], kind, columns, list(twin.windows(view[1], kind, columns)) if fits else [])


@given(views(), st.sampled_from([(1, 0, 0), (0, 1, 0), (0, 0, 1)]), st.sampled_from(["uniform", "geometric"]))
def test_goals(view, shares, distribution):
    episodes, plain = view
    kind = Goals(current=shares[0], future=shares[1], anywhere=shares[2], distribution=distribution, gamma=0.7)
    batch = next(episodes.batches(60, kind, columns=["obs", "eps_id", "t"], seed=0, epochs=None))
    everywhere = [str(twin.at(e["obs"], t)) for _, e in plain for t in range(len(e["rewards"]))]
    for row, (number, t, distance) in enumerate(zip(batch["eps_id"], batch["t"], batch["goal_distances"], strict=True)):
        episode, goal = dict(plain)[number], twin.at(batch["goals"], row)
        last = len(episode["rewards"]) - ("new_obs" not in episode)
        if shares[2]:
            assert str(goal) in everywhere
        else:
            assert distance == 0 if shares[0] or t == last else 1 <= distance <= last - t
        if distance >= 0:
            np.testing.assert_equal(
                goal, twin.successor(episode, t + distance - 1) if distance else twin.at(episode["obs"], t)
            )


def test_the_shares_and_distances_of_goals():
    episodes = of(make_episodes([2000] * 50))

    def drawn(**options):
        batch = next(episodes.batches(40_000, Goals(**options), columns=["t"], seed=0))
        return batch["goal_distances"], batch["t"]

    distances, _ = drawn(current=1, future=2, anywhere=1)
    assert [(distances == 0).mean(), (distances < 0).mean()] == pytest.approx([0.25, 0.25], abs=0.01)
    distances, t = drawn(current=0, anywhere=0)
    assert np.histogram((distances - 0.5) / (2000 - t), 4, (0, 1))[0] / 40_000 == pytest.approx([0.25] * 4, abs=0.01)
    distances, t = drawn(current=0, anywhere=0, distribution="geometric", gamma=0.9)
    assert [distances[t < 1800].mean(), (distances == 1).mean()] == pytest.approx([10, 0.1], rel=0.05)


def test_d3rlpys_pickers_agree():
    picked = json.loads((DATA / "d3rlpy_picks.json").read_text())
    episodes = of(picked["episodes"])
    kinds = {
        "basic": Transitions(),
        "3 steps": Transitions(3, 0.9),
        "3 frames": Transitions(frame_stack=3, frame_padding="zero"),
    }
    for name, kind in kinds.items():
        (batch,) = episodes.batches(99, kind, shuffle=False)
        going_on = ~batch["terminateds"]  # after a terminal step d3rlpy puts zeros
        for column, values in picked[name].items():
            rows = going_on if column == "new_obs" else slice(None)
            np.testing.assert_allclose(
                batch[column].reshape(len(batch), -1)[rows], np.reshape(values, (len(batch), -1))[rows], atol=1e-6
            )
    (batch,) = episodes.batches(99, Windows(4, "left"), columns=["obs", "actions", "returns_to_go"], shuffle=False)
    for column, values in picked["windows"].items():
        np.testing.assert_allclose(batch[column].ravel(), np.ravel(values), atol=1e-5)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "float16", "float32", "uint64", "float64"])
def test_every_width_and_type(dtype):
    widths = [*range(1, 20), 31, 32, 33, 63, 64, 65, 127, 128, 129, 700]
    made = make_episodes([150, 170], obs={str(width): ((width,), np.dtype(dtype)) for width in widths})
    batch = next(of(made).batches(320, columns=["obs", "new_obs", "eps_id", "t"], seed=0))
    rows = batch["eps_id"] * 150 + batch["t"]
    for name in ("obs", "new_obs"):
        np.testing.assert_equal(batch[name], twin.at(to_steps(made)[name], rows))
        assert batch[name]["1"].dtype == dtype


def test_text_is_sampled_too():
    episodes = of([{"obs": ["a", "b", "c"], "actions": ["x", "y"], "rewards": [0, 0]}])
    batch = next(episodes.batches(2, Windows(2), shuffle=False))
    assert (batch["obs"].tolist(), batch["new_obs"].tolist()) == ([["a", "b"], ["b", None]], [["b", "c"], ["c", None]])


def test_packed_samples_are_the_same_samples(monkeypatch, cache):
    episodes = of(make_episodes([40, 3, 57], obs={"a": (3,), "b": ((5,), np.uint8)}))
    for options in ({}, {"sample": Transitions(3, frame_stack=2), "normalize": ["obs"]}, {"weights": [1, 2, 3]}):
        expected = next(episodes.batches(300, seed=1, epochs=None, **options))
        with monkeypatch.context() as patch:
            patch.setattr("rlfeed.sampling.packed.WORTHWHILE_AFTER", 0)
            feed = episodes.batches(300, seed=1, epochs=None, **options)
        next(feed)
        while feed.source._packed is None:
            time.sleep(0.01)
        feed.seek(0)
        np.testing.assert_equal(flatten(next(feed)), flatten(expected))
    assert len(list(cache.rglob("samples"))) == 2


def test_weights():
    episodes = of(
        [
            episode | {"rewards": np.full(n, r)}
            for episode, n, r in zip(make_episodes([2, 4, 2]), (2, 4, 2), (0.5, 0, 1.5), strict=True)
        ]
    )

    def shares(weights):
        batch = next(episodes.batches(40_000, columns=["eps_id", "t"], weights=weights, seed=0, epochs=None))
        return np.bincount(np.array([0, 2, 6])[batch["eps_id"]] + batch["t"], minlength=8) / 40_000

    for weights in ("return", "rewards", [1, 0, 3]):
        assert shares(weights) == pytest.approx(np.array([1, 1, 0, 0, 0, 0, 3, 3]) / 8, abs=0.01)
        assert not shares(weights)[2:6].any()
    assert shares(np.arange(8)) == pytest.approx(np.arange(8) / 28, abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": Windows(6)}, "longer than every episode"),
        ({"columns": ["reward"]}, "Did you mean 'rewards'"),
        ({"world_size": 2}, "seed"),
        ({"world_size": 9, "seed": 0}, "too few"),
        ({"rank": 2, "world_size": 2, "seed": 0}, "rank"),
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 9, "drop_last": True}, "too few"),
        ({"normalize": ["ob"]}, "Did you mean 'obs'"),
        ({"weights": [1, -1]}, "negative"),
        ({"weights": [1, 1, 1]}, "one an episode"),
        ({"shuffle": "yes"}, "shuffle"),
    ],
)
def test_what_cant_exist_is_refused_at_once(options, message):
    with pytest.raises(rlfeed.ConfigError, match=message):
        of(make_episodes([3, 5])).batches(**{"batch_size": 2} | options)


def test_an_empty_view_is_refused():
    with pytest.raises(rlfeed.ConfigError, match="empty"):
        of(make_episodes([3])).select([]).batches(2)


def test_a_window_holds_one_episode():
    batches = list(of(make_episodes([3, 5])).batches(3, Windows(4), columns=["eps_id"], seed=0))
    assert sorted(joined(batches, "mask").sum(axis=1)) == [1, 1, 2, 2, 3, 3, 4, 4]
    assert all(len(set(row)) == 1 for row in joined(batches, "eps_id"))
