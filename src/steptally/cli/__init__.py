"""The `steptally` command. Each error or warning is one line on stderr."""

import io
import sys
import warnings
from importlib import import_module
from typing import Any, NoReturn

import click

from steptally.core import COMPILED
from steptally.errors import SteptallyError, SteptallyWarning

__all__ = ["main"]

_INTERRUPTED = 130
_CORE = "compiled core" if COMPILED else "pure Python"
# Each is a function of the module that has its name.
_COMMANDS = {
    "ls": "List runs, with their keys, counts and last values.",
    "status": "Show which runs are alive, and why the others ended.",
    "watch": "Watch a run, or a folder of runs, until Ctrl-C.",
    "guard": "Send a message when a run's machine vanishes.",
    "tail": "Print the last rows of a run.",
    "rows": "Filter and sort rows, and print their texts in full.",
    "plot": "Plot runs in the terminal, or to a PNG, SVG or PDF file.",
    "view": "Show runs, curves and rollouts in a browser.",
    "report": "Write the same page as one file, to send.",
    "compare": "Compare runs: last and best values, and config differences.",
    "export": "Write a run in another format.",
    "pull": "Download runs from their mirror.",
    "as-wandb": "Run a program that uses wandb, and log to steptally.",
}


class _Commands(click.Group):
    """Loads a command only to run it. Until then, its name and one line stand in for it."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if name:
            own = name.replace("-", "_")
            command = getattr(import_module(f"{__name__}.{own}"), own)
        return name, command, rest


@click.group(
    cls=_Commands,
    commands=[click.Command(name, short_help=line) for name, line in _COMMANDS.items()],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="steptally", message=f"%(prog)s, version %(version)s ({_CORE})")
def steptally() -> None:
    """Look at training runs: steptally's, and other tools' CSV, JSON lines and event files.

    \b
    Examples:
      steptally view runs
      steptally ls runs
      steptally status runs
      steptally watch runs --key loss
      steptally tail runs/cartpole -f
      steptally plot runs/a runs/b --key loss --smooth 0.9
      steptally compare runs --table --sort loss
      steptally rows runs/grpo --stream rollouts --sort reward -n 10
      steptally export runs/a --to parquet -o a.parquet
      steptally as-wandb python train.py
    """


def main() -> NoReturn:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    shown: set[str] = set()

    def show_once(message: Warning | str, *details: Any, **more: Any) -> None:
        if str(message) not in shown:  # A command may read one file several times.
            shown.add(str(message))
            _note(f"warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", SteptallyWarning)
        warnings.showwarning = show_once
        sys.exit(_run())


def _run() -> int:
    try:
        # click itself ends quietly when the output is a closed pipe.
        return int(steptally.main(prog_name="steptally", standalone_mode=False) or 0)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return error.exit_code
    except click.UsageError as error:
        hint = f" See '{error.ctx.command_path} --help'." if error.ctx else ""
        _note(f"error: {' '.join(error.format_message().split())}{hint}")
        return error.exit_code
    except click.ClickException as error:
        _note(f"error: {error.format_message()}")
    except click.Abort:
        return _INTERRUPTED
    except (SteptallyError, ImportError, OSError) as error:
        _note(f"error: {error}")
    except MemoryError:
        _note("error: out of memory. Ask for fewer runs or keys, or allow the process more.")
    return 1


def _note(message: str) -> None:
    from steptally.cli.output import note  # It loads rich, which `--help` does not need.

    note(message)
