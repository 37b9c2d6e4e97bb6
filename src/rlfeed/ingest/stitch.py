"""Joins runs into whole episodes, by the rules in docs/formats.md. No I/O."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from rlfeed.batch import Array
from rlfeed.store.index import (
    CLOSING,
    DECLARED,
    ENDS,
    FOREIGN_SUCCESSOR,
    NO_SUCCESSOR,
    STARTS,
    STORED_SUCCESSOR,
    TERMINATED,
    TRUNCATED,
    EpisodeTable,
    Runs,
    among,
    changes,
    codes,
    offsets,
    ranges,
)

NEW = np.iinfo(np.int64).max
"""The earlier episode number of a run that had none."""
_TIMESTAMPS_FROM = 1e9


class UndecidedError(Exception):
    """The data can't be stitched. `run` is the one at fault, and `other` the one before it, if it matters."""

    def __init__(self, cause: str, run: int, other: int | None = None) -> None:
        self.cause, self.run, self.other = cause, run, other


@dataclass(frozen=True)
class Context:
    """What stitching needs besides the runs, each a value a run but for `skips`."""

    files: Array
    """The file's place in natural order."""
    policies: Array
    skips: Array
    """`file << 40 | record` of each skipped record, sorted."""
    id_scope: str | None = None


@dataclass(frozen=True)
class _Pairs:
    """Each run `a` beside the next one `b`, and the evidence that they are of one episode."""

    a: Array
    b: Array
    candidates: Array
    flagged: Array
    other_file: Array
    recurs: Array
    """An id goes on in another file."""
    stored: Array
    proved: Array
    step: Array

    @classmethod
    def of(cls, runs: Runs, context: Context, ids: Array, t: Array, order: Array, begins: Array) -> _Pairs:
        a, b = order[:-1], order[1:]
        candidates, other_file = ~begins[1:] & ~runs.has(CLOSING)[a], context.files[a] != context.files[b]
        final = runs["final_obs"][a]
        return cls(
            a,
            b,
            candidates,
            flagged=runs.has(ENDS)[a] & ~runs.has(CLOSING)[b],
            other_file=other_file,
            recurs=candidates & ~runs.has(DECLARED)[a] & (ids[a] > 0) & other_file,
            stored=final != 0,
            proved=(final != 0) & (final == runs["first_obs"][b]),
            step=t[b] - (t[a] + runs["length"][a] - 1),
        )


def stitch(runs: Runs, context: Context) -> tuple[Array, Array]:
    """The runs in episode order, and how many each episode has. Episodes come in order of first appearance."""
    in_files = np.lexsort((runs["position"], runs["record"], context.files))
    ids = codes(runs["id"])
    groups = _groups(runs, context, ids)
    order = in_files[np.argsort(groups[in_files], kind="stable")]
    t = _with_closing_times(runs, order, groups)
    by_time, lanes = _sort_by_time(runs, order, groups, np.where(ids > 0, t, np.nan), ties=False)
    pairs = _Pairs.of(runs, context, ids, t, by_time, changes(groups[by_time], lanes))
    counts = is_counter(runs, t, pairs.step[pairs.candidates & ~pairs.flagged])
    if not counts and not np.isnan(t).all():
        by_time, lanes = _sort_by_time(runs, order, groups, np.where(ids > 0, t, np.nan), ties=True)
        pairs = _Pairs.of(runs, context, ids, t, by_time, changes(groups[by_time], lanes))
        if context.id_scope is None and _files_ran_side_by_side(runs, context, pairs):
            return stitch(runs, replace(context, id_scope="file"))
    order, joined = by_time, _joins(runs, context, ids, pairs, counts)
    starts = np.flatnonzero(np.append(True, ~joined))
    if (alone := runs.has(CLOSING)[order[starts]]).any():
        raise UndecidedError("has an observation but no action, and closes no episode", order[starts[alone][0]])
    appearance = np.empty(len(runs), np.int64)
    appearance[in_files] = np.arange(len(runs))
    return reorder(order, np.diff(starts, append=len(runs)), np.minimum.reduceat(appearance[order], starts))


def reorder(order: Array, counts: Array, keys: Array) -> tuple[Array, Array]:
    """Sort episodes by a key each. Ties keep their order."""
    episodes = np.argsort(keys, kind="stable")
    return order[ranges(offsets(counts)[episodes], counts[episodes])], counts[episodes]


