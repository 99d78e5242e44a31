"""The machine and the full tables as Markdown, and the results' place in the manual."""

import os
import platform
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import psutil

import steptally
from benchmarks.results import RATIO, TWIN_RATIO, Results, Table, format_number
from benchmarks.trackio_peer import IS_INSTALLED

START, END = "<!-- results:start -->", "<!-- results:end -->"

_PACKAGES = ("numpy", "orjson", "polars", "tensorboardX", *(["trackio"] if IS_INSTALLED else []))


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


def render_tables(results: Results) -> str:
    return "\n\n".join(_render_table(results, table) for table in results.tables)


def publish(page: Path, text: str) -> None:
    before, start, rest = page.read_text(encoding="utf-8").partition(START)
    _, end, after = rest.partition(END)
    if not start or not end:
        raise ValueError(f"{page} needs {START} and then {END}; it was not changed")
    page.write_text(f"{before}{START}\n\n{text}\n\n{END}{after}", encoding="utf-8")


def _render_table(results: Results, table: Table) -> str:
    columns, rows = results.columns(table), results.tables[table]
    cells = [[row, *(_cell(results, table, row, name) for name in columns)] for row in rows]
    parts = [f"### {table.title}", results.notes.get(table), markdown_table(["", *columns], cells)]
    return "\n\n".join(filter(None, parts))


def _cell(results: Results, table: Table, row: str, column: str) -> str:
    if column not in results.tables[table][row]:
        return ""
    if column in (RATIO, TWIN_RATIO):
        return str(results.figure(table, row, column))
    return format_number(results.median(table, row, column))


def markdown_table(header: list[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
