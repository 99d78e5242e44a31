"""`steptally export`: a run in another format. The output appears whole, or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click
from rich.console import Console
from rich.progress import Progress

from steptally.analysis.selection import open_stream, parts_of, parts_with_steps
from steptally.cli.exporters import EVENT_SINKS, FILE_WRITERS, ReadRows, write_events
from steptally.cli.options import OUTPUT, PATH, step_key_option, stream_option
from steptally.cli.output import note, print_notes
from steptally.cli.trace import open_trace, write_trace
from steptally.formats.events.parser import is_event_file_name, is_mindspore_name
from steptally.reading.reader import RunReader
from steptally.schema.layout import PRIVATE_DIR
from steptally.util import source

_TRACE = "trace"


@click.command()
@click.argument("path", type=PATH)
@click.option(
    "--to", "target", type=click.Choice([*FILE_WRITERS, *EVENT_SINKS, _TRACE]), required=True
)
@click.option(
    "--output",
    "-o",
    type=OUTPUT,
    metavar="OUT",
    required=True,
    help="A file; for tensorboard and mindspore, a directory.",
)
@click.option("--force", is_flag=True, help="Replace the file, or the directory's event files.")
@stream_option
@step_key_option
def export(
    path: Path, target: str, output: Path, force: bool, stream: str | None, step_key: str | None
) -> None:
    """Write a run in another format.

    OUT may not be a run's directory or a file that is being read, even with --force. For
    tensorboard and mindspore, each stream and shard gets a subdirectory, and rows without a time
    get the time of the export.

    A trace is built in memory. Each shard is a process in it, and tasks share the fewest lanes that
    hold them, so 200 rollouts that run 16 at a time need 16 lanes. Times are microseconds from the
    first span, whose Unix time is in otherData.start_unix_us. Shards on several hosts line up only
    as well as their clocks do.

    \b
    Examples:
      steptally export runs/cartpole --to parquet -o cartpole.parquet
      steptally export runs/cartpole --stream episodes --to csv -o episodes.csv
      steptally export old/progress.csv --to tensorboard -o boards/old
      steptally export runs/grpo --to trace -o grpo.trace.json
    """
    if target == _TRACE and (stream or step_key):
        raise click.UsageError("--to trace takes neither --stream nor --step-key.")
    run, _ = open_stream(path, stream, step_key)
    sources = [file.resolve() for part in parts_of(run) for file in part.run.files()]
    _check_output(output, sources, is_directory=target in EVENT_SINKS, force=force)
    try:
        output.absolute().parent.mkdir(parents=True, exist_ok=True)
        with _staging(output) as staged, _progress_bar() as progress:
            if target in EVENT_SINKS:
                count = _export_events(run, target, staged, progress)
                _publish_events(staged, output, target, force=force)
            else:
                count = _export_file(run, target, staged, progress)
                _check_output(output, sources, is_directory=False, force=force)  # Time has passed.
                staged.replace(output)
    except OSError as error:
        raise click.ClickException(
            f"{output} was not written: {error.strerror or error}."
        ) from None
    except (TypeError, ValueError, OverflowError) as error:
        problem = f"a row does not fit the {target} format ({error})"
        raise click.ClickException(f"{output} was not written: {problem}.") from None
    note(f"wrote {count:,} {'spans' if target == _TRACE else 'rows'} to {output}.")
    if target in FILE_WRITERS and run.streams():
        note(f"its streams are exported one at a time, with --stream: {', '.join(run.streams())}.")


def _check_output(output: Path, sources: list[Path], *, is_directory: bool, force: bool) -> None:
    resolved = os.path.realpath(output)  # Unlike `resolve`, it takes a link that loops.
    is_own_run = (output / PRIVATE_DIR).is_dir()
    if is_own_run or any(file.is_relative_to(resolved) for file in sources):
        problem = "is a run, or holds the files being read. Choose another place"
    elif not output.exists() and not output.is_symlink():
        return
    elif not (output.is_dir() if is_directory else output.is_file()):
        problem = (
            f"is not a {'directory' if is_directory else 'regular file'}, as this format needs"
        )
    elif force or (is_directory and not any(output.iterdir())):
        return
    else:
        problem = "already exists. Choose another name, or pass --force to replace it"
    raise click.ClickException(f"{output} {problem}.")


@contextmanager
def _staging(output: Path) -> Iterator[Path]:
    """Yield a free path on the output's file system, so that moving it in is one rename."""
    near = output if output.is_dir() else output.absolute().parent
    directory = Path(tempfile.mkdtemp(prefix=".steptally-export-", dir=near))
    try:
        yield directory / "output"
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def _progress_bar() -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


def _reader(run: RunReader, progress: Progress) -> ReadRows:
    def read(label: str) -> Iterator[dict[str, object]]:
        task = progress.add_task(label, total=sum(source.stat(file).size for file in run.files()))
        yield from run.rows(lambda byte_count: progress.advance(task, byte_count))
        progress.remove_task(task)

    return read


def _export_file(run: RunReader, target: str, staged: Path, progress: Progress) -> int:
    if target == _TRACE:
        return write_trace(run, _reader(open_trace(run), progress)("Reading"), staged)
    return FILE_WRITERS[target](_reader(run, progress), staged)


def _export_events(run: RunReader, target: str, staged: Path, progress: Progress) -> int:
    """Event files have one step axis, so each shard and stream gets a directory, as in a run."""
    count = 0
    staged.mkdir()
    for shard in run.writers:
        parts, notes = parts_with_steps(run.only(shard))
        print_notes(notes)
        for stream, part in parts:
            directory = staged / (shard or "") / (stream or "")
            count += write_events(_reader(part, progress), directory, EVENT_SINKS[target]())
    return count


def _publish_events(staged: Path, output: Path, target: str, *, force: bool) -> None:
    files = [path for path in staged.rglob("*") if path.is_file()]
    destinations = {file: output / file.relative_to(staged) for file in files}
    for destination in destinations.values():  # A sharded run has no manifest at its top.
        _check_output(destination.parent, [], is_directory=True, force=True)
    output.mkdir(exist_ok=True)
    for file, destination in destinations.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        replaced = [
            old
            for old in destination.parent.iterdir()
            if is_event_file_name(old.name)
            and is_mindspore_name(old.name) == (target == "mindspore")
        ]
        file.replace(destination)
        for old in replaced if force else ():
            if old != destination:
                old.unlink()
