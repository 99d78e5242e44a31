"""Give each row of a live run once, whatever happens to the files.

While files only grow, reading goes on where it stopped. Once one is rewritten, cut or rewound, all
are read again, and rows that were given before are known by their fingerprints: 8 bytes a row.
"""

import math
from array import array
from collections import Counter
from collections.abc import AsyncIterator, Callable, Generator
from contextlib import closing

import orjson

from steptally.errors import ReadError
from steptally.formats.records import SHARD
from steptally.reading.folders import Location, Writers
from steptally.reading.gaps import warn_of_gaps
from steptally.reading.logfile import FileReader, LogFile, with_restarts
from steptally.schema.layout import MANIFEST, STEP, TIME, Row
from steptally.util import source

POLL_SECONDS = 0.2
_CHUNK_ROWS = 10_000

# Makes a reader for a file and a step key. It may leave out the file's first rows.
Begin = Callable[[LogFile, str | None], FileReader]


async def follow(find_writers: Callable[[], Writers], step_key: str | None) -> AsyncIterator[Row]:
    import anyio.lowlevel
    import anyio.to_thread

    # Our own limiter: the default one is shared with the user's threads, and may be used up.
    limiter = anyio.CapacityLimiter(1)
    blocks = poll(find_writers, step_key)
    while True:
        rows = await anyio.to_thread.run_sync(next, blocks, limiter=limiter)
        if rows is None:
            await anyio.sleep(POLL_SECONDS)
        for row in rows or ():
            yield row


def poll(
    find_writers: Callable[[], Writers], step_key: str | None, begin: Begin = FileReader
) -> Generator[list[Row] | None, None, None]:
    """Yield lists of new rows without end, and None whenever it has caught up.

    `begin` serves for the files that are there at first.
    """
    followers: dict[Location, _Follower] = {}
    while True:
        for shard, location in find_writers().items():
            follower = followers.setdefault(location, _Follower(step_key))
            for rows in follower.new_rows(location, begin):
                yield rows if shard is None else [row | {SHARD: shard} for row in rows]
        begin = FileReader
        yield None


class _Follower:
    """Gives the new rows of one writer."""

    def __init__(self, step_key: str | None) -> None:
        self._step_key = step_key
        self._readers: dict[LogFile, FileReader] = {}
        self._manifest: source.Stat | None = None
        self._has_warned = self._has_started_again = False
        self._given = array("q")
        self._to_skip: Counter[int] = Counter()
        # Rows that were left out have no fingerprints, and are known by being no later than this.
        self._left_out_until = -math.inf

    def new_rows(self, location: Location, begin: Begin) -> Generator[list[Row], None, None]:
        try:
            logs = location.logs()
            self._look_for_gaps(location, logs)
            has_changed = any(reader.cursor.stale for reader in self._readers.values())
            if has_changed or not self._readers.keys() <= set(logs):
                self._start_again()
            if not self._readers.keys() >= set(logs):
                for log in with_restarts(logs):
                    if log not in self._readers:
                        self._readers[log] = begin(log, self._step_key)
            for reader in map(self._readers.__getitem__, logs):
                with closing(reader.blocks(final=False)) as blocks:
                    for block in blocks:
                        rows = [row for row in block.flat_rows() if self._is_new(row)]
                        if begin is not FileReader and reader.cursor.skipped_to:
                            times = filter(None, map(_time, rows))
                            self._left_out_until = max([self._left_out_until, *times])
                        yield rows
                if reader.cursor.stale:
                    return  # The later files may now hold rows that this one gave.
        except ReadError as error:
            # A rewind can move a file between our listing it and opening it.
            if not isinstance(error.__cause__, FileNotFoundError):
                raise

    def _look_for_gaps(self, location: Location, logs: list[LogFile]) -> None:
        """Look only when the manifest shows that an attempt has begun or ended."""
        before, self._manifest = self._manifest, source.stat(location.path / MANIFEST)
        if before != self._manifest and not self._has_warned:
            self._has_warned = warn_of_gaps(location, logs)

    def _start_again(self) -> None:
        self._has_started_again = True
        self._readers = {}
        self._to_skip = Counter()
        # In pieces, since one long call would keep the GIL from the event loop.
        for start in range(0, len(self._given), _CHUNK_ROWS):
            self._to_skip.update(self._given[start : start + _CHUNK_ROWS])

    def _is_new(self, row: Row) -> bool:
        fingerprint = _fingerprint(row)
        if count := self._to_skip.pop(fingerprint, 0):
            if count > 1:
                self._to_skip[fingerprint] = count - 1
            return False
        self._given.append(fingerprint)
        return not self._has_started_again or (_time(row) or math.inf) > self._left_out_until


def _time(row: Row) -> float | None:
    return at if type(at := row.get(TIME)) is float else None


def _fingerprint(row: Row) -> int:
    if _time(row):  # Its values may read otherwise once a CSV has moved them out of `_extra`.
        return hash(f"{row[STEP]} {row[TIME]}")
    try:
        return hash(orjson.dumps(row, option=orjson.OPT_SORT_KEYS))
    except TypeError:
        return hash(repr(sorted(row.items())))
