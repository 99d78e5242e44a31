"""wandb's `Table` and charts. A table's rows become those of a stream that is named by its key.

Scripts log a table again with all its earlier rows. So a note keeps the number and the checksum of
the rows that a key last had, and a table that begins with those adds only the rest.
"""

import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from typing import Any

import orjson

from steptally.integrations._lenient import Lenient, as_key
from steptally.integrations.wandb._media import MediaValue, as_media
from steptally.schema.layout import BUILT_IN_SINKS
from steptally.storage.hosted import HostedStorage, as_numpy, as_text, with_free_names

_STEP_COLUMN = re.compile(r"(.*[_/ ])?(step|epoch|iteration)", re.IGNORECASE)


class Table:
    """Named columns, and rows of any values or media.

    A medium's cell is stored as the path of its file, and its caption under `column/caption`.
    """

    def __init__(
        self,
        columns: Iterable[Any] | None = None,
        data: Any = None,
        rows: Any = None,
        dataframe: Any = None,
        dtype: Any = None,
        optional: Any = True,
        allow_mixed_types: bool = False,
        log_mode: str | None = "IMMUTABLE",
    ) -> None:
        self.log_mode = log_mode or "IMMUTABLE"
        if self.log_mode not in ("IMMUTABLE", "MUTABLE", "INCREMENTAL"):
            raise ValueError(f"log_mode={log_mode!r} is not IMMUTABLE, MUTABLE or INCREMENTAL")
        lines: Any = next((given for given in (dataframe, data, rows) if given is not None), ())
        if hasattr(lines, "itertuples"):
            columns, lines = lines.columns, lines.itertuples(index=False, name=None)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data: list[list[Any]] = []
        # The number and the checksum of the rows that have been written, by run and key.
        self._written: dict[tuple[object, str], tuple[int, int]] = {}
        for line in lines:
            self.add_data(*line)

    def add_data(self, *data: Any) -> None:
        if len(data) != len(self.columns):
            raise ValueError(f"a row needs a cell for each of {self.columns}, and has {len(data)}")
        self.data.append(list(data))

    add_row = add_data

    def add_column(self, name: Any, data: Any, optional: bool = False) -> None:
        if not self.columns:
            self.data = [[] for _ in data]
        if len(data) != len(self.data):
            raise ValueError(f"the column {name!r} needs {len(self.data)} cells, not {len(data)}")
        self.columns.append(name)
        for line, cell in zip(self.data, data, strict=True):
            line.append(cell)

    def add_computed_columns(self, fn: Callable[[int, dict[Any, Any]], dict[Any, Any]]) -> None:
        added = [fn(n, dict(zip(self.columns, line, strict=True))) for n, line in self.iterrows()]
        for name in added[0] if added else ():
            self.add_column(name, [cells[name] for cells in added])

    def get_column(self, name: Any, convert_to: str | None = None) -> Any:
        index = self.columns.index(name)
        cells = [line[index] for line in self.data]
        return import_module("numpy").array(cells) if convert_to == "numpy" else cells

    def get_dataframe(self) -> Any:
        return import_module("pandas").DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)

    def write_to(self, storage: HostedStorage, key: str, step: int, lenient: Lenient) -> None:
        """Log the rows that the run does not have yet. wandb has no such method."""
        if storage.output_dir is None or not (lines := list(self.data)):
            return
        where, note = (storage.output_dir, key), f"table:{key}"
        first, checksum = self._known_part(lines, where, storage.notes.get(note))
        if first >= len(lines):
            return
        folder = storage.folder_for(key)
        is_compressed = BUILT_IN_SINKS["jsonl.zst"] in storage.sink_names
        stream = storage.stream(folder, ["jsonl.zst" if is_compressed else "jsonl"])
        names = list(with_free_names([(column, None) for column in self.columns], as_key))

        def saved(value: Any) -> Any:
            """A medium is saved beside the table, and its cell holds the path."""
            if type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
                return None
            media = as_media(value)
            return storage.save_media(folder, media.recipe(), step) if media else value

        for line in lines[first:]:
            given, cells = list(zip(names, line, strict=False)), dict[str, Any]()
            extras = [
                cell.extras_under(name) for name, cell in given if isinstance(cell, MediaValue)
            ]
            for name, cell in [*given, *(item for more in extras for item in more.items())]:
                with lenient.skipping(subject := f"{key}: {name}"):
                    cells.setdefault(name, lenient.copy(subject, cell, convert=saved)[0])
            with lenient.skipping(key):
                stream.log(cells, root_step=step)
        self._written[where] = len(lines), _checksum(lines[first:], checksum)
        storage.note({note: [*self._written[where], first > 0]}, step)

    def _known_part(
        self, lines: list[Any], where: tuple[object, str], note: Any
    ) -> tuple[int, int]:
        """Return the number of first rows that are stored already, and their checksum."""
        if self.log_mode == "INCREMENTAL" and where in self._written:
            return self._written[where]
        of_columns = _checksum([self.columns], 0)
        count, checksum, has_grown = note or (0, None, False)
        # A new table that only equals the last is a new result, such as that of an evaluation,
        # unless its key's tables grow, or its rows say which step they are from.
        is_dated = any(_STEP_COLUMN.fullmatch(as_text(column)) for column in self.columns)
        may_go_on = count < len(lines) or has_grown or is_dated or where in self._written
        if may_go_on and _checksum(lines[:count], of_columns) == checksum:
            return count, checksum
        return 0, of_columns


