"""What a format is: `plan(files)` gives splits, and `read(split)` gives fragments of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from rlfeed.batch import Array, Key
from rlfeed.config import Config
from rlfeed.errors import DataError
from rlfeed.sources.files import SourceFile

DEFAULT_POLICY = "default_policy"
FRAGMENT_BYTES = 4 * 2**20
"""About how much a fragment should hold: enough to amortise Python, little enough to stay in cache."""
T = TypeVar("T")


@dataclass
class Fragment:
    """Consecutive rows of a source, under the source's own column names.

    `records` numbers the line, row or stored episode that each row came from. If `declared`, each
    record is exactly one episode. `missing` marks the null cells of a leaf, which hold a filler.
    """

    columns: dict[Key, Array]
    records: Array
    missing: dict[Key, Array] = field(default_factory=dict)
    policy: str = DEFAULT_POLICY
    declared: bool = False
    tabular: bool = False
    """True if each row stands alone in the source, so that it may leave out columns."""

    @property
    def nbytes(self) -> int:
        return self.records.nbytes + sum(leaf.nbytes for leaf in self.columns.values())


@dataclass(frozen=True)
class Split:
    """One of the `parts` equal shares of a file."""

    file: SourceFile
    part: int = 0
    parts: int = 1

    def share(self, total: int) -> range:
        """This split's share of `total` bytes, rows or episodes."""
        return range(total * self.part // self.parts, total * (self.part + 1) // self.parts)

    @property
    def size(self) -> int:
        return len(self.share(self.file.size))


@dataclass
class Reading:
    """The reading of consecutive splits of one file: the settings, and what the format has to report.

    A format that can't know how many records precede its split numbers them on from `own_records`,
    and adds their count to it. Others use the numbers that they have in the whole file.
    """

    config: Config
    name: str
    unit: str = "record"
    own_records: int = 0
    skipped: list[tuple[int, str]] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)
    action_bounds: dict[str, tuple[list[float], list[float]]] = field(default_factory=dict)

    def refuse(self, record: int, cause: str) -> None:
        """Raise for a bad record, or list it if the user asked to skip such."""
        if self.config.on_error == "raise":
            raise DataError(cause, self.name, int(record), self.unit) from None
        self.skipped.append((int(record), cause))

    def isolate(self, numbers: Sequence[int] | Array, decode: Callable[[slice], Iterable[T]]) -> Iterator[T]:
        """Decode many records at once. If that fails, halve them until the bad ones stand alone."""
        pending = [slice(0, len(numbers))] if len(numbers) else []
        if self.config.record_is == "episode":  # they differ in length, so they would fail together
            pending = [slice(row, row + 1) for row in reversed(range(len(numbers)))]
        while pending:
            span = pending.pop()
            try:
                decoded = list(decode(span))
            except (DataError, RecursionError) as error:
                if span.stop - span.start > 1:
                    middle = (span.start + span.stop) // 2
                    pending += [slice(middle, span.stop), slice(span.start, middle)]
                else:
                    cause = error.cause if isinstance(error, DataError) else "is nested too deeply"
                    self.refuse(numbers[span.start], cause)
            else:
                yield from decoded


class Format:
    """A kind of file. Subclasses set `suffixes` and write `read`."""

    suffixes: ClassVar[tuple[str, ...]] = ()
    magic: ClassVar[tuple[bytes, ...]] = ()
    """How a file may begin. Decides for files whose suffix no format knows."""
    reads_ranges: ClassVar[bool] = False
    """True if a split reads only about its own share of the bytes, which can then be fetched ahead."""

    def claims(self, name: str, neighbours: Set[str]) -> bool:
        """True for a file that the layout of its folder shows to be of this format."""
        return False

    def accompanies(self, name: str, neighbours: Set[str]) -> bool:
        """True for a file that belongs to such a layout but holds no steps."""
        return False

    def prepare(self, files: Sequence[SourceFile]) -> None:
        """Load whatever reading these files needs. It is called before workers fork, so that they inherit it."""

    def parts(self, file: SourceFile, split_bytes: int) -> int:
        """How many splits of a large file can be read independently."""
        return 1

    def plan(self, files: Iterable[SourceFile], split_bytes: int) -> list[Split]:
        splits: list[Split] = []
        for file in files:
            parts = self.parts(file, split_bytes) if file.size > split_bytes and file.is_plain else 1
            splits += (Split(file, part, parts) for part in range(parts))
        return splits

    def read(self, split: Split, reading: Reading) -> Iterator[Fragment]:
        raise NotImplementedError
