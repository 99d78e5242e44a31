"""`steptally pull`: make run directories from a mirror."""

from pathlib import Path

import click
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn

from steptally.cli.options import OUTPUT
from steptally.cli.output import note, printable
from steptally.mirror import restore
from steptally.schema.mirror import check_url


@click.command()
@click.argument("url")
@click.argument("top", metavar="DIR", type=OUTPUT)
def pull(url: str, top: Path) -> None:
    """Download the run at URL, or all the runs below it, as ordinary run directories.

    The bucket is not changed, and the runs may be live. A second pull fetches the files that have
    changed.

    If DIR has rows of the run that the bucket lacks, they stay if DIR made the last upload.
    Otherwise their files move to .steptally/superseded/. If an object is damaged or missing, that
    run's directory gets none of its files.

    \b
    Examples:
      steptally pull s3://bucket/runs/a runs/a
      steptally pull gs://bucket/sweep sweep
    """
    console, count = Console(stderr=True), 0
    name = TextColumn("{task.description}", markup=False)
    columns = name, BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:

        def advance(fetched: int, total: int) -> None:
            bar.update(task, advance=fetched, total=total or None)

        try:
            for part in restore.mirrors_below(url := check_url(url, "URL")):
                restore.refuse_to_join_another_run(url, top, part)
                task = bar.add_task(printable(str(Path(top, part))), total=None)
                count += restore.pull(url, top, part, advance, note)
                bar.remove_task(task)
        except ValueError as error:
            raise click.ClickException(str(error)) from None
    if not count:
        raise click.ClickException(f"{url} holds no mirror of a run.")
    note(f"Pulled {url} to {top}.")
