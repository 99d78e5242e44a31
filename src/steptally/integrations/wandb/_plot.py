"""`wandb.plot`. A chart is stored as the table of its data, so each of these returns one."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from steptally.integrations.wandb._table import Table
from steptally.storage.hosted import as_numpy

__all__ = [
    "bar", "confusion_matrix", "histogram", "line", "line_series", "plot_table", "pr_curve",
    "roc_curve", "scatter",
]  # fmt: skip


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
