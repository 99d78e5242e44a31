"""`steptally report`: the viewer's page as one file that needs no server."""

from pathlib import Path

import click

from steptally.analysis.selection import open_runs
from steptally.cli import options
from steptally.cli.output import print_notes
from steptally.reading.search import find_runs
from steptally.web import plotly_script


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@click.option("--output", "-o", type=options.OUTPUT, metavar="FILE.html", required=True)
@options.key_option
@options.group_option
@options.smooth_option
@click.option("--provenance", is_flag=True, help="Keep hosts, command lines and absolute paths.")
@options.step_key_option
def report(
    paths: tuple[Path, ...],
    output: Path,
    patterns: tuple[str, ...],
    group_by: tuple[str, ...],
    smooth: float,
    provenance: bool,
    step_key: str | None,
) -> None:
    """Write the viewer's page as one file, to send.

    It has the table of runs, curves, and a sample of rollouts and media. It needs no server and no
    network, and says what it leaves out.

    Without --key, the first 24 keys get a curve. --group-by and --smooth are fixed in the file, and
    a zoom adds no detail. The samples take about 1 MB. They come from the last, first and middle
    steps. For rollouts they also have the step of the deepest dip in reward, and at each step the
    three worst and the three best.

    Without --provenance, command lines are left out, an absolute path keeps only its last part, and
    the hosts that the runs name become [host1] and so on, also in the rollouts' text. If the PATHs
    share no folder below /home or the like, a run's name starts with [folder1]. Logged files are
    included as they are.

    \b
    Examples:
      steptally report runs -o report.html
      steptally report runs --key 'eval/*' --group-by lr --smooth 0.9 -o sweep.html
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"{output} must end in .html.")
    plotly_script()
    from steptally.analysis.catalog import Catalog
    from steptally.web.report import make_report

    if empty := [path for path in paths if not any(find_runs(path))]:
        open_runs(empty, step_key)  # This says why there is no run.
    catalog = Catalog(paths, step_key)
    page, notes = make_report(catalog, patterns, group_by, smooth, provenance=provenance)
    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(output, "wb", atomic=True) as file:
        file.write(page.encode())
    print_notes([*notes, f"wrote {output} ({len(page) / 1e6:.1f} MB)."])
