"""The anonymous shared memory of one run, which outlives either of the two processes.

    words | declarations | ledger | blocks of the queue

It is sparse, so only the pages in use are resident. It is never a mapping of a file: a store into
one on a frozen disk blocks with the GIL held. Each 8-byte word has one side that writes it.
"""

import mmap
import os
import pickle
import platform
import struct
import threading
from contextlib import suppress
from typing import Any, Self

import ormsgpack

MAX_CHANNELS = 4096
MAX_SINKS = 16

# Words. The caller writes the first, and the writer the rest.
DECLARED_BYTES, FIRST_LIVE_SERIAL, WRITTEN_RECORDS, WRITTEN_BYTES, ACTIVITY = range(5)

_DECLARATIONS = 1 << 16
_LEDGER = _DECLARATIONS + (16 << 20)
_HALF_SLOT = 120
_SLOT = 16 + 2 * _HALF_SLOT
BLOCKS_START = _LEDGER + (MAX_CHANNELS * MAX_SINKS + 256) * _SLOT

# The queue reuses its lowest blocks first. They stay resident, which spares page faults.
_WARM_END = BLOCKS_START + (4 << 20)
_MADV_POPULATE_WRITE = 23 if platform.system() == "Linux" else None
_LENGTH = struct.Struct("<I")

STORES_REORDER = platform.machine().lower() not in ("x86_64", "amd64")


def fence() -> None:
    """Keep the memory accesses before and after this call in order, as x86 does by itself."""
    lock = threading.Lock()
    for _ in range(2):  # A release followed by an acquire is a full barrier.
        lock.acquire(blocking=False)
        lock.release()


class SharedMemory:
    def __init__(self, size: int, fd: int | None) -> None:
        self.fd = fd
        self.map = mmap.mmap(-1 if fd is None else fd, size)
        self.words = memoryview(self.map).cast("Q")
        self._resident_end = BLOCKS_START

    @classmethod
    def create(cls, queue_bytes: int, *, between_processes: bool) -> Self:
        size = BLOCKS_START + queue_bytes
        if not between_processes:
            return cls(size, None)
        fd = _anonymous_file()
        try:
            os.ftruncate(fd, size)
            return cls(size, fd)
        except BaseException:
            os.close(fd)
            raise

    @classmethod
    def attach(cls, fd: int) -> Self:
        try:
            memory = cls(os.fstat(fd).st_size, fd)
        finally:
            os.close(fd)
        memory.fd = None
        return memory

    def close(self) -> None:
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)
        with suppress(BufferError):  # A thread is still copying; its last reference unmaps it.
            self.words.release()
            self.map.close()

    def make_resident(self, start: int, size: int) -> None:
        """Take a range's page faults in one call, which is cheaper than one a page."""
        is_warm = start + size <= self._resident_end
        self._resident_end = max(self._resident_end, min(start + size, _WARM_END))
        if _MADV_POPULATE_WRITE is not None and not is_warm:
            with suppress(OSError):
                self.map.madvise(_MADV_POPULATE_WRITE, start, size - size % mmap.PAGESIZE)

    def give_back(self, start: int, size: int) -> None:
        """Return a range's pages to the system, unless they are among the warm ones."""
        start, end = max(start, _WARM_END), start + size
        if start < end and hasattr(mmap, "MADV_REMOVE"):
            with suppress(OSError):
                self.map.madvise(mmap.MADV_REMOVE, start, end - start)

    def declare(self, declaration: Any) -> None:
        """Append a declaration. Calls must not overlap."""
        packed = pickle.dumps(declaration)
        start = _DECLARATIONS + self.words[DECLARED_BYTES]
        end = start + _LENGTH.size + len(packed)
        if end > _LEDGER:
            raise ValueError("the pickled sinks of one run must come to less than 16 MiB")
        self.map[start:end] = _LENGTH.pack(len(packed)) + packed
        fence()
        self.words[DECLARED_BYTES] = end - _DECLARATIONS

    def read_declarations(self, already_read: int) -> tuple[list[Any], int]:
        """Return the declarations after the first `already_read` bytes, and the new count."""
        declared = self.words[DECLARED_BYTES]
        found = []
        while already_read < declared:
            fence()
            start = _DECLARATIONS + already_read + _LENGTH.size
            (length,) = _LENGTH.unpack(self.map[start - _LENGTH.size : start])
            found.append(pickle.loads(self.map[start : start + length]))
            already_read += _LENGTH.size + length
        return found, already_read

    def write_slot(self, index: int, value: Any) -> None:
        """Set a ledger slot, so that a kill at any moment leaves the old value or the new."""
        slot = _LEDGER + index * _SLOT
        spare = 2 if self.map[slot] == 1 else 1
        packed = ormsgpack.packb(value)
        if len(packed) >= _HALF_SLOT:
            raise ValueError(f"{value!r} does not fit a ledger slot")
        start = slot + 16 + (spare - 1) * _HALF_SLOT
        self.map[start : start + 1 + len(packed)] = bytes([len(packed)]) + packed
        self.map[slot] = spare

    def read_slot(self, index: int) -> Any:
        slot = _LEDGER + index * _SLOT
        if not (current := self.map[slot]):
            return None
        start = slot + 16 + (current - 1) * _HALF_SLOT
        return ormsgpack.unpackb(self.map[start + 1 : start + 1 + self.map[start]])


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("steptally")
    import _posixshmem  # type: ignore[import-not-found,unused-ignore]

    name = f"/steptally-{os.urandom(8).hex()}"
    fd: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return fd
