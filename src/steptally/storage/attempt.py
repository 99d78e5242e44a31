"""An attempt is one open of a run. This is what its caller knows of its beginning and its end.

Nothing is hooked. The ending is the exception that leaves the `with` block; else one that is being
handled when the storage closes; else, at exit, what ended the program's outermost frame.
"""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import TracebackType
from typing import Any

from steptally.schema.layout import CTRL_C_CODE
from steptally.storage.program import Program, leave_exit_code
from steptally.storage.settings import Settings
from steptally.util.background import Promise, done, in_background

Ending = dict[str, Any]

_MAX_MESSAGE_CHARS = 2000
_MAX_TRACEBACK_CHARS = 20_000
_EXIT_FILE_WAIT_S = 5.0


class AttemptTracker:
    """Works out how an attempt began and ended. Make it on the thread that opens the storage."""

    def __init__(self) -> None:
        self.id = os.urandom(8).hex()
        self._started = time.time()
        self._handled_before = _identity(sys.exception())
        self._program: Program | None = Program()
        self._ending: Promise[Ending] | None = None
        # What a host is answering with an exit. Python forgets that before it runs atexit.
        self.reason_to_exit: BaseException | None = None

    def beginning(self, settings: Settings) -> dict[str, Any]:
        import socket
        import traceback  # noqa: F401  If imported at exit, it makes Python forget a Ctrl-C.

        from steptally.schema.attempts import new_attempt
        from steptally.util.masking import MASK, mask_argv, remember_secrets, without
        from steptally.util.urls import known_urls

        argv = [str(argument) for argument in getattr(sys, "argv", ())]
        remember_secrets(urls := known_urls(), [MASK] * len(urls))
        remember_secrets(argv, masked_argv := mask_argv(without(urls, argv)))
        attempt = new_attempt(self.id, self._started)
        if settings.rank:
            attempt["rank"] = settings.rank._asdict()
        if settings.is_helper:
            attempt["is_helper"] = True
        if not settings.provenance:
            return attempt
        return attempt | {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "argv": masked_argv,
            "python": sys.version.split()[0],
            "git_commit": None,
            "git_dirty": None,
        }

    def end_by(self, error: BaseException | None) -> None:
        """Note the exception that ended the attempt, if any. Only the first ending counts."""
        if error is None or (status := _status(error)) == "finished":
            self.end_as("finished")
        elif status == "interrupted" and self._program and self._program.is_orphaned_worker():
            self.end_as("killed")
        elif self._ending is None:  # On a thread, since a traceback is made by reading files.
            self._ending = in_background(partial(_describe, status, error, error.__traceback__))

    def end_as(self, status: str, **details: Any) -> None:
        self._ending = self._ending or done({"status": status, **details})

    def look_for_exception(self) -> None:
        """End the attempt by the exception that is being handled now, if there is one.

        One that was being handled at the open, as in a retry, does not count. Nor does the end of
        the data, in `except StopIteration: storage.close()`.
        """
        error = sys.exception()
        is_usual = isinstance(error, StopIteration | StopAsyncIteration)
        if error is not None and not is_usual and _identity(error) != self._handled_before:
            self.end_by(self._program.unwrapped(error) if self._program else error)

    def ending(self, open_exit_file: Callable[[str], int]) -> Promise[Ending]:
        """Promise the ending. `open_exit_file` blocks, and gives a descriptor for the exit code."""
        self.look_for_exception()
        if self._ending is None and self._program:
            self._end_as_the_program(self._program, open_exit_file)
        self._program = None
        assert self._ending
        return self._ending

    def _end_as_the_program(self, program: Program, open_exit_file: Callable[[str], int]) -> None:
        if (error := program.error()) is not None or not program.has_raised():
            self.end_by(error)
        elif self.reason_to_exit:
            self.end_by(self.reason_to_exit)
        else:
            self.end_as("unknown")
            arranging = in_background(lambda: leave_exit_code(open_exit_file(self.id)))
            arranging.wait(_EXIT_FILE_WAIT_S)


def _identity(error: BaseException | None) -> tuple[int, int] | None:
    """Identify an exception without holding it, which would keep its frames' tensors alive."""
    return None if error is None else (id(error), id(error.__traceback__))


def _status(error: BaseException | None) -> str:
    if isinstance(error, BaseExceptionGroup):
        from steptally.schema.attempts import STATUSES

        return min(map(_status, error.exceptions), key=STATUSES.index)
    if isinstance(error, SystemExit):
        if "SIGTERM" in type(error).__name__:  # Lightning's answer to a preemption exits with 0.
            return "killed"
        is_zero = error.code is None or (isinstance(error.code, int) and not error.code)
        # Lightning, for one, answers a Ctrl-C with `sys.exit(1)`.
        is_ctrl_c = isinstance(error.__context__, KeyboardInterrupt) or (
            isinstance(error.code, int) and error.code == CTRL_C_CODE
        )
        return "finished" if is_zero else "interrupted" if is_ctrl_c else "failed"
    if error is None or isinstance(error, GeneratorExit):
        return "finished"
    cancellations = [
        getattr(sys.modules.get(module), name, KeyboardInterrupt)
        for module, name in (("asyncio", "CancelledError"), ("trio", "Cancelled"))
    ]
    return "interrupted" if isinstance(error, (KeyboardInterrupt, *cancellations)) else "failed"


def _describe(status: str, error: BaseException, traceback: TracebackType | None) -> Ending:
    """Return the masked ending. A group is named for the first member that has its status."""
    from steptally.util.masking import mask_message

    cause, message, text = error, "", ""
    while isinstance(cause, BaseExceptionGroup):
        cause = next(inner for inner in cause.exceptions if _status(inner) == status)
    with suppress(Exception):
        message = mask_message(str(cause))[:_MAX_MESSAGE_CHARS]
    with suppress(Exception):
        from traceback import format_exception

        text = mask_message("".join(format_exception(type(error), error, traceback)))
    if len(text) > _MAX_TRACEBACK_CHARS:
        text = f"{text[: _MAX_TRACEBACK_CHARS // 2]}\n...\n{text[-_MAX_TRACEBACK_CHARS // 2 :]}"
    described = {"type": type(cause).__name__, "message": message, "traceback": text}
    return {"status": status, "error": described}
