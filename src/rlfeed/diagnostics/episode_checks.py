"""The checks that need little more than the index."""

from __future__ import annotations

import numpy as np
import xxhash

from rlfeed import arrow
from rlfeed.batch import Array, flatten
from rlfeed.diagnostics.findings import Finding, by_selection, found
from rlfeed.ingest.runs import hash_rows
from rlfeed.ingest.stitch import is_counter
from rlfeed.sampling.columns import Columns, Leaves
from rlfeed.store.index import FOREIGN_SUCCESSOR, TERMINATED, TRUNCATED, among, changes, codes
from rlfeed.store.view import View


def episode_findings(columns: Columns, drawn: Leaves) -> list[Finding]:
    view = columns.view
    lacking = np.flatnonzero(~view.has_successor) if "new_obs" in view.default_columns else np.zeros(0, int)
    return [
        *_wrong_successors(view, {key: leaf for key, leaf in drawn.items() if key[0] == "obs"}),
        *_duplicates(columns),
        *_time_gaps(view),
        *_at_ends(
            view,
            "no_successor",
            "Last steps with no successor",
            lacking,
            "Batches with `new_obs` leave them out. To use them, record each episode's final observation.",
        ),
        *found(
            view,
            "broken_successor",
            "Steps whose `new_obs` is not the next `obs`",
            "They are served as stored. To serve the next `obs` instead, " + _without_new_obs(view),
            *view.broken_successors(),
        ),
        *_terminal_flags(view),
    ]


def _at_ends(view: View, kind: str, what: str, positions: Array, advice: str) -> list[Finding]:
    return found(view, kind, what, advice, positions, (view.starts + view.lengths - 1)[positions])


def _without_new_obs(view: View) -> str:
    return f"set `exclude: [{view.store.manifest.source_names.get('new_obs', 'new_obs')}]`."


def _wrong_successors(view: View, obs: Leaves) -> list[Finding]:
    runs, episodes = view.store.runs, view.store.episodes
    begins, ends = (
        runs["first_obs"][episodes["first_run"]],
        runs["final_obs"][episodes["first_run"] + episodes["runs"] - 1],
    )
    hashes = hash_rows(obs)
    # Where observations seldom repeat, one match is proof. Elsewhere it takes the pattern of a faulty recorder.
    is_continuous = any(leaf.dtype.kind == "f" and (leaf[np.isfinite(leaf)] % 1).any() for leaf in obs.values())
    if is_continuous and len(np.unique(hashes)) > 0.5 * len(hashes) and (begins != begins[0]).any():
        is_lone_step = episodes["length"] == 1  # shuffled transitions, or a run of terminal flags
        foreign = among(ends, begins[~is_lone_step]) & (ends != begins) & ~is_lone_step
    else:
        foreign = np.append(ends[:-1] == begins[1:], False)
        foreign &= (begins != begins[0]).any() and 2 * foreign.sum() >= np.count_nonzero(ends[:-1])
    foreign = (foreign | (episodes["successor"] == FOREIGN_SUCCESSOR))[view.numbers] & view.reaches_end
    zeros = hash_rows({key: np.zeros_like(leaf[:1]) for key, leaf in obs.items()})[0]
    blank = (ends[view.numbers] == zeros) & view.reaches_end & is_continuous & (zeros not in hashes)
    advice = "The recorder wrote it after the reset. To use the next `obs` instead, " + _without_new_obs(view)
    resets = " If each reset is a row of its own, as from Gymnasium's vector environments, drop those in a loader."
    return [
        *_at_ends(
            view,
            "foreign_successor",
            "Episodes whose last `new_obs` is another's first `obs`",
            np.flatnonzero(foreign),
            advice + resets,
        ),
        *_at_ends(view, "blank_successor", "Episodes whose last `new_obs` is all zeros", np.flatnonzero(blank), advice),
    ]


def _duplicates(columns: Columns) -> list[Finding]:
    view = columns.view
    keys = np.einsum("ij,j->i", view.signatures, np.array([3, 0, 7 << 28, 1], np.uint64))  # whatever the ending
    ordered = np.sort(keys)
    suspects = np.flatnonzero(among(keys, ordered[~changes(ordered)]))
    names = [name for name in ("obs", "actions", "rewards") if name in columns.stored]
    seen, repeats = set(), []
    episodes = Columns(view.select(suspects)).episodes({True: names, False: names}) if len(suspects) else ()
    for position, episode in zip(suspects, episodes, strict=True):
        content = (arrow.dump(v.tolist()) if v.dtype == object else v.tobytes() for v in flatten(episode).values())
        identity = (int(keys[position]), xxhash.xxh3_128_digest(b"".join(content)))
        repeats += [position] if identity in seen else []
        seen.add(identity)
    positions, what = np.array(repeats, int), "Episodes that repeat an earlier one exactly"
    return found(view, "duplicate_episode", what, by_selection("duplicate_episode"), positions, view.starts[positions])


def _time_gaps(view: View) -> list[Finding]:
    """Gaps inside episodes, which `new_obs` bridged, and gaps that cut one."""
    runs, episodes = view.store.runs, view.store.episodes
    if np.isnan(runs["t"]).all():
        return []
    run, position, t = view.seams()
    first = episodes["first_run"][view.numbers]
    ids = codes(runs["id"])[first].astype(np.int64) << 32 | codes(runs["agent"])[first]
    order = np.argsort(ids, kind="stable")
    cut = (ids[order][:-1] == ids[order][1:]) & (view.endings[order][:-1] == 0)
    before, after = order[:-1][cut], order[1:][cut]
    earlier = np.append(run, (first + episodes["runs"][view.numbers] - 1)[before])
    steps = runs["t"][np.append(run + 1, first[after])] - (runs["t"] + runs["length"] - 1)[earlier]
    gaps = (steps > 1) & is_counter(runs, runs["t"], steps)
    advice = "Steps are missing. The episode is cut there, unless `new_obs` shows that it goes on."
    positions, t = np.append(position, before), np.append(t, (view.starts + view.lengths - 1)[before])
    return found(view, "time_gap", "Gaps in `t`", advice, positions[gaps], t[gaps])


def _terminal_flags(view: View) -> list[Finding]:
    terminated, longest = view.endings & (TERMINATED | TRUNCATED) == TERMINATED, int(view.lengths.max())
    flag = view.store.manifest.source_names.get("terminateds", "dones")
    at_limit = np.flatnonzero(terminated & (view.lengths == longest))
    advice = (
        f"If that is a time limit, set `columns: {{truncateds: {flag}}}`: a terminal step is never bootstrapped from."
    )
    if len(at_limit) < terminated.sum():
        advice = "If that is a time limit, record it as `truncateds`: a terminal step is never bootstrapped from."
    suspect = longest > 1 and len(at_limit) >= 3 and 2 * len(at_limit) > terminated.sum()
    follows = np.flatnonzero(terminated[1:] & terminated[:-1] & (view.lengths[1:] == 1)) + 1
    return [
        *_at_ends(
            view,
            "time_limit_as_terminal",
            f"Episodes that terminate at exactly {longest:,} steps",
            at_limit[: len(at_limit) * suspect],
            advice,
        ),
        *_at_ends(
            view,
            "terminal_run",
            "Terminal flags right after another, each making an episode of one step",
            follows[: len(follows) * (longest > 1)],
            f"If {flag!r} means something else, such as success, set `episode_end` to the column that ends episodes. "
            + by_selection("terminal_run"),
        ),
    ]
