"""Each kind of sample, made slowly and obviously from plain episodes."""

import numpy as np

from rlfeed.batch import flatten, map_leaves


def at(tree, t):
    return map_leaves(lambda leaf: leaf[t], tree)


def stack(trees):
    return map_leaves(lambda *leaves: np.stack(leaves), *trees)


def zeros(tree):
    return map_leaves(np.zeros_like, tree)


def successor(episode, t):
    if "new_obs" in episode:
        return at(episode["new_obs"], t)
    if t + 1 < len(episode["rewards"]):
        return at(episode["obs"], t + 1)
    return at(episode["obs"], t) if episode["terminateds"][t] else None


def usable(episode, columns):
    length = len(episode["rewards"])
    lacks = "new_obs" in columns and successor(episode, length - 1) is None
    return length - bool(lacks or ("next_actions" in columns and not episode["terminateds"][-1]))


def step(episode, number, t, gamma, columns):
    rewards = episode["rewards"][t:].astype(float)
    derived = {
        "new_obs": successor(episode, t),
        "eps_id": number,
        "t": t,
        "next_actions": at(episode["actions"], min(t + 1, len(episode["rewards"]) - 1)),
        "returns_to_go": rewards.sum(),
        "discounted_returns_to_go": sum(reward * gamma**k for k, reward in enumerate(rewards)),
    }
    return {name: derived[name] if name in derived else at(episode[name], t) for name in columns}


def transitions(episodes, kind, columns):
    for number, episode in episodes:
        stop = usable(episode, columns)
        for t in range(stop):
            last = min(t + kind.n_step, stop) - 1
            sample, outcome = (step(episode, number, s, kind.gamma, columns) for s in (t, last))
            sample |= {n: outcome[n] for n in ("new_obs", "terminateds", "truncateds", "next_actions") if n in columns}
            if "rewards" in columns:
                sample["rewards"] = sum(
                    kind.gamma ** (s - t) * float(episode["rewards"][s]) for s in range(t, last + 1)
                )
            if kind.n_step > 1:
                sample["discounts"] = kind.gamma ** (last - t + 1)
            if kind.frame_stack > 1:
                first = at(episode["obs"], 0)
                history = [first if kind.frame_padding == "repeat" else zeros(first)] * kind.frame_stack
                history += [at(episode["obs"], s) for s in range(last + 1)]
                sample["obs"] = stack(history[t + 1 : t + 1 + kind.frame_stack])
                if "new_obs" in columns:
                    sample["new_obs"] = stack([*history[last + 2 :], sample["new_obs"]])
            yield sample


def windows(episodes, kind, columns):
    for number, episode in episodes:
        stop = usable(episode, columns)
        steps = [step(episode, number, t, kind.gamma, columns) | {"mask": True} for t in range(stop)]
        starts = {
            "right": range(0, stop, kind.stride),
            "left": sorted(range(stop - kind.length, -kind.length, -kind.stride)),
            None: range(0, stop - kind.length + 1, kind.stride),
        }[kind.pad]
        for start in starts:
            padding = zeros(steps[0]) | ({"eps_id": number} if "eps_id" in columns else {})
            yield stack([steps[t] if 0 <= t < stop else padding for t in range(start, start + kind.length)])


def assert_close(batch, samples):
    found, wanted = flatten(batch), flatten(stack(samples))
    assert found.keys() == wanted.keys()
    for key, values in wanted.items():
        assert found[key].shape == values.shape, key
        tolerance = 1e-5 if key[0] in ("rewards", "discounts") or "returns" in key[0] else 0
        np.testing.assert_allclose(found[key], values, rtol=tolerance, atol=tolerance, err_msg=str(key))
