"""A tracker in the place of drytorch's `CSVDumper`, with the same files."""

import csv
import io
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from steptally.formats.records import after_restarts
from steptally.integrations._hosts import SharedByCopies, needs
from steptally.integrations._layouts import RECORD, DrytorchCsv
from steptally.integrations._lease import OutletLease
from steptally.integrations._lenient import Lenient
from steptally.schema.layout import PRIVATE_DIR
from steptally.schema.paths import user_path
from steptally.storage.hosted import EventStorage, as_file_name, replace_file

with needs("drytorch", "drytorch"):
    from drytorch.core import exceptions, log_events
    from drytorch.trackers.base_classes import Dumper, MetricLoader
    from drytorch.trackers.csv import DryTorchDialect

__all__ = ["CSVDumper"]

_BASE_HEADER = ["Model", "Source", "Epoch"]

History = tuple[list[int], dict[str, list[float]]]


class CSVDumper(SharedByCopies, Dumper, MetricLoader):
    """Writes `<par_dir>/csv_metrics/<experiment>/<run>/<model>/<source>.csv`.

    `par_dir` defaults to the experiment's. The dialect must double its quotes and have no
    `escapechar`. Each file's header is Model, Source and Epoch, and then the metrics; a metric with
    one of those three names gets a trailing `_`. Values go under their own header, in whatever
    order they come. A name that is unsafe for a file, such as `a/b`, is changed in the path alone.

    A file that drytorch left without a header gets one when it is resumed.
    """

    folder_name = "csv_metrics"

    def __init__(
        self,
        par_dir: Path | None = None,
        dialect: str | csv.Dialect | type[csv.Dialect] = DryTorchDialect,
    ) -> None:
        super().__init__(None if par_dir is None else user_path(par_dir))
        DrytorchCsv("check.csv", dialect)  # Now: an error in `notify` only removes the tracker.
        self._dialect = dialect
        self._lenient = Lenient(warns_of_text=False)
        self._lease: OutletLease | None = None
        self._outlets: dict[tuple[str, str], EventStorage] = {}

    def notify(self, event: Any) -> None:
        super().notify(event)
        if isinstance(event, log_events.MetricEvent):
            self._log(event)
        elif isinstance(event, log_events.StartExperimentEvent) and not event.resumed:
            _set_aside(self._get_run_dir(mkdir=False))

    def clean_up(self) -> None:
        lease, self._lease, self._outlets = self._lease, None, {}
        super().clean_up()
        if lease:
            lease.close()

    def read_csv(self, model_name: str, source: str, max_epoch: int = -1) -> History:
        """Return the history up to `max_epoch`. A row replaces those at its epoch or later."""
        self._flush()
        return self._read(self._path(model_name, source), max_epoch)[1]

    def _load_metrics(self, model_name: str, max_epoch: int = -1) -> dict[str, History]:
        if self._run_id is None:
            return {}
        self._flush()
        folder = self._path(model_name, "any").parent
        return dict(self._read(path, max_epoch) for path in sorted(folder.glob("*.csv")))

    def _log(self, event: Any) -> None:
        names = event.model_name, event.source_name
        if not ((outlet := self._outlets.get(names)) and outlet.writable):
            path = self._path(*names)
            self._mend_header(path)
            self._lease = self._lease or OutletLease(self._get_run_dir())
            sink = DrytorchCsv(path.name, self._dialect)
            outlet = self._outlets[names] = self._lease.outlet(path.parent.name, sink)
        record = dict(zip(_BASE_HEADER, (*names, event.epoch), strict=True))
        for name, value in event.metrics.items():
            record[f"{name}_" if name in _BASE_HEADER else name] = _as_number(value)
        self._lenient.log(outlet, record, event.epoch, under=RECORD)

    def _flush(self) -> None:
        if self._lease:
            self._lease.flush()

    def _path(self, model_name: str, source: str) -> Path:
        run_dir: Path = self._get_run_dir(mkdir=False)
        return run_dir / as_file_name(model_name) / f"{as_file_name(source)}.csv"

    def _read(self, path: Path, max_epoch: int) -> tuple[str, History]:
        header = self._header(path)
        # A crash can leave half a row.
        rows = [row for row in self._rows(path) if row != header and len(row) == len(header)]
        epochs = [int(float(row[2])) for row in rows]
        kept = [at for at in after_restarts(epochs) if max_epoch == -1 or epochs[at] <= max_epoch]
        columns = list(enumerate(header))[len(_BASE_HEADER) :] if kept else []
        metrics = {name: [_as_float(rows[at][column]) for at in kept] for column, name in columns}
        return rows[-1][1] if rows else path.stem, ([epochs[at] for at in kept], metrics)

    def _rows(self, path: Path) -> Iterator[list[str]]:
        with path.open(newline="", encoding="utf-8") as file:
            whole_lines = (line for line in file if line.endswith(("\n", "\r")))
            yield from csv.reader(whole_lines, self._dialect, quoting=csv.QUOTE_MINIMAL)

    def _header(self, path: Path) -> list[str]:
        """drytorch gives a source's header only to the first model that has that source."""
        if not (first := next(self._rows(path), [])) or first[:3] == _BASE_HEADER:
            return first
        siblings = [model / path.name for model in sorted(path.parent.parent.iterdir())]
        for sibling in filter(Path.is_file, siblings):
            row = next(self._rows(sibling), [])
            if row[:3] == _BASE_HEADER and len(row) == len(first):
                return row
        raise exceptions.TrackerError(
            self, f"{path} has no header in this dialect. It was left as it is; move it away."
        )

    def _mend_header(self, path: Path) -> None:
        if path.exists() and (header := self._header(path)) != next(self._rows(path), []):
            csv.writer(line := io.StringIO(newline=""), self._dialect).writerow(header)
            replace_file(path, line.getvalue().encode() + path.read_bytes())


def _set_aside(run_dir: Path) -> None:
    """Move away what an earlier run with the same id wrote."""
    if stale := [path for path in run_dir.glob("*/*.csv") if path.is_file()]:
        lease = OutletLease(run_dir)
        try:
            lease.storage.flush_history()  # Raises if that run is still being written elsewhere.
        finally:
            lease.close()
        aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=run_dir / PRIVATE_DIR))
        for path in stale:
            (aside / path.parent.name).mkdir(exist_ok=True)
            path.rename(aside / path.parent.name / path.name)


def _as_number(value: Any) -> Any:
    if type(value) not in (int, float, str):
        with suppress(Exception):
            return float(value.item() if hasattr(value, "item") else value)
    return value


def _as_float(cell: str) -> float:
    try:
        return float(cell)
    except ValueError:
        return float("nan")