def summarise(runs: Runs, counts: Array, files: Array) -> EpisodeTable:
    """The episodes of runs that are in episode order."""
    bounds = offsets(counts)
    first, last = bounds[:-1], bounds[1:] - 1
    closed = runs.has(CLOSING)[last]
    endings = (runs["flags"][last] | runs["flags"][last - closed]) & (TERMINATED | TRUNCATED)
    successors = np.where(closed | (runs["successor"][last] >= 0), STORED_SUCCESSOR, NO_SUCCESSOR)
    foreign = _has_foreign_successor(runs, first, last, files)
    successors[foreign & (endings & TERMINATED == 0)] = FOREIGN_SUCCESSOR
    with np.errstate(invalid="ignore"):
        returns = np.add.reduceat(runs["reward"], first)
    lengths = np.add.reduceat(runs.steps(), first)
    columns = {"length": lengths, "return": returns, "ending": endings, "successor": successors}
    return EpisodeTable(columns | {"first_run": first, "runs": counts})


def has_own_clock(runs: Runs, episodes: EpisodeTable) -> bool:
    places = offsets(runs["length"])[:-1]
    places -= np.repeat(places[episodes["first_run"]], episodes["runs"])
    return bool(((runs["t"] != places) & ~np.isnan(runs["t"])).any())


def _groups(runs: Runs, context: Context, ids: Array) -> Array:
    """Equal for runs that could be of one episode."""
    declared = runs.has(DECLARED)
    per_file = declared | ((ids > 0) & (context.id_scope == "file"))
    keys = [
        np.where(declared, runs["record"], ids),
        np.where(declared, -1, codes(runs["agent"])),
        np.where(per_file, context.files, -1),
        context.policies,
    ]
    keys = [key for key in keys if key.min() != key.max()] or keys[:1]
    order = np.lexsort(keys)
    groups = np.empty(len(runs), np.int64)
    groups[order] = np.cumsum(changes(*(key[order] for key in keys)))
    return groups


def _with_closing_times(runs: Runs, order: Array, groups: Array) -> Array:
    """Each run's first `t`, or NaN if any run of its group has none. A closing row may leave its `t` empty."""
    t = np.where(runs.has(DECLARED), np.nan, runs["t"])
    before, after = order[:-1], order[1:]
    empty = runs.has(CLOSING)[after] & np.isnan(t[after]) & (groups[before] == groups[after])
    t[after[empty]] = (t + runs["length"])[before[empty]]
    untimed = np.bincount(groups, np.isnan(t)) > 0
    return np.where(untimed[groups], np.nan, t)


def _sort_by_time(runs: Runs, order: Array, groups: Array, t: Array, ties: bool) -> tuple[Array, Array]:
    """Sort each id's runs by `t`. Where a `t` repeats, the id is used again: each use gets a lane.

    With `ties`, as for a coarse timestamp, adjacent rows may share a `t`.
    """
    group, start = groups[order], t[order]
    end = start + runs["length"][order] - 1
    tied = np.append(False, start[1:] == end[:-1]) & ties
    restarts = np.append(False, (group[1:] == group[:-1]) & (start[1:] <= end[:-1])) & ~tied
    if not restarts.any():
        return order, np.zeros(len(order), np.int64)
    start = np.nan_to_num(start)
    by_time = np.lexsort((start, group))
    overlaps = ~changes(group[by_time])[1:] & (start[by_time][1:] <= end[by_time][:-1])
    overlaps &= ~(tied[by_time][1:] & (np.diff(by_time) == 1))
    repeats = np.bincount(group[by_time][1:][overlaps], minlength=group[-1] + 1) > 0
    # Uses that were written one after another each go back to the beginning.
    heads = np.flatnonzero(restarts | changes(group))
    falls_short = restarts[heads][1:] & (start[heads][1:] > start[heads][:-1])
    in_sequence = np.bincount(group[heads][1:][falls_short], minlength=group[-1] + 1) == 0
    # Otherwise the rows are shuffled, and the nth row with a given `t` belongs to the nth use.
    places = np.arange(len(order))
    occurrence = np.empty(len(order), np.int64)
    occurrence[by_time] = places - np.maximum.accumulate(np.where(changes(group[by_time], start[by_time]), places, 0))
    lanes = np.where((repeats & in_sequence)[group], np.cumsum(restarts), np.where(repeats[group], occurrence, 0))
    final = np.lexsort((start, lanes, group))
    return order[final], lanes[final]


def _files_ran_side_by_side(runs: Runs, context: Context, pairs: _Pairs) -> bool:
    """True if sorting by a timestamp mixes files, and `new_obs` or flags show that it mixes episodes."""
    if not (pairs.recurs & (context.files[pairs.b] < context.files[pairs.a])).any():
        return False
    if (telling := pairs.recurs & pairs.stored & ~pairs.flagged).any():
        return bool(pairs.proved[telling].mean() < 0.5)
    is_shuffled = (pairs.candidates & ~pairs.other_file & (runs["record"][pairs.b] < runs["record"][pairs.a])).any()
    return bool((pairs.recurs & pairs.flagged).any() and not is_shuffled)


