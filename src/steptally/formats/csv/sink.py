"""One header and full-width rows. Columns are only ever added, on the right."""

import copy
import csv
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, takewhile
from typing import TYPE_CHECKING, Any, BinaryIO

from steptally.formats.csv.syntax import Header, Syntax, json_text
from steptally.formats.sink import STEP_KEYS, Encoder, Sink, Span
from steptally.formats.spelling import flatten
from steptally.schema.layout import MAX_COLUMNS, Row

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows


class _OfClassOrInstance:
    """`scan` is a class method of other sinks. A CSV's also needs its instance's dialect."""

    def __get__(self, sink: "Csv | None", cls: type["Csv"]) -> Callable[[BinaryIO], Iterator[Span]]:
        return (sink or cls()).csv_syntax.scan


class Csv(Sink):
    """CSV, in the file `name`. `dialect` is a `csv` module dialect, or the name of one."""

    # For subclasses that write another tool's layout.
    _step_keys: tuple[str, ...] = STEP_KEYS
    _blank = b""
    _nan = b"NaN"

    # The encoder sets this in a copy of the sink, while `encode` extends a file.
    continued_header: Header | None = None

    scan = _OfClassOrInstance()  # type: ignore[assignment]

    def __init__(
        self,
        name: str = "progress.csv",
        dialect: str | csv.Dialect | type[csv.Dialect] = "excel",
        *,
        escape_formulas: bool = True,
    ) -> None:
        super().__init__(name)
        options = _resolve_dialect(dialect)
        self.csv_syntax = Syntax(
            delimiter=options.delimiter.encode(),
            quote=options.quotechar.encode(),
            line_end=options.lineterminator.encode(),
            quote_all=options.quoting == csv.QUOTE_ALL,
            quote_header=options.quoting != csv.QUOTE_MINIMAL,
            escape_formulas=bool(escape_formulas),
            blank=self._blank,
            nan=self._nan,
            step_keys=self._step_keys,
        )

    def encode(self, rows: Sequence[Row]) -> bytes:
        """Return `rows` as a whole file, header included.

        A subclass may override this and call it. For the writer it then returns only the lines,
        with the columns of the file.
        """
        if self.continued_header is not None:
            body, self.continued_header = self._encode_into(self.continued_header, rows)
            return body
        body, header = self._encode_into(self.csv_syntax.empty_header, rows)
        return self.csv_syntax.header_line(header) + body if body else b""

    def _encode_into(self, header: Header, rows: Sequence[Row]) -> tuple[bytes, Header]:
        return self.csv_syntax.encode(header, rows)


class CsvEncoder(Encoder[Csv]):
    """Its state is the file's header. The header that it returns has the rows' new keys too."""

    def is_native(self, state: Header | None) -> bool:
        syntax = self.sink.csv_syntax
        needs_python = syntax.quote_all or (state and state.is_closed and not syntax.is_usual)
        return not needs_python and super().is_native(state)

    def encode_natively(
        self, segments: "list[ParsedRows | list[Row]]", state: Header | None
    ) -> tuple[bytes | bytearray, Header | None] | None:
        header = state or self.sink.csv_syntax.empty_header
        if header.is_closed:
            return super().encode_natively(segments, header)
        columns = tuple(dict.fromkeys(chain(header.columns, *map(self._flat_keys, segments))))
        if len(columns) > MAX_COLUMNS:
            return None
        if len(columns) > len(header.columns):
            header = Header(columns, header.line_end)
        return super().encode_natively(segments, header)

    def join(self, first: bytes, state: Header | None, rest: bytes, later: Header | None) -> bytes:
        added = len(later.columns) - len(state.columns) if state and later else 0
        return self.sink.csv_syntax.padded(first, added) + rest

    def foresee(self, state: Header | None, later: Iterable[Header | None]) -> Header | None:
        """One rewrite adds the columns of all the batches that are waiting."""
        if state is None or state.is_closed:
            return state
        columns = dict.fromkeys(state.columns)
        for header in takewhile(lambda each: not each.is_closed, filter(None, later)):
            columns |= dict.fromkeys(header.columns)
        # A name that stands for another tool's repeated column must not get into another file.
        added = list(columns)[len(state.columns) :]
        if len(columns) > MAX_COLUMNS or any(key.startswith("\0") for key in added):
            return state
        return Header(tuple(columns), state.line_end)

    def _flat_keys(self, rows: "ParsedRows | list[Row]") -> Iterable[str]:
        if isinstance(rows, list):
            return chain.from_iterable(map(flatten, self.own_rows(rows)))
        return rows.flat_keys()

    def _encode(self, rows: list[Row], state: Header | None) -> tuple[bytes, Header | None]:
        sink = copy.copy(self.sink)
        sink.continued_header = header = state or sink.csv_syntax.empty_header
        body = sink.encode(rows)
        if sink.continued_header != header and type(sink).encode is not Csv.encode:
            body = sink.encode(rows)  # If it calls ours more than once, all must have every column.
        return body, sink.continued_header if sink.continued_header.columns else None

    def _encode_parsed(self, rows: "ParsedRows", state: Header) -> bytearray:
        syntax, places = self.sink.csv_syntax, _places(state.columns)
        counts = Counter(keys := rows.flat_keys())
        return rows.csv(
            [places[key] if key in places else _held(key, counts[key]) for key in keys],
            len(state.columns),
            syntax.delimiter,
            syntax.quote,
            state.line_end,
            syntax.encode_cell,
        )


def _held(key: str, count: int) -> tuple[str, bytes]:
    """Return a key that goes into `_extra`, and the bytes before its number in that cell.

    With no bytes, Python writes the cell: a row may have the key twice, once of them nested, or the
    key changes how `json_text` spells numbers.
    """
    is_simple = count == 1 and "null" not in key
    return key, json_text(key).replace(b'"', b'""') + b":" if is_simple else b""


def _resolve_dialect(dialect: Any) -> Any:
    try:
        options = csv.reader([], dialect).dialect
    except csv.Error as error:
        raise ValueError(f"dialect={dialect!r}: {error}") from None
    marks = options.delimiter + (options.quotechar or "")
    if (
        options.quoting == csv.QUOTE_NONE
        or options.escapechar
        or not options.doublequote
        or options.lineterminator not in ("\n", "\r\n")
        or not marks.isascii()
        or any(mark.isalnum() or mark in ".+-\r\n" for mark in marks)
    ):
        raise ValueError(
            f"dialect={dialect!r} cannot hold every value. It must double its quotes, have no "
            "escapechar, end lines with \\n or \\r\\n, and use ASCII marks that no number contains."
        )
    return options


@lru_cache(maxsize=16)
def _places(columns: tuple[str, ...]) -> dict[str, int]:
    return {key: place for place, key in enumerate(columns)}
