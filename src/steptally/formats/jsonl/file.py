"""A file of JSON lines."""

from collections.abc import Collection
from functools import partial

from steptally import core
from steptally.formats.file import BlockScanner, SinkFile
from steptally.formats.jsonl.sink import Jsonl, parse_line
from steptally.schema.layout import Row
from steptally.util.json_text import lines_of


class JsonlFile(SinkFile[Jsonl]):
    def manifest_entry(self) -> Row:
        return {"format": "jsonl"}

    @classmethod
    def sink_from_entry(cls, name: str, entry: Row, known_classes: Collection[str]) -> Jsonl:
        return Jsonl(name)

    def block_scanner(self, first_record: bytes, wants_root: bool) -> BlockScanner:
        return partial(core.scan_jsonl, wants_root)

    def totals(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for lines in self._blocks_of_lines(self.path):
            found |= totals_in(lines)
        return found

    def _foreign_problem(self) -> str | None:
        with self.path.reader() as file:
            first = next((line for line in lines_of(file) if line.strip()), b"")
        is_torn = not first.endswith(b"\n") and first[:1] in (b"", b"{", b"\0")
        return None if is_torn or parse_line(first) is not None else "it is not JSON lines"

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        return b"" if parse_line(tail) is None else b"\n"


def totals_in(lines: bytes) -> dict[str, float]:
    """Return where each of `count()`'s running totals stands after these lines."""
    found: dict[str, float] = {}
    for start in sorted(set(core.last_counts(lines).values())):
        row = parse_line(lines[start : lines.index(b"\n", start)]) or {}
        counted = [key.removesuffix("/per_second") for key in row if key.endswith("/per_second")]
        totals = {key: row.get(f"{key}/total") for key in counted}
        found |= {key: n for key, n in totals.items() if isinstance(n, int | float)}
    return found
