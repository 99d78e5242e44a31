"""Measure steptally beside other ways to log, and write a table and a chart."""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import steptally
from benchmarks import chart, report
from benchmarks.harness import ROOT, Bench
from benchmarks.losses import render_losses
from benchmarks.page import render_page
from benchmarks.results import Results
from benchmarks.sections import (
    actors,
    aggregates,
    alerts,
    answers,
    calls,
    compressed,
    flush,
    footprint,
    growth,
    imports,
    index,
    loop,
    media,
    memory,
    mirror,
    pool,
    queries,
    recovery,
    rivals,
    rollouts,
    status,
    tables,
    throughput,
    twin,
    viewer,
    wandb_layer,
    watch,
)
from benchmarks.targets import render_targets

SECTIONS = {
    "calls": calls.run,
    "aggregates": aggregates.run,
    "media": media.run,
    "wandb": wandb_layer.run,
    "throughput": throughput.run,
    "rollouts": rollouts.run,
    "compressed": compressed.run,
    "twin": twin.run,
    "flush": flush.run,
    "imports": imports.run,
    "loop": loop.run,
    "stall": loop.run_stalled,
    "rivals": rivals.run,
    "pool": pool.run,
    "actors": actors.run,
    "footprint": footprint.run,
    "growth": growth.run,
    "recovery": recovery.run,
    "mirror": mirror.run,
    "tables": tables.run,
    "index": index.run,
    "queries": queries.run,
    "answers": answers.run,
    "status": status.run,
    "watch": watch.run,
    "viewer": viewer.run,
    "alerts": alerts.run,
    "memory": memory.run,
}
_SLOW = "memory"
_PAGE = "docs/development/benchmarks.md"
_ROUNDS = 3
_SMOKE_SCALE = 0.03


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    choices = f"any of {', '.join(SECTIONS)}; default all but {_SLOW}, which takes minutes"
    add("sections", nargs="*", metavar="SECTION", help=choices)
    add("--smoke", action="store_true", help="one tiny round, to see that everything runs")
    add("--rounds", type=int, help=f"how often to repeat each trial (default {_ROUNDS})")
    add("--output", type=Path, default=Path("runs/bench"), help="default %(default)s")
    add("--simulate-stall", action="store_true", help="mount and freeze nothing, even as root")
    add("--publish", action="store_true", help=f"run every section, and update {_PAGE}")
    options = parser.parse_args()
    if options.rounds is None:
        options.rounds = 1 if options.smoke else _ROUNDS
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.publish and (options.smoke or options.sections or options.rounds < _ROUNDS):
        parser.error(f"--publish needs a full run of at least {_ROUNDS} rounds")
    if options.publish and not steptally.COMPILED:
        parser.error("--publish needs the compiled core: build it, and unset STEPTALLY_PURE_PYTHON")
    if not options.sections:
        runs_all = options.publish or options.smoke
        options.sections = [name for name in SECTIONS if runs_all or name != _SLOW]
    return options


async def measure(options: argparse.Namespace) -> Results:
    # Beside the output, since the system's temporary directory may be in memory.
    with tempfile.TemporaryDirectory(prefix="scratch-", dir=options.output.resolve()) as scratch:
        scale = _SMOKE_SCALE if options.smoke else 1.0
        os.environ["STEPTALLY_CACHE_DIR"] = os.path.join(scratch, "cache")
        os.environ.pop("STEPTALLY_NOTIFY", None)  # Some trials kill their runs.
        bench = Bench(Path(scratch), options.rounds, scale, options.simulate_stall)
        for name in dict.fromkeys(options.sections):
            print(f"{name}...", end=" ", file=sys.stderr, flush=True)
            start = time.monotonic()
            await SECTIONS[name](bench)
            print(f"{time.monotonic() - start:.0f} s", file=sys.stderr)
    return bench.results


def main() -> None:
    options = parse_options()
    output = options.output
    output.mkdir(parents=True, exist_ok=True)
    machine = report.describe_machine(output.resolve())
    results = asyncio.run(measure(options))

    smoke_warning = "**A smoke run: these figures mean nothing.** " if options.smoke else ""
    preamble = f"{smoke_warning}{machine} Rounds: {options.rounds}."
    (output / "samples.json").write_text(results.to_json())
    verdicts = [render_targets(results), render_losses(results), *results.omissions]
    summary, all_tables = "\n\n".join(filter(None, verdicts)), report.render_tables(results)
    parts = [preamble, summary, "## All tables", all_tables]
    (output / "results.md").write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(all_tables, summary, preamble, f"Saved in {output}.", sep="\n\n")
    picture = output / "benchmark.png"
    picture.unlink(missing_ok=True)
    chart.draw(results, picture)

    # Any complete run makes the page, so that a smoke run shows if that is broken.
    if set(options.sections) == set(SECTIONS) and not results.omissions and steptally.COMPILED:
        link = f"![steptally beside its peers](../images/{picture.name})"
        page = "\n\n".join([preamble, render_page(results), link])
        if options.publish:
            shutil.copyfile(picture, ROOT / "docs/images" / picture.name)
            report.publish(ROOT / _PAGE, page)
            print(f"Published in {_PAGE}.")
    elif options.publish:
        sys.exit(f"{_PAGE} was not changed, since some figures are missing.")


if __name__ == "__main__":
    main()
