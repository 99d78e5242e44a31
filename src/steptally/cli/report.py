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
@click.option("--split-by", metavar="KEY", help="Split a stream's curves, as by task or shard.")
@click.option("--step", "steps", metavar="N", type=int, multiple=True, help="Also sample step N.")
@options.smooth_option
@click.option("--provenance", is_flag=True, help="Keep hosts, command lines and absolute paths.")
@options.step_key_option
def report(
    paths: tuple[Path, ...],
    output: Path,
    patterns: tuple[str, ...],
    group_by: tuple[str, ...],
    split_by: str | None,
    steps: tuple[int, ...],
    smooth: float,
    provenance: bool,
    step_key: str | None,
) -> None:
    """Write the viewer's page as one file, to send.

    It has the table of runs, curves, and a sample of rollouts and media. It needs no server and no
    network, and says what it leaves out.

    Without --key, the first 24 keys get a curve. --group-by, --split-by and --smooth are fixed in
    the file, and a zoom adds no detail. The samples take about 1 MB. They come from each --step,
    and the last, first and middle steps. Rollouts also come from the deepest dip in reward: six a
    step, spread over prompts and favouring the task or shard that did worst.

    Secrets in texts are always masked, if their shape or name is known. Token ids could spell them,
    so a list of integers that reach 32 is left out if it has 24 items, or 6 under a key such as
    input_ids. A rollout with a secret also loses its other lists of tokens.

    Without --provenance, command lines are left out, an absolute path keeps only its last part,
    and the runs' own machines become [host1] and so on. If the PATHs share no folder below /home or
    the like, a run's name starts with [folder1]. Other hosts and logged files stay as they are.

    \b
    Examples:
      steptally report runs -o report.html
      steptally report runs --key 'eval/*' --group-by lr --smooth 0.9 -o sweep.html
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise click.UsageError(f"{output} must end in .html.")
    if split_by and group_by:
        raise click.UsageError("--split-by and --group-by exclude each other.")
    plotly_script()
    from steptally.analysis.catalog import Catalog
    from steptally.web.report import make_report

    if empty := [path for path in paths if not any(find_runs(path))]:
        open_runs(empty, step_key)  # This says why there is no run.
    catalog = Catalog(paths, step_key)
    page, notes = make_report(
        catalog, patterns, group_by, smooth, provenance=provenance, split_by=split_by, steps=steps
    )
    output.absolute().parent.mkdir(parents=True, exist_ok=True)
    with click.open_file(output, "wb", atomic=True) as file:
        file.write(page.encode())
    print_notes([*notes, f"wrote {output} ({len(page) / 1e6:.1f} MB)."])
