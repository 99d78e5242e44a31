"""The encoder of `Jsonl(compress=True)`: it packs what the plain one gives."""

from typing import TYPE_CHECKING

from steptally.formats.compressed.frames import pack
from steptally.formats.jsonl.sink import Jsonl, JsonlEncoder
from steptally.formats.sink import FileState
from steptally.schema.layout import Row

if TYPE_CHECKING:
    from steptally.core.records import ParsedRows


class ZstdEncoder(JsonlEncoder):
    """A batch becomes whole frames, so every tick, flush and mark falls between two."""

    compresses = True

    def __init__(self, sink: Jsonl, *, is_built_in: bool) -> None:
        super().__init__(sink, is_built_in=is_built_in)
        self._plain = JsonlEncoder(sink, is_built_in=is_built_in)  # Its methods call one another.

    def encode(self, rows: list[Row], state: FileState) -> tuple[bytes, FileState]:
        return _packed(*self._plain.encode(rows, state))

    def encode_natively(
        self, segments: "list[ParsedRows | list[Row]]", state: FileState
    ) -> tuple[bytes, FileState] | None:
        encoded = self._plain.encode_natively(segments, state)
        return _packed(*encoded) if encoded else None


def _packed(lines: bytes | bytearray, state: FileState) -> tuple[bytes, FileState]:
    return pack(lines) if lines else b"", state
