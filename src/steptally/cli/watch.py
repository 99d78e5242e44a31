"""`steptally watch`: the status table and moving curves, on the terminal's whole screen."""

from pathlib import Path

import click
from rich.console import Console

from steptally.cli import options
from steptally.util import source


@click.command()
@click.argument("path", type=options.PATH)
@options.key_option
@options.stream_option
@options.smooth_option
@options.log_option
@options.step_key_option
def watch(
    path: Path,
    patterns: tuple[str, ...],
    stream: str | None,
    smooth: float,
    log: bool,
    step_key: str | None,
) -> None:
    """Watch a run, or a folder of runs, until Ctrl-C.

    It shows what `status` shows, and a moving curve for each --key.

    It picks up new runs, and follows rewinds. It reads what the files have gained once a second, or
    less often if that would take over a fifth of a core.

    \b
    Examples:
      steptally watch runs
      steptally watch runs/cartpole --key episodes:return --smooth 0.9
    """
    console = Console()
    if not console.file.isatty() or console.is_dumb_terminal:
        raise click.ClickException(
            "watch needs a terminal. In a pipe or a log, use `steptally status` or "
            "`steptally tail -f`."
        )
    if not any(source.stat(path)):
        raise click.ClickException(f"{path} does not exist.")
    # Imported here, so that the other commands start without numpy.
    from steptally.cli.screen import Screen

    if stream:
        patterns = tuple(f"{stream}:{key.removeprefix(f'{stream}:')}" for key in patterns or ["*"])
    Screen(console, path, patterns, step_key, smooth, log=log).show()
