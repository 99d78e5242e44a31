"""The results as Markdown, and their place in the manual."""

import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

import steptally
from benchmarks.contenders import Steptally, SteptallyJsonl
from benchmarks.peers import PEERS, SYNCHRONOUS
from benchmarks.results import RATIO, TWIN_RATIO, Results, Table, format_number
from benchmarks.targets import BOUNDS, judge

START, END = "<!-- results:start -->", "<!-- results:end -->"

_HOW_TO_READ = (
    "A ratio is the median over pairs of adjacent slices, with its quartiles in brackets, so it "
    "need not equal the ratio of the two medians beside it."
)
_PACKAGES = (
    *("steptally", "numpy", "orjson", "ormsgpack", "aiofiles", "aiologger", "loguru"),
    *("tensorboardX", "protobuf", "crc32c", "gymnasium"),
)


def describe_machine(directory: Path) -> str:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).partition(":")[2].strip()
    mounts = [m for m in psutil.disk_partitions(all=True) if directory.is_relative_to(m.mountpoint)]
    file_system = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    core = "in use" if steptally.COMPILED else "**not** in use"
    return (
        f"{processor}, {os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"{file_system}, {platform.system()} {platform.release().partition('-')[0]}; "
        f"load average {os.getloadavg()[0]:.1f} at the start. "
        f"Python {platform.python_version()}, {versions}. The compiled core was {core}."
    )


def render(results: Results, preamble: str, chart: str | None) -> str:
    parts = [preamble, *([f"![steptally beside its peers]({chart})"] if chart else [])]
    parts += ["### Targets", render_targets(results), render_pairs(results)]
    others = [peer for peer in PEERS if peer not in SYNCHRONOUS]
    for title, peers in (("a synchronous sink", SYNCHRONOUS), ("a background logger", others)):
        if wins := _wins(results, [peer.name for peer in peers]):
            header = ["Measure", "Cases", "Best of them", "Ahead by"]
            parts += [f"### Where {title} wins", _markdown(header, wins, text_columns=3)]
    parts += [_render_table(results, table) for table in results.tables if table not in BOUNDS]
    return "\n\n".join(filter(None, parts)) + "\n"


def render_pairs(results: Results) -> str:
    tables = [_render_table(results, table) for table in BOUNDS if table in results.tables]
    return "\n\n".join([_HOW_TO_READ, *tables]) if tables else ""


def render_targets(results: Results) -> str:
    rows = [
        [
            verdict.what,
            format_number(verdict.measured) + verdict.unit,
            f"{'≤' if verdict.is_ceiling else '≥'} {format_number(verdict.bound)}{verdict.unit}",
            "met" if verdict.is_met else "**missed**",
        ]
        for verdict in judge(results)
    ]
    table = [_markdown(["What", "Measured", "Target", "Result"], rows)] if rows else []
    return "\n\n".join([*table, *results.omissions])


def publish(page: Path, text: str) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not start or not end:
        raise ValueError(f"{page} needs {START} and then {END}; it was not changed")
    page.write_text(f"{before}{START}\n\n{text}\n{END}{after}", encoding="utf-8")


def _render_table(results: Results, table: Table) -> str:
    columns, rows = results.columns(table), results.tables[table]
    cells = [[row, *(_cell(results, table, row, name) for name in columns)] for row in rows]
    parts = [f"### {table.title}", results.notes.get(table), _markdown(["", *columns], cells)]
    return "\n\n".join(filter(None, parts))


def _cell(results: Results, table: Table, row: str, column: str) -> str:
    if column not in results.tables[table][row]:
        return ""
    median = format_number(results.median(table, row, column))
    if column not in (RATIO, TWIN_RATIO):
        return median
    lower, upper = map(format_number, results.quartiles(table, row, column))
    return f"{median}x ({lower} to {upper})"


def _wins(results: Results, peers: list[str]) -> list[list[str]]:
    """Find every figure in which one of these peers beats steptally."""
    wins = []
    for table, rows in results.tables.items():
        by_winner: dict[str, dict[str, float]] = {}
        for column in results.columns(table) if Steptally.name in rows else ():
            figures = results.column(table, column)
            if not (rivals := [name for name in peers if name in figures]):
                continue
            best = (max if table.higher_is_better else min)(rivals, key=figures.__getitem__)
            # The peers write one format, so they meet one of ours wherever that was measured.
            ours, theirs = figures.get(SteptallyJsonl.name, figures[Steptally.name]), figures[best]
            if theirs > ours if table.higher_is_better else theirs < ours:
                low, high = sorted((ours, theirs))
                by_winner.setdefault(best, {})[column] = high / low if low > 0 else float("inf")
        for winner, leads in by_winner.items():
            margins = "; ".join(_margin(lead) for lead in leads.values())
            wins.append([table.title, "; ".join(leads), winner, margins])
    return wins


def _margin(lead: float) -> str:
    return "over 100x" if lead > 100 else f"{format_number(lead)}x"


def _markdown(header: list[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["---:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
