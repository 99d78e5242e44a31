"""`steptally plot`: a panel for each key, with a curve for each run or group of runs."""

from pathlib import Path

import click

from steptally.analysis.groups import METHODS, group_runs, short_names
from steptally.analysis.selection import choose_parts, open_runs
from steptally.cli import options
from steptally.cli.output import print_notes, print_text


@click.command()
@click.argument("paths", metavar="PATH...", type=options.PATH, nargs=-1, required=True)
@options.key_option
@options.stream_option
@click.option(
    "--output", "-o", type=options.OUTPUT, metavar="FILE", help="Write a .png, .svg or .pdf file."
)
@options.smooth_option
@options.log_option
@options.last_run_option
@click.option("--by-shard", is_flag=True, help="Draw each shard, instead of reducing them.")
@click.option(
    "--split-by", metavar="KEY", help="A curve for each value of this key, such as a task."
)
@options.group_option
@options.stat_option
@options.step_key_option
def plot(
    paths: tuple[Path, ...],
    patterns: tuple[str, ...],
    stream: str | None,
    output: Path | None,
    smooth: float,
    log: bool,
    last_run: bool,
    by_shard: bool,
    split_by: str | None,
    group_by: tuple[str, ...],
    stat: str,
    step_key: str | None,
) -> None:
    """Plot runs in the terminal, or to a PNG, SVG or PDF file.

    Each key gets a panel, in which the runs are overlaid. A key is looked for in a run and in its
    streams; 'episodes:return' names one stream's.

    Without --key, it shows six keys whose values change: a loss and a reward first, and times last.
    A pattern shows up to 48 keys. The _trace stream is shown only if --key names it.

    A long curve is thinned to the first, lowest, highest and last point of each narrow slice, so a
    spike always shows. A panel counts the points that it cannot draw: NaN, infinities, text, and on
    a log scale zero or less. Shards that mostly log at different steps get a curve each.

    A key that has a step_metric from wandb's define_metric is drawn against that. Pass --step-key
    iter to draw it against the step.

    \b
    Examples:
      steptally plot runs/cartpole
      steptally plot runs/a runs/b --key loss --smooth 0.9 --log
      steptally plot runs/grpo --key rollouts:reward --split-by task
      steptally plot runs --key 'eval/*' -o eval.png
      steptally plot runs --key return --group-by algo -o seeds.pdf
    """
    if output and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise click.UsageError(f"{output} must end in .pdf, .png or .svg.")
    if group_by and by_shard:
        raise click.UsageError("--by-shard and --group-by exclude each other.")
    if split_by and (group_by or by_shard or last_run):
        raise click.UsageError("--split-by excludes --group-by, --by-shard and --last-run.")
    if split_by and not patterns:
        raise click.UsageError("--split-by needs --key.")
    options.require_grouping("stat")
    # Imported here, so that the other commands start without numpy.
    from steptally.analysis.panels import Plot
    from steptally.cli import image_plot, terminal_plot

    runs = open_runs(paths, step_key)
    groups, group_notes = group_runs(runs, group_by)
    parts, notes = choose_parts(runs, patterns, stream, last_run=last_run)
    names = short_names(runs) if output and not groups else {}
    reader = Plot(parts, groups, names, stat, smooth, log, last_run, by_shard, split_by)
    try:
        found = reader.panels(patterns)
    finally:  # The notes may explain an error.
        print_notes([*group_notes, *notes, *reader.notes])
    suffix = f" (smoothed {smooth:g})" if smooth else ""
    panels = {
        (f"{title} against {axis}" if axis else title) + suffix: curves
        for (title, axis), curves in found.items()
    }
    caption = METHODS[stat] if any(c.band for curves in found.values() for c in curves) else ""
    if output:
        step_names = [axis or step_key or "step" for _, axis in found]
        image_plot.save(panels, output, log=log, step_names=step_names, caption=caption)
        return
    for index, (title, curves) in enumerate(panels.items()):
        if index:
            print_text()
        terminal_plot.draw(title, curves, log=log)
    if caption:
        print_text(caption, "dim")
