"""The resumable iterator of batches."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from rlfeed.batch import Batch, nest, unbatch
from rlfeed.errors import ConfigError
from rlfeed.meters import Ahead, Meter
from rlfeed.profiles import Profile, feed_profile
from rlfeed.sampling.order import derive
from rlfeed.sampling.schedule import Schedule, Span, check_count

if TYPE_CHECKING:
    from rlfeed.sampling.columns import Leaves
    from rlfeed.sampling.sampler import Source

CHUNK_BYTES = 8 * 2**20
"""Small batches are gathered this much at a time, which spreads Python's cost over many."""
MOST_AHEAD = 4
WORKERS = 2


class Feed:
    """An iterator of batches. Once it has finished, iterating it again goes on with the next epoch."""

    def __init__(self, source: Source, schedule: Schedule, seed: int | None, prefetch_bytes: int) -> None:
        if seed is None and schedule.world_size > 1 and source.is_random:
            raise ConfigError("Several ranks need one `seed`, or they would each make an order of their own.")
        if seed is not None and (isinstance(seed, bool) or not hasattr(seed, "__index__")):
            raise ConfigError(f"`seed` must be a whole number or None, not {seed!r}.")
        self.source, self.schedule = source, schedule
        self.prefetch_bytes = check_count("prefetch_bytes", prefetch_bytes, least=0)
        self.seed = int(seed) if seed is not None else secrets.randbits(52) if source.is_random else 0
        self._gathering, self._waiting, self._started = Meter(), Meter(), 0.0
        self._ahead: Ahead[Span, tuple[Span, Leaves]] | None = None
        self._chunks: Iterator[tuple[Span, Leaves]] | None = None
        self._go_to(0, 0)

    @property
    def num_left_out(self) -> int:
        """Last steps that are in no batch, because a column needs a successor that they don't have."""
        return self.source.num_left_out

    @property
    def position(self) -> int:
        """Samples served so far, by all ranks together."""
        return self._stop - self._left * self._stride

    @property
    def epoch(self) -> int:
        return self.position // self.schedule.size

    def __iter__(self) -> Feed:
        return self

    def __next__(self) -> Batch:
        if not self._left:
            self._refill()
        self._left -= 1
        return next(self._ready)

    def __len__(self) -> int:
        """Batches in one iteration from its start."""
        if self.schedule.epochs is None:
            raise TypeError("A feed with `epochs=None` has no length.")
        return self.schedule.epochs * self.schedule.batches_per_epoch()

    def __bool__(self) -> bool:
        return True

    def __reduce__(self) -> tuple[Any, ...]:
        return Feed, (self.source, self.schedule, self.seed, self.prefetch_bytes), self.state_dict()

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self.load_state_dict(state)

    def seek(self, epoch: int) -> None:
        """Go to the start of an epoch."""
        self._go_to(int(epoch) * self.schedule.size, int(epoch))

    def skip(self, batches: int) -> None:
        """Pass over batches without reading them. It stops at the end of the iteration."""
        for _ in range(batches):
            if self._left:
                next(self)
            else:
                span = self.schedule.span(self.position, self._end, 1)
                self._go_to(span.stop if span else self.position, self._first_epoch)

    def state_dict(self) -> dict[str, Any]:
        """The same on every rank, and fit for JSON. What was gathered ahead doesn't count."""
        return self.source.identity() | {"seed": self.seed, "position": self.position, "first_epoch": self._first_epoch}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state, whatever batch size and number of ranks it was saved with."""
        ours = self.state_dict()
        numbers = [state.get(name) for name in ("seed", "position", "first_epoch")]
        if not ours.keys() <= state.keys() or not all(isinstance(n, int) for n in numbers) or state["position"] < 0:
            raise ConfigError(f"This is not the state of a feed. One has the keys {', '.join(ours)}.")
        if state["fingerprint"] != ours["fingerprint"]:
            hint = f" It is of version {state['version']}: open that with `load(store, version=...)`."
            raise ConfigError(
                f"The state was saved with other data.{hint if state['version'] != ours['version'] else ''}"
            )
        if state["order"] != ours["order"]:
            raise ConfigError(f"The state is of {state['order']}, but this feed has {ours['order']}.")
        self.seed = state["seed"]
        self._go_to(state["position"], state["first_epoch"])

    def profile(self) -> Profile:
        """How long the consumer has waited since the first batch, and how full the queue has been."""
        return feed_profile(self._gathering, self._waiting, time.perf_counter() - self._started if self._started else 0)

    def _go_to(self, position: int, first_epoch: int) -> None:
        if self._ahead is not None:
            self._ahead.close()
        self._ahead, self._chunks, self._first_epoch = None, None, first_epoch
        self._ready: Iterator[Batch] = iter(())
        self._left = 0
        self._stop, self._stride = position, 0
        size, epochs = self.schedule.size, self.schedule.epochs
        self._end = None if epochs is None else size * max(first_epoch + epochs, -(-position // size))

    def _refill(self) -> None:
        asked = time.perf_counter()
        if self._chunks is None:
            self._chunks = self._start()
        elif self._ahead is not None:
            self._gathering.sizes.append(self._ahead.size())
        try:
            span, leaves = next(self._chunks)
        except StopIteration:
            assert self._end is not None
            self._go_to(self._end, self._end // self.schedule.size)
            raise
        except BaseException:  # Ctrl-C too: the next call tries the same batch again
            self._go_to(self.position, self._first_epoch)
            raise
        self._ready, self._left = _batches(leaves, span), span.count
        self._stop, self._stride = span.stop, span.stride
        if self._started:
            self._waiting.seconds += time.perf_counter() - asked
        self._started = self._started or time.perf_counter()
        self._waiting.count(span.count, 0)

    def _start(self) -> Iterator[tuple[Span, Leaves]]:
        # The closures hold no reference to the feed, so a dropped feed ends its threads at once.
        source, schedule, meter, seed = self.source, self.schedule, self._gathering, derive(self.seed)
        batch_bytes = max(1, source.sample_bytes * schedule.batch_size)
        most = min(max(1, CHUNK_BYTES // batch_bytes), 256)

        def gather(span: Span) -> tuple[Span, Leaves]:
            with meter.timing():
                leaves = source.take(span.positions(), seed)
            meter.count(span.count, sum(leaf.nbytes for leaf in leaves.values()))
            return span, leaves

        spans = _spans(schedule, self.position, self._end, most)
        meter.capacity = min(MOST_AHEAD, self.prefetch_bytes // (most * batch_bytes))
        if not meter.capacity:
            return map(gather, spans)
        meter.workers = min(WORKERS, meter.capacity)
        self._ahead = Ahead(gather, spans, meter.workers, meter.capacity)
        return self._ahead


def _spans(schedule: Schedule, position: int, end: int | None, most: int) -> Iterator[Span]:
    while span := schedule.span(position, end, most):
        yield span
        position = span.stop


def _batches(leaves: Leaves, span: Span) -> Iterator[Batch]:
    """Disjoint views of the chunk, made without a Python step for each."""
    columns = nest({key: leaf.reshape(span.count, span.rows, *leaf.shape[1:]) for key, leaf in leaves.items()})
    return unbatch(Batch(columns))
