"""wandb's `Table`. Its rows become those of a stream that is named by its key."""

from collections.abc import Iterable, Iterator
from importlib import import_module
from typing import Any

from steptally.integrations._lenient import Lenient, as_key
from steptally.integrations.wandb._media import Media
from steptally.integrations.wandb._storage import WandbStorage
from steptally.storage.tolerant import with_free_names


class Table:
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
        self._written: dict[tuple[object, str], int] = {}  # How many rows, by run and key.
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

    def get_column(self, name: Any) -> list[Any]:
        index = self.columns.index(name)
        return [line[index] for line in self.data]

    def get_dataframe(self) -> Any:
        return import_module("pandas").DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[Any]]]:
        return enumerate(self.data)

    def _put(self, storage: WandbStorage, key: str, step: int, lenient: Lenient) -> None:
        if storage.output_dir is None:
            return
        place = storage.output_dir, key
        if self.log_mode == "IMMUTABLE" and place in self._written:
            if len(self.data) > self._written[place]:
                lenient.skip(key, 'its table has grown since it was logged; use "INCREMENTAL".')
            return
        first = self._written.get(place, 0) if self.log_mode == "INCREMENTAL" else 0
        lines, self._written[place] = self.data[first:], len(self.data)
        folder = storage.folder_for(key)
        names = list(with_free_names([(column, None) for column in self.columns], as_key))

        def saved(cell: Any) -> Any:
            """A medium is saved beside the table, and its cell holds the path."""
            if isinstance(cell, list | tuple) and any(isinstance(item, Media) for item in cell):
                return list(map(saved, cell))
            if type(cell).__name__ in ("NAType", "NaTType"):  # pandas' missing values.
                return None
            return cell._as_cell(storage, folder, step) if isinstance(cell, Media) else cell  # noqa: SLF001

        for line in lines:
            cells = {}
            for name, cell in zip(names, line, strict=False):
                with lenient.skipping(f"{key}: {name}"):
                    cells[name], _ = lenient.copy(f"{key}: {name}", saved(cell))
            with lenient.skipping(key):
                storage.add_line(folder, cells, step)
