"""How the program ended, for a storage that it left open. Nothing is hooked.

Python keeps little of that by the time it runs its exit handlers. But a frame that is held on to
still shows whether it returned or raised.
"""

import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType

_CHILD_FRAME = "BaseProcess._bootstrap"
_TORCH_WRAPPER = ("torch.multiprocessing.spawn", "_wrap")


class Program:
    """The main thread's code as it runs now: a script, or a multiprocessing child's target."""

    def __init__(self) -> None:
        # Only outer frames are held: the user's own would keep their locals alive.
        self._frame: FrameType | None = None
        self._torch_wrapper: FrameType | None = None
        for frame in _program_frames():
            self._frame = frame
            if (frame.f_globals.get("__name__"), frame.f_code.co_name) == _TORCH_WRAPPER:
                self._torch_wrapper = frame
        self._is_child = bool(self._frame and self._frame.f_code.co_qualname == _CHILD_FRAME)
        self._parent_pid = os.getppid()

    def is_orphaned_worker(self) -> bool:
        """Say whether the parent of this torch worker is gone. The kernel then sends a SIGINT."""
        from steptally.util.liveness import is_orphan

        return self._torch_wrapper is not None and is_orphan(self._parent_pid)

    def unwrapped(self, error: BaseException) -> BaseException:
        """Return a torch worker's own error, if this is the exit by which torch answers it."""
        traceback = error.__traceback__
        while traceback and traceback.tb_next:
            traceback = traceback.tb_next
        is_wrappers = traceback and traceback.tb_frame is self._torch_wrapper
        return error.__context__ if is_wrappers and error.__context__ is not None else error

    def has_raised(self) -> bool:
        """Say whether an exception has ended the program, also if `error` cannot say which."""
        if self._frame is None or self._is_child or self._frame in _program_frames():
            return False
        return not _last_operations(self._frame)[-1].startswith("RETURN")

    def error(self) -> BaseException | None:
        """Return what has ended the program, if that can be told."""
        # torch's wrapper swallows a worker's KeyboardInterrupt, and no other exception.
        if self._torch_wrapper and _has_returned_from_except(self._torch_wrapper):
            return KeyboardInterrupt()
        if self._frame and self._is_child:  # Newer Pythons have only this left.
            return SystemExit(self._frame.f_locals.get("exitcode"))
        if not self.has_raised():
            return None
        # A notebook or pytest leaves a `last_value` too, but from a frame further in.
        uncaught: BaseException | None = getattr(sys, "last_value", None)
        traceback = getattr(uncaught, "__traceback__", None)
        return uncaught if traceback and traceback.tb_frame is self._frame else None


def leave_exit_code(descriptor: int) -> None:
    """Have glibc write the exit code there. Python forgets a SystemExit before it runs atexit."""
    import ctypes

    libc = ctypes.CDLL(None)
    on_exit = libc.on_exit  # Where there is none, the ending stays unknown.
    libc.fdopen.restype = ctypes.c_void_p
    if file := libc.fdopen(descriptor, b"w"):
        on_exit(libc.fputc, ctypes.c_void_p(file))  # At exit, it calls fputc(code, file).


def _program_frames() -> Iterator[FrameType]:
    """Yield the main thread's frames, outwards. In a multiprocessing child, stop at its first."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)  # noqa: SLF001
    while frame:
        yield frame
        frame = None if frame.f_code.co_qualname == _CHILD_FRAME else frame.f_back


def _last_operations(frame: FrameType) -> list[str]:
    """Name the instruction that the frame has come to, and the two before it."""
    from opcode import opname

    start = max(frame.f_lasti - 4, 0)  # An instruction has two bytes.
    return [opname[code] for code in frame.f_code.co_code[start : frame.f_lasti + 1 : 2]]


def _has_returned_from_except(frame: FrameType) -> bool:
    *before, last = _last_operations(frame)
    return last.startswith("RETURN") and "POP_EXCEPT" in before
