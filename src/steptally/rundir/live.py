"""The file that one sink's rows are appended to. Its methods block, and are called one at a time.

A `FileEnd` says where the confirmed bytes end, and proves that a file is the one that has them.
After a failure or a restart, such a file is cut back to that end, and gets the same rows again. Any
other file at that name was changed by something else. It is never cut: rows are added to it.
"""

import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from steptally.errors import SteptallyError
from steptally.formats.file import FileChangedError, SinkFile
from steptally.formats.sink import FileState, Sink
from steptally.rundir.run import Extents, RunDirectory
from steptally.util.disk import File, bytes_between

_TAIL_BYTES = 16


class FileEnd(NamedTuple):
    name: str | None  # None if it is the sink's.
    size: int | None  # None: all that is there, as before the first open and around a rewrite.
    inode: int = 0
    tail: bytes = b""


class LiveFile:
    """Appends to a sink's file exactly once, through failures, restarts and others' changes.

    `note` must keep `end` where a restarted writer finds it. That writer passes it as `earlier`.
    """

    def __init__(
        self,
        run: RunDirectory,
        directory_name: str,
        sink: Sink,
        earlier: FileEnd | None,
        note: Callable[[], None],
    ) -> None:
        self.end = earlier
        self.is_open = False
        self.state: FileState = None
        self._run = run
        self._directory_name = directory_name
        self._directory = run.directory(directory_name)
        self._directory.sink_names.add(sink.name)
        self._sink = sink
        self._note = note
        self._log: SinkFile[Any]
        if earlier:
            self._log = self._directory.log(earlier.name or sink.name, sink)
        self._file: File
        self._inode = self._size = self._size_on_disk = self._synced_size = 0
        self._tail = b""
        self._has_unconfirmed = self._is_unsynced = earlier is not None
        self._has_rows = self._has_sync_failed = False
        self._is_whole = False  # Whether we have just checked or written the whole file.

    @property
    def name(self) -> str:
        return (self.end and self.end.name) or self._sink.name

    @property
    def is_synced(self) -> bool:
        return not self._is_unsynced

    @property
    def is_due_to_rewrite(self) -> bool:
        return self._log.is_due_to_rewrite(self._size)

    def can_reach(self, state: FileState) -> bool:
        return self._log.can_reach(state)

    def open(self) -> None:
        self._run.secure(self._directory_name)
        if self.end is None:
            self._choose(None)
        if not self._go_back():
            self._go_on_at_the_end()
        self._log.begin()
        self.state, self.is_open = self._log.state, True
        if not self._size:
            is_first = not self._has_rows
            if preamble := self._run.preamble(self._directory_name, self._log, is_first=is_first):
                self._append(preamble)
                self.confirm()

    def writelines(self, chunks: list[bytes | bytearray]) -> None:
        """Append rows, which are not safe from a restart until `confirm`."""
        self._append(*chunks)
        self._has_rows = True

    def confirm(self) -> None:
        """Note that all bytes so far are to stay. It does no I/O."""
        assert self.end
        self._has_unconfirmed = self._size_on_disk > self._size
        self.end = FileEnd(self.end.name, self._size, self._inode, self._tail)
        self._note()

    def approach(self, state: FileState) -> None:
        """Change the file towards `state`. It may get another state, so check it afterwards."""
        if state and self.state is None:
            self._append(self._log.header_for(state))
            self.confirm()
            self._log.begin()
            self.state = self._log.state
        elif (content := self._log.rewritten(state)) is not None:
            self._check()
            mode = stat.S_IMODE(self._file.stat().st_mode)
            self.close()  # Windows cannot rename over an open file.
            # Durable, or a power loss after the rename would take rows that were already synced.
            self._log.path.write_whole(content, mode=mode, last_check=self._before_replacing)
            self._is_whole = True
            self.open()

    def sync(self) -> None:
        is_gone = not self._log.path.exists()  # With no rows to write, it is not made again.
        if is_gone:
            self._run.context.warn(f"{self._log.path} was deleted or moved, and its rows with it.")
        else:
            self._check()
        if self._has_sync_failed:
            self._write_unsynced_again()
        self._has_sync_failed = True
        try:
            self._file.sync()
        except OSError:
            self._write_unsynced_again()  # At once: a later open would not know of the failure.
            raise
        self._synced_size, self._is_unsynced = self._size, False
        self._has_sync_failed = False

    def _write_unsynced_again(self) -> None:
        self._file.write_again(min(self._synced_size, self._size), self._size)
        self._has_sync_failed = False

    def measure(self, extents: Extents) -> None:
        """Enter the file's extent in a mark."""
        extent = self._log.measure(self._size)
        self._check()
        extents[self._directory_name, self._log.family] = self._log.path.relative, extent

    def finish(self) -> None:
        """Make any postponed changes, and close. If that fails, a later attempt makes them."""
        with suppress(OSError, SteptallyError):
            if self.state and self._log.may_have_postponed_changes:
                if not self.is_open:
                    self.open()
                self.approach(None)
        self.close()

    def abandon(self) -> None:
        """Close after a failure, leaving no torn row for readers if the disk allows."""
        self.close()
        if self._has_unconfirmed:
            with suppress(OSError, SteptallyError):
                self.open()
            self.close()

    def close(self) -> None:
        if self.is_open and not self._has_unconfirmed:
            self._directory.note_whole(self.name, self._inode, self._size)
        self.is_open = False
        with suppress(OSError, AttributeError):
            self._file.close()

    def _append(self, *chunks: bytes | bytearray) -> None:
        self._check()
        self._has_unconfirmed = self._is_unsynced = True
        for data in chunks:  # Joining them would cost more than the further writes.
            self._size += self._file.write(data)
            self._size_on_disk = max(self._size_on_disk, self._size)
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
        self._check_file()  # Or the rows may have gone to a file that was replaced meanwhile.

    def _check(self) -> None:
        if not self._directory.is_secure():
            raise FileChangedError(f"{self._directory.path} keeps being changed by something else")
        self._check_file()

    def _check_file(self) -> None:
        found = self._log.path.stat()
        if not found or found.st_ino != self._inode or found.st_size != self._size_on_disk:
            raise FileChangedError("it keeps being changed by something else")

    def _before_replacing(self) -> None:
        self._check()
        self._confirm_whole_file()

    def _choose(self, unfit_because: str | None) -> None:
        unfit = None if unfit_because is None else (self._log.path.name, unfit_because)
        self._log = self._run.choose_file(self._directory_name, self._sink, unfit)
        self._confirm_whole_file()  # First: a restart must find this file, and not choose another.
        self._is_whole = True

    def _confirm_whole_file(self) -> None:
        """Tell a restarted writer to keep all that the file has, whatever its size."""
        name = self._log.path.name
        self.end = FileEnd(None if name == self._sink.name else name, None, self._inode)
        self._has_unconfirmed = False
        self._note()

    def _go_back(self) -> bool:
        """Open the file at the confirmed end, if it can be shown to be the one that has it."""
        assert self.end
        _, size, inode, tail = self.end
        if size is None or not self._log.path.exists():
            return False
        file = self._file = self._log.path.open()
        found = file.stat()
        is_same_file = found.st_ino == inode
        has_end = bytes_between(file, size - len(tail), size) == tail
        has_more, may_have_more = found.st_size > size, is_same_file and self._has_unconfirmed
        if not has_end or not (is_same_file or size) or (has_more and not may_have_more):
            file.close()
            return False
        if has_more and (self._log.may_shrink or not size):
            file.cut(size)
        self._set_end(size, is_new=not is_same_file)
        if not is_same_file:
            self._run.context.warn(f"{self._log.path} was replaced by a copy. New rows go there.")
        return True

    def _go_on_at_the_end(self) -> None:
        assert self.end
        path, has_changed = self._log.path, self.end.size is not None
        if has_changed or (not self._is_whole and path.size()):
            self._take_over(self.end)
        self._is_whole = False
        if not self._log.path.exists():  # The manifest may be a new one too.
            self._directory.adopt([self._log.sink])
        self._file = self._log.path.open(create=True, mode=self._log.mode)
        self._set_end(self._file.stat().st_size, is_new=True)
        if has_changed:
            self._run.context.warn(
                f"{path} was cut, removed or changed by something else while it was open. Rows "
                f"that it lost are not written again; new ones go to the end of "
                f"{self._log.path.name}."
            )

    def _take_over(self, end: FileEnd) -> None:
        """Make what is at the name now safe to append to, or else choose another name."""
        found = self._log.path.stat(follow_symlinks=False)
        if not self._log.is_continued:
            self._choose("")
        elif found is None:
            return
        elif found.st_ino == end.inode:
            self._log.repair(foreign=False)
        elif not stat.S_ISREG(found.st_mode) or found.st_nlink > 1:
            self._choose(
                f"{self._log.path} is now a link or a directory. It was left as it is; "
                "move it away."
            )
        else:
            try:
                self._log.check_foreign()
                # A last row with no line end may be torn, unless it is the one we wrote last.
                ending = end.tail.rstrip(b"\r\n")
                with self._log.path.reader() as file:
                    start = max(found.st_size - len(ending), 0)
                    is_our_last = bytes_between(file, start, found.st_size) == ending
                self._log.repair(foreign=is_our_last and not self._has_unconfirmed)
            except ValueError as error:
                self._choose(str(error))

    def _set_end(self, size: int, *, is_new: bool) -> None:
        """Make `size` the confirmed end of the open file, where the next rows go."""
        found = self._file.stat()
        self._tail = bytes_between(self._file, max(size - _TAIL_BYTES, 0), size)
        self._inode, self._size, self._size_on_disk = found.st_ino, size, found.st_size
        self._synced_size = min(self._synced_size, size)
        if is_new:
            self._synced_size, self._is_unsynced = 0, True
            self._directory.unsynced.add(self._log.path.parent)
        self.confirm()