def _checksum(lines: list[Any], checksum: int) -> int:
    for given in lines:
        # pandas turns a column's earlier integers into floats when it gets its first fraction.
        line = [int(cell) if type(cell) is float and cell.is_integer() else cell for cell in given]
        try:
            text = orjson.dumps(line, _comparable, orjson.OPT_NON_STR_KEYS)
        except TypeError:  # As for an integer past 64 bits.
            text = as_text(line).encode()
        checksum = zlib.crc32(text, checksum)
    return checksum


def _comparable(cell: Any) -> Any:
    if isinstance(cell, MediaValue):
        return cell.checksum
    return cell.tolist() if hasattr(cell, "tolist") else as_text(cell)


# `wandb.plot`. A chart is stored as the table of its data, so each of these returns one.


def line(table: Table, *fields: Any, **looks: Any) -> Table:
    return table


bar = histogram = scatter = line


def plot_table(vega_spec_name: str, data_table: Table, *fields: Any, **looks: Any) -> Table:
    return data_table


def line_series(
    xs: Iterable[Any], ys: Iterable[Any], keys: Any = None, *looks: Any, **more_looks: Any
) -> Table:
    """`xs` is one axis for all the lines, or one for each."""
    xs, ys = list(xs), list(ys)
    is_shared = not xs or isinstance(xs[0], str) or not isinstance(xs[0], Iterable)
    names = [f"line_{number}" for number in range(len(ys))] if keys is None else keys
    lines = zip(names, [xs] * len(ys) if is_shared else xs, ys, strict=True)
    points = [(x, key, y) for key, *axes in lines for x, y in zip(*axes, strict=False)]
    return Table(["step", "lineKey", "lineVal"], points)


def confusion_matrix(
    probs: Any = None,
    y_true: Any = None,
    preds: Any = None,
    class_names: Any = None,
    *looks: Any,
    **more_looks: Any,
) -> Table:
    if y_true is None or (probs is None) == (preds is None):
        raise ValueError("confusion_matrix needs y_true, and one of probs and preds")
    actual = as_numpy(y_true).tolist()
    predicted = (as_numpy(probs).argmax(1) if preds is None else as_numpy(preds)).tolist()
    counts = Counter(zip(actual, predicted, strict=True))
    names = {} if class_names is None else dict(enumerate(class_names))
    present = {*actual, *predicted}
    classes = sorted(present | names.keys() if present & names.keys() else present)
    cells = [(names.get(a, a), names.get(p, p), counts[a, p]) for a in classes for p in classes]
    return Table(["Actual", "Predicted", "nPredictions"], cells)


def pr_curve(
    y_true: Any, y_probas: Any, labels: Any = None, classes_to_plot: Any = None, *_: Any, **__: Any
) -> Table:
    def points(hits: Any, misses: Any) -> Iterable[Any]:
        return zip(hits / (hits + misses), hits / max(hits[-1], 1), strict=True)

    return _curves(["precision", "recall"], points, y_true, y_probas, labels, classes_to_plot)


def roc_curve(
    y_true: Any, y_probas: Any, labels: Any = None, classes_to_plot: Any = None, *_: Any, **__: Any
) -> Table:
    def points(hits: Any, misses: Any) -> Iterable[Any]:
        return [(0.0, 0.0), *zip(misses / max(misses[-1], 1), hits / max(hits[-1], 1), strict=True)]

    return _curves(["fpr", "tpr"], points, y_true, y_probas, labels, classes_to_plot)


def _curves(
    columns: list[str],
    points: Callable[[Any, Any], Iterable[Any]],
    y_true: Any,
    y_probas: Any,
    labels: Any,
    wanted: Any,
) -> Table:
    """`points` gets the numbers of true and of false positives, as the threshold falls."""
    import numpy as np

    truth, scores, table = as_numpy(y_true), as_numpy(y_probas), Table(["class", *columns])
    if scores.ndim != 2 or len(scores) != len(truth):
        raise ValueError("y_probas needs a row for each of y_true, and a column for each class")
    classes = np.unique(truth).tolist()
    # A class may be absent from these samples. Its number is its column all the same.
    is_numbered = set(classes) <= set(range(scores.shape[1]))
    for index, each in enumerate(classes):
        if wanted is None or each in wanted:
            column = int(each) if is_numbered else index
            order = np.argsort(-scores[:, column])
            ends = np.flatnonzero(np.diff(scores[order, column], append=np.nan))
            hits = np.cumsum(truth[order] == each)[ends]
            for point in points(hits, ends + 1 - hits):
                table.add_data(each if labels is None else labels[column], *point)
    return table
