"""Asking git what code a run is made with."""

import subprocess
from contextlib import suppress
from functools import cache
from typing import Any

from steptally.background import Promise, in_background

_TIMEOUT_S = 30


@cache
def ask_git(working_directory: bytes) -> tuple[dict[str, Any], Promise[None]]:
    """Return the answers, which are filled in as they come, and the promise of the last.

    A directory is asked once: a program goes on running the code that it started with.
    """
    answers: dict[str, Any] = {}

    def git(*arguments: str) -> str:
        return subprocess.run(
            ["git", "--no-optional-locks", *arguments],  # Or the user's own commit could fail.
            cwd=working_directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="ascii",
            errors="replace",
            timeout=_TIMEOUT_S,
            check=True,
        ).stdout.strip()

    def ask() -> None:
        with suppress(OSError, subprocess.SubprocessError):
            if commit := git("rev-parse", "--verify", "HEAD"):
                answers["git_commit"] = commit
                answers["git_dirty"] = bool(git("status", "--porcelain", "--untracked-files=no"))

    return answers, in_background(ask)
