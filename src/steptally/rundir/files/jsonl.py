"""A file of JSON lines."""

from steptally.rundir.disk import CHUNK_BYTES
from steptally.rundir.files.base import LogFile
from steptally.sinks import Jsonl
from steptally.sinks.jsonl import parse_line


class JsonlFile(LogFile[Jsonl]):
    def totals(self) -> dict[str, float]:
        found: dict[str, float] = {}
        with self.path.reader() as file:
            while lines := file.readlines(CHUNK_BYTES):
                self._context.progress()
                for row in [parse_line(line) or {} for line in lines if b'/per_second"' in line]:
                    counted = [key[:-11] for key in row if key.endswith("/per_second")]
                    totals = {key: row.get(f"{key}/total") for key in counted}
                    found |= {k: n for k, n in totals.items() if isinstance(n, int | float)}
        return found

    def _foreign_problem(self) -> str | None:
        with self.path.reader() as file:
            first = next((line for line in file if line.strip()), b"")
        is_torn = not first.endswith(b"\n") and first[:1] in (b"", b"{", b"\0")
        return None if is_torn or parse_line(first) is not None else "it is not JSON lines"

    def _missing_ending(self, tail: bytes, foreign: bool) -> bytes:
        return b"" if parse_line(tail) is None else b"\n"
