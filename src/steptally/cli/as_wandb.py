"""`steptally as-wandb`: run a program in which `import wandb` gives the wandb layer."""

import os
import signal
import subprocess
import sys

import click

from steptally.as_wandb import redirect_children
from steptally.cli.output import note

_NOT_FOUND, _CANNOT_RUN = 127, 126  # As in a shell.


@click.command("as-wandb", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def as_wandb(command: tuple[str, ...]) -> int:
    """Run a program that uses wandb, and log to steptally.

    In every Python process that COMMAND starts, `import wandb` gives steptally's wandb layer,
    which writes to runs/PROJECT/NAME. Signals and the exit status are the program's own.

    The exit status is 127 if there is no such program, and 126 if it cannot be run.

    \b
    Examples:
      steptally as-wandb python train.py --lr 0.1
      steptally as-wandb torchrun --nproc-per-node 8 train.py
    """
    redirect_children()
    try:
        return _become(command)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "The name is empty"
        note(
            f"error: cannot run {command[0]!r}: {reason}. Name a program, as in "
            "'steptally as-wandb python train.py'."
        )
        return _NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_RUN


def _become(command: tuple[str, ...]) -> int:
    """Replace this process, so that nothing stands between the program and its scheduler."""
    if sys.platform == "win32":  # There, `exec` starts another process and does not wait for it.
        return subprocess.call(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that is inherited.
        signal.signal(number, signal.SIG_DFL)
    os.execvp(command[0], command)
