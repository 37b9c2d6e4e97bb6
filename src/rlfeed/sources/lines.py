"""Reads a text file, or one part of it, as blocks of whole lines."""

from __future__ import annotations

from collections.abc import Iterator

from rlfeed.errors import DataError
from rlfeed.sources.files import SourceFile

BLOCK_BYTES = 2**20
OVERHANG_BYTES = 2**20
"""How far past a part's end to look for the end of its last line, at the first try."""


def line_blocks(
    file: SourceFile, start: int = 0, stop: int | None = None, size: int = BLOCK_BYTES
) -> Iterator[memoryview]:
    """Blocks of about `size` bytes that end at a line's end, of the lines that begin in [start, stop).

    Only a plain file can be read in parts.
    """
    if file.is_plain:
        return _ranged_blocks(file, start, file.size if stop is None else stop, size)
    return _streamed_blocks(file, size)


def _ranged_blocks(file: SourceFile, start: int, stop: int, usual: int) -> Iterator[memoryview]:
    position = _next_line_start(file, start - 1, stop) if start else 0
    if position < stop:
        stop = _next_line_start(file, stop - 1, stop + file.limits.line_bytes + 1)
    size = usual
    while position < stop:
        data = file.read_range(position, min(position + size, stop))
        end = (
            len(data) if position + len(data) == stop and len(data) <= file.limits.line_bytes else data.rfind(b"\n") + 1
        )
        if not end:
            end = _next_line_start(file, position + len(data), position + file.limits.line_bytes + 1) - position
            _check_length(file, end)
            data = file.read_range(position, position + end)
        yield memoryview(data)[:end]
        position += end
        # Short lines become many objects, which should stay in cache. Long ones want fewer, larger blocks.
        size = usual if b"\n" in data[: 2**14] else 8 * BLOCK_BYTES


def _next_line_start(file: SourceFile, position: int, limit: int) -> int:
    limit, step = min(limit, file.size), 2**16
    while position < limit:
        data = file.read_range(position, min(position + step, limit))
        if end := data.find(b"\n") + 1:
            return position + end
        position += len(data)
        step = min(2 * step, 8 * BLOCK_BYTES)
    return limit


def _streamed_blocks(file: SourceFile, size: int) -> Iterator[memoryview]:
    with file.open() as stream:
        while data := stream.read(size):
            block = bytearray(data)
            while not block.endswith(b"\n") and (rest := stream.readline(BLOCK_BYTES)):
                block += rest
                _check_length(file, len(block) - size)
            yield memoryview(bytes(block))


def _check_length(file: SourceFile, length: int) -> None:
    if length > file.limits.line_bytes:
        raise DataError(
            f"has a line of more than {file.limits.line_bytes:,} bytes. If that is right, raise `limits.line_bytes`.",
            file.name,
        )
