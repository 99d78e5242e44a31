"""Tables whose steps or keys are not simply their columns.

They are drytorch's, SB3's monitor, and the file that DVCLive or MLflow keeps for each metric.
"""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from steptally.errors import ReadError
from steptally.formats.csv.split import Line
from steptally.formats.cursor import read_head
from steptally.formats.text import decode
from steptally.schema.layout import RESERVED_KEYS, STEP, TIME, Row
from steptally.util import source

Layout = Callable[[Row, list[str]], Row]

_DRYTORCH_HEADER = re.compile(r"(?i)\W*model\W+source\W+epoch\b.*")
_MLFLOW_NAMES = ["timestamp", "mlflow_value", "step"]
_MLFLOW_ROW = re.compile(r"[0-9]{13} [^ ,;]+ -?[0-9]+\s*")


def layout_for(names: list[str], path: Path, metric: str | None) -> Layout | None:
    if names == _MLFLOW_NAMES:
        return partial(_metric_row, names[1], metric or path.name)
    if metric:
        return partial(_metric_row, names[-1], metric)
    first_three = [name.casefold() for name in names[:3]]
    if first_three == ["model", "source", "epoch"]:
        return partial(_drytorch_row, names)
    if first_three == ["r", "l", "t"]:
        return _Monitor(names[1])
    return None


def is_drytorch_file(path: Path) -> bool:
    line = _first_line(path)
    return bool(_DRYTORCH_HEADER.match(line)) or _lacks_drytorch_header(path, line)


def with_borrowed_header(path: Path, sample: list[Line]) -> list[Line]:
    """MLflow writes none, and drytorch only for the first model that has a source."""
    if _MLFLOW_ROW.fullmatch(sample[0].text):
        return [Line(0, " ".join(_MLFLOW_NAMES)), *sample]
    if _lacks_drytorch_header(path, sample[0].text):
        run = path.absolute().parent.parent
        siblings = (run / model / path.name for model in source.listing(run).folders)
        headers = {line for line in map(_first_line, siblings) if _DRYTORCH_HEADER.match(line)}
        if len(headers) == 1:
            return [Line(0, headers.pop()), *sample]
    return sample


def _lacks_drytorch_header(path: Path, first_line: str) -> bool:
    return first_line.startswith(f'"{path.absolute().parent.name}","{path.stem}",')


def _first_line(path: Path) -> str:
    try:
        return "".join(decode(read_head(path, 1 << 16), path).splitlines()[:1])
    except ReadError:
        return ""


def _drytorch_row(names: list[str], row: Row, cells: list[str]) -> Row:
    prefix = f"{cells[0].strip()}/{cells[1].strip()}/"
    # Only a file that a storage continued has counters of ours. Elsewhere `iter` is a metric.
    counters = RESERVED_KEYS if STEP in names and TIME in names else ()
    metrics = {
        name if name in counters else prefix + name: value
        for name, value in row.items()
        if name not in names[:3]
    }
    return {names[2]: row.get(names[2]), **metrics}


def _metric_row(name: str, key: str, row: Row, cells: list[str]) -> Row:
    milliseconds = row.get("timestamp")
    time = {TIME: milliseconds / 1000} if isinstance(milliseconds, int | float) else {}
    return {
        STEP: row.get("step"),
        **time,
        f"{key}_" if key in RESERVED_KEYS else key: row.get(name),
    }


class _Monitor:
    """An episode's step is the running sum of the episode lengths."""

    def __init__(self, length_name: str) -> None:
        self._length_name = length_name
        self._total: float = 0

    def __call__(self, row: Row, cells: list[str]) -> Row:
        length = row.get(self._length_name)
        if not isinstance(length, int | float):
            return row
        self._total += length
        return {STEP: self._total, **row}
