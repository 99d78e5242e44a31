"""`steptally view`: runs, curves and rollouts in a browser."""

import gc
import os
from contextlib import suppress
from pathlib import Path

import click

from steptally.cli import options
from steptally.util import source
from steptally.web import plotly_script


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default, any free one.")
@click.option("--host", default="127.0.0.1", help="The address to listen on (127.0.0.1).")
@click.option(
    "--allow-host", metavar="NAME", multiple=True, help="Also answer to a proxy of this name."
)
@options.step_key_option
def view(
    paths: tuple[Path, ...], port: int, host: str, allow_host: tuple[str, ...], step_key: str | None
) -> None:
    """Show runs, curves and rollouts in a browser, until Ctrl-C.

    It prints the page's address. Anyone who has that address, and can reach it, can read the runs.

    The latest 12 runs are chosen at first, and up to 200 can be. With no step chosen, Rollouts
    follows a live run until you click or scroll in it; empty the Step box to follow again. A
    stream's curve has a point for each of the run's steps, unless you choose another X axis. Curves
    show the rows that the last eight resumes abandoned.

    \b
    Keys:
      1 to 5       Go to a screen.
      /            Go to the search box.
      Left, Right  Move by a step.
      j, k         Move by a rollout.
      Esc          Undo a zoom.

    The server answers only GET, checks Host and Origin, and gives out only media that lie inside a
    run. Logged text is never treated as markup, and logged HTML runs no script and reaches no
    network.

    Limits: a media file may have 32 MiB, and one answer 48 MiB. Up to 100,000 rollouts can be
    grouped at once, a timeline has up to 4,000 spans, and Media shows up to 16 rows of a step.
    Rollouts and Media find no rows at steps beyond 2^53. A text search over all steps reads the
    whole stream. Images and histograms inside other tools' event files and .wandb files are not
    shown. The page is tested in Chromium.

    \b
    Examples:
      steptally view runs
      steptally view runs/a runs/b --port 8600
    """
    plotly_script()
    from steptally.analysis.catalog import Catalog
    from steptally.web.server import Viewer

    if missing := [path for path in paths if not any(source.stat(path))]:
        raise click.ClickException(f"{missing[0]} does not exist.")
    try:
        viewer = Viewer(Catalog(paths, step_key), host, port, allow_host)
    except OSError as error:
        raise click.ClickException(f"{host} cannot be listened on: {error}") from None
    click.echo(viewer.url)
    gc.set_threshold(100_000)  # Or collections take half the time of a run with many keys.
    with suppress(KeyboardInterrupt):
        viewer.serve()
    os._exit(0)  # A thread may be minutes into building an index, and it has nothing to save.
