"""Asking git what code a run is made with."""

import subprocess
from contextlib import suppress
from functools import cache
from typing import Any

from steptally.util.background import Promise, in_background
from steptally.util.descriptors import no_fork

_TIMEOUT_S = 30


@cache
def ask_git(working_directory: bytes) -> tuple[dict[str, Any], Promise[None]]:
    """Return the answers, which are filled in as they come, and the promise of the last.

    A directory is asked once: a program goes on running the code that it started with.
    """
    answers: dict[str, Any] = {}

    def git(*arguments: str) -> str:
        with no_fork():  # A child would keep the pipes open, and the answer would never end.
            process = subprocess.Popen(
                ["git", "--no-optional-locks", *arguments],  # Or the user's own commit could fail.
                cwd=working_directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        with process:
            try:
                answer, _ = process.communicate(timeout=_TIMEOUT_S)
            finally:
                process.kill()
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return answer.decode("ascii", "replace").strip()

    def ask() -> None:
        with suppress(OSError, subprocess.SubprocessError):
            if commit := git("rev-parse", "--verify", "HEAD"):
                answers["git_commit"] = commit
                answers["git_dirty"] = bool(git("status", "--porcelain", "--untracked-files=no"))

    return answers, in_background(ask)
