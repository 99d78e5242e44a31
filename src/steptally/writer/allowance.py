"""What all the outputs of one writer share: memory for encoded rows, and file descriptors."""

import asyncio
import sys

_MAX_HELD_BYTES = 48 << 20
_USUAL_FILE_LIMIT = 1024


class Allowance:
    """The first files stay open. The rest take turns: each is opened for a write, and closed."""

    def __init__(self, file_limit: int | None = None) -> None:
        file_limit = file_limit or _file_limit()
        self.held_bytes = 0
        self.files_to_keep = file_limit // 4
        self.turns = asyncio.Semaphore(min(max(file_limit // 32, 1), 64))

    @property
    def has_memory(self) -> bool:
        return self.held_bytes < _MAX_HELD_BYTES


def _file_limit() -> int:
    if sys.platform == "win32":
        return _USUAL_FILE_LIMIT
    import resource

    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit if limit > 0 else _USUAL_FILE_LIMIT
