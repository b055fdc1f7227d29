"""The ceiling for whatever reads files from a disk."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

READERS, PIECE_BYTES = 8, 4 << 20


def evict(files: list[Path]) -> None:
    """From the page cache."""
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(files: list[Path]) -> float:
    """The disk's own time: direct reads on several threads, into memory that is already there."""

    def read(own: list[tuple[int, int]]) -> None:
        with mmap.mmap(-1, PIECE_BYTES, mmap.MAP_PRIVATE | mmap.MAP_POPULATE) as memory:
            for fd, offset in own:
                os.preadv(fd, [memory], offset)

    fds = [os.open(path, os.O_RDONLY | os.O_DIRECT) for path in files]
    pieces = [(fd, offset) for fd in fds for offset in range(0, os.fstat(fd).st_size, PIECE_BYTES)]
    begin = time.perf_counter()
    with ThreadPoolExecutor(READERS) as pool:
        list(pool.map(read, [pieces[i::READERS] for i in range(READERS)]))
    seconds = time.perf_counter() - begin
    for fd in fds:
        os.close(fd)
    return seconds
