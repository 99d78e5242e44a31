"""A file of JSON lines."""

from steptally.formats.file import SCAN_BYTES, LogFile
from steptally.formats.jsonl.sink import Jsonl, parse_line, totals_in
from steptally.util.json_text import lines_of, read_line


class JsonlFile(LogFile[Jsonl]):
    def totals(self) -> dict[str, float]:
        found: dict[str, float] = {}
        with self.path.reader() as file:
            while lines := file.read(SCAN_BYTES) + read_line(file)[0]:
                found |= totals_in(lines)
                self._context.progress()
        return found

    def _foreign_problem(self) -> str | None:
        with self.path.reader() as file:
            first = next((line for line in lines_of(file) if line.strip()), b"")
        is_torn = not first.endswith(b"\n") and first[:1] in (b"", b"{", b"\0")
        return None if is_torn or parse_line(first) is not None else "it is not JSON lines"

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        return b"" if parse_line(tail) is None else b"\n"