def _joins(runs: Runs, context: Context, ids: Array, pairs: _Pairs, counts: bool) -> Array:
    """Whether each run is continued by the next. `counts` says that `t` is a step counter."""
    a, b, step, proved = pairs.a, pairs.b, pairs.step, pairs.proved
    counted, gap = counts & (step == 1), counts & (step > 1)
    cuts = pairs.flagged | (step < 0) | (counts & (step == 0)) | (gap & ~proved) | (pairs.stored & ~proved & ~counted)
    cuts |= runs.has(STARTS)[b] | ((ids[a] == 0) & pairs.other_file & ~proved)
    cuts |= _skipped_between(runs, context, a, b, counted)
    joined: Array = pairs.candidates & (runs.has(DECLARED)[a] | ~cuts)
    if context.id_scope is None:
        in_doubt = pairs.recurs & joined & ~pairs.stored & ~counted
        if (pairs.recurs & pairs.flagged).any():
            joined &= ~in_doubt  # an id that is used again after its end shows that ids are per file
        elif in_doubt.any():
            _require_evidence(runs, context, ids, a[in_doubt], b[in_doubt], np.isnan(step[in_doubt]))
    return joined


def is_counter(runs: Runs, t: Array, steps: Array) -> bool:
    """A step counter rises by one as a rule. A timestamp doesn't, and only orders."""
    timed = ~np.isnan(t)
    if not timed.any() or (t[timed] % 1).any() or np.abs(t[timed]).max() >= _TIMESTAMPS_FROM:
        return False
    ones = (runs["length"][timed] - 1).sum() + (steps == 1).sum()
    return bool(9 * ones >= (steps > 1).sum())


def _skipped_between(runs: Runs, context: Context, a: Array, b: Array, counted: Array) -> Array:
    if not len(context.skips):
        return np.zeros(len(a), bool)
    files = context.files.astype(np.int64) << 40
    end, start = (files | runs["last_record"])[a], (files | runs["record"])[b]
    between = np.searchsorted(context.skips, start) - np.searchsorted(context.skips, end)
    # Among interleaved or shuffled rows, a counter shows that the skipped record was another episode's.
    cut: Array = (between > 0) & (~counted | (start - end == between + 1))
    return cut


def _require_evidence(runs: Runs, context: Context, ids: Array, a: Array, b: Array, untimed: Array) -> None:
    """An id goes on by its timestamps, or if the recorder flags ends. Not so in two files that open with id 0."""
    opening = np.full(context.files.max() + 1, NEW)
    np.minimum.at(opening, context.files, runs["record"])
    uses = context.files.astype(np.int64) << 32 | ids
    opens_file = among(uses, uses[runs["record"] == opening[context.files]])
    undecided = opens_file[a] & opens_file[b] & np.isin(runs["id"].take(b).to_pylist(), ["0", "1"])
    if not runs.has(ENDS | CLOSING).any():
        undecided |= untimed
    if undecided.any():
        raise UndecidedError(
            "and no step counter, flag or `new_obs` tells whether they are one episode. Set `id_scope: all` if "
            "they are, or `id_scope: file` if each file numbers its own episodes.",
            b[undecided][0],
            a[undecided][0],
        )


def _has_foreign_successor(runs: Runs, first: Array, last: Array, files: Array) -> Array:
    """True where the recorder plainly wrote the next episode's first observation as the last `new_obs`."""
    order = np.lexsort((runs["position"][first], runs["record"][first], files[first]))
    begins, ends = runs["first_obs"][first[order]], runs["final_obs"][last[order]]
    foreign = np.zeros(len(first), bool)
    if not ends[:-1].any():
        return foreign
    distinct, uses = np.unique(begins, return_counts=True)
    chance = (uses * (uses - 1)).sum() / (len(begins) * (len(begins) - 1))
    # With several environments, the episode that follows is not the next one to appear.
    is_whole = runs.has(ENDS)[last[order]] & ((first != last) | (runs["length"][first] > 1))[order]
    anywhere = is_whole & (ends != begins)
    anywhere[anywhere] = among(ends[anywhere], distinct)
    by_luck = (np.append(ends[:-1] == begins[1:], False), chance), (anywhere, 1 - (1 - chance) ** len(begins))
    for matches, luck in by_luck:
        if luck < 1 and matches.sum() >= (1 + luck) / 2 * np.count_nonzero(ends[:-1]):
            foreign[order[matches]] = True
    return foreign
