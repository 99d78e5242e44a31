"""The anonymous shared memory of one run, which outlives either of the two processes.

    words | declarations | ledger | the queue's area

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

from steptally.core import blocks
from steptally.schema.layout import MAX_SINKS, MAX_STREAMS
from steptally.util.descriptors import reserve_stdio
from steptally.util.frames import frame, take_frames

# Words. The caller writes the first two, and the writer the rest.
DECLARED_BYTES, DROPPED_ROWS, WRITTEN_ROWS, WRITTEN_BYTES, ACTIVITY = range(5)

_DECLARATIONS = 1 << 16
_LEDGER = _DECLARATIONS + (16 << 20)
_HALF_SLOT = struct.Struct("120p")  # A byte for the length, and the rest.
_SLOT = 16 + 2 * _HALF_SLOT.size
_AREA = _LEDGER + (MAX_STREAMS * MAX_SINKS + 256) * _SLOT  # A whole number of blocks.

STORES_REORDER = platform.machine().lower() not in ("x86_64", "amd64")


def fence() -> None:
    """Keep the memory accesses before and after this call in order, as x86 does by itself."""
    lock = threading.Lock()
    for _ in range(2):  # A release followed by an acquire is a full barrier.
        lock.acquire(blocking=False)
        lock.release()


class SharedMemory:
    """One process's mapping of that memory. The caller calls `create`, and the writer `attach`."""

    def __init__(self, size: int, fd: int | None) -> None:
        self.fd = fd
        self._map = mmap.mmap(-1 if fd is None else fd, size)
        self.words = memoryview(self._map)[:_DECLARATIONS].cast("Q")

    @classmethod
    def create(cls, max_pending_bytes: int, *, between_processes: bool) -> Self:
        size = _AREA + blocks.area_size(max_pending_bytes)
        if not between_processes:
            return cls(size, None)
        reserve_stdio()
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
            self._map.close()

    def queue_area(self) -> memoryview:
        """Return a view, which must be let go of before `close`."""
        return memoryview(self._map)[_AREA:]

    def give_back(self, block_start: int) -> None:
        """Return a block's pages to the system, which takes only whole ones."""
        if hasattr(mmap, "MADV_REMOVE") and blocks.BLOCK_BYTES % mmap.PAGESIZE == 0:
            with suppress(OSError):
                self._map.madvise(mmap.MADV_REMOVE, _AREA + block_start, blocks.BLOCK_BYTES)

    def declare(self, declaration: Any) -> None:
        """Append a declaration. Calls must not overlap."""
        framed, start = frame(pickle.dumps(declaration)), self.words[DECLARED_BYTES]
        end = start + len(framed)
        if _DECLARATIONS + end > _LEDGER:
            raise ValueError("the pickled sinks of one run must come to less than 16 MiB")
        self._map[_DECLARATIONS + start : _DECLARATIONS + end] = framed
        fence()
        self.words[DECLARED_BYTES] = end

    def read_declarations(self, already_read: int) -> tuple[list[Any], int]:
        """Return the declarations after the first `already_read` bytes, and the new count."""
        declared = self.words[DECLARED_BYTES]
        fence()
        news = bytearray(self._map[_DECLARATIONS + already_read : _DECLARATIONS + declared])
        return [pickle.loads(pickled) for pickled in take_frames(news)], declared

    def write_slot(self, index: int, value: Any) -> None:
        """Set a ledger slot, so that a kill at any moment leaves the old value or the new."""
        slot = _LEDGER + index * _SLOT
        spare = 2 if self._map[slot] == 1 else 1
        packed = ormsgpack.packb(value)
        if len(packed) >= _HALF_SLOT.size:
            raise ValueError(f"{value!r} does not fit a ledger slot")
        _HALF_SLOT.pack_into(self._map, slot + 16 + (spare - 1) * _HALF_SLOT.size, packed)
        self._map[slot] = spare

    def read_slot(self, index: int) -> Any:
        slot = _LEDGER + index * _SLOT
        if not (current := self._map[slot]):
            return None
        (packed,) = _HALF_SLOT.unpack_from(self._map, slot + 16 + (current - 1) * _HALF_SLOT.size)
        return ormsgpack.unpackb(packed)


def _anonymous_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("steptally")
    import _posixshmem  # type: ignore[import-not-found,unused-ignore]

    name = f"/steptally-{os.urandom(8).hex()}"
    fd: int = _posixshmem.shm_open(name, os.O_CREAT | os.O_EXCL | os.O_RDWR, 0o600)
    _posixshmem.shm_unlink(name)
    return fd
