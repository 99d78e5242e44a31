"""`.steptally/attempts.jsonl`: what made each open of a run, and how it ended.

It is only appended to. A line has all that was then known of one attempt, so a damaged line costs
nothing that a later one repeats. The last sound line of each id counts. Only the ending is fsynced.

A line has the keys of `Run.attempts`, and these:

    id          identifies the attempt
    config      the CRC-32 of the config that it brought, if any
    rank        which rank of its job it was, under a launcher
    step        its last step, once it has ended
    is_helper   true for a process whose kill is no alert

Two stored statuses are not the last word:

- `running` means killed if a later attempt follows. Otherwise the pulse has the status, for as long
  as its process lives.
- `unknown` means that a `sys.exit` left the storage open. The one byte in `exit.<id>` is then the
  exit code: 0 means finished, 130 interrupted, and any other failed.
"""

from contextlib import suppress
from typing import Any

from steptally.schema.layout import ATTEMPTS, CTRL_C_CODE, EXIT_CODE
from steptally.schema.manifest import Readable
from steptally.util.json_text import loads

Attempt = dict[str, Any]

# The worst first.
STATUSES = ("failed", "killed", "interrupted", "running", "unknown", "finished")


def new_attempt(attempt_id: str, started: float | None) -> Attempt:
    return {"id": attempt_id, "status": "running", "started": started, "ended": None, "error": None}


def read_attempts(directory: Readable) -> dict[str, Attempt]:
    """Return them by id, oldest first, as they were last written."""
    found = {}
    with suppress(FileNotFoundError, NotADirectoryError):
        for line in (directory / ATTEMPTS).read_bytes().split(b"\n"):
            with suppress(ValueError, RecursionError, LookupError, TypeError):
                if _is_sound(attempt := loads(line)):
                    found[attempt["id"]] = attempt
    return found


def exit_error(code: int | None) -> dict[str, str]:
    return {"type": "SystemExit", "message": str(code), "traceback": ""}


def ending_by_exit_code(directory: Readable, attempt_id: str) -> Attempt | None:
    """Return the ending of an attempt that a `sys.exit` left open, once its code is written."""
    with suppress(FileNotFoundError, ValueError):
        (code,) = (directory / EXIT_CODE.format(attempt_id)).read_bytes()
        status = "interrupted" if code == CTRL_C_CODE else "failed"
        return {"status": status, "error": exit_error(code)} if code else {"status": "finished"}
    return None


def _is_sound(attempt: Attempt) -> bool:
    error = attempt["error"]
    texts = [] if error is None else [error["type"], error["message"], error["traceback"]]
    return (
        attempt["status"] in STATUSES
        and isinstance(attempt.get("step"), int | None)
        and all(isinstance(text, str) for text in (attempt["id"], *texts))
        and all(isinstance(attempt[key], float | None) for key in ("started", "ended"))
    )
