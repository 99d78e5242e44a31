"""The collector's actor. It answers a delivery only once that is on disk, and in its ledger.

The ledger holds a checkpoint of the run, and how many rows of each sender that covers. A restarted
actor rewinds to it. So an unanswered delivery can always be sent again: no row is written twice.

A sender also announces the rows that wait for its tick, with a call that lasts until they arrive.
Ray lets no process end by itself while it has a call open, and a close waits for these calls too.
A stream's delivery waits for the root's earlier rows, since those decide its rows' root step.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from steptally.errors import SteptallyError, WriteError
from steptally.schema.layout import PRIVATE_DIR
from steptally.storage.hosted import Ending, HostedStorage, Stamps, check_shard, unpack_row

# The driver's close can overtake an announcement that another process made just before it.
_ANNOUNCEMENT_LAG_S = 0.5
# A sender whose rows are this late is taken to have been killed.
_PATIENCE_S = 10.0
_REMEMBERED_STEPS = 100_000


class Delivery(NamedTuple):
    """The rows that a sender gives the actor in one call."""

    sender: str
    stream: str | None
    rows_before: int  # How many rows this sender has had answered.
    rows: list[bytes]


class Announcement(NamedTuple):
    sender: str
    stream: str | None
    rows: int  # How many rows this sender has accepted.
    since: float  # When the first of the newly announced rows was queued, or 0 for a backlog.
    due_in_s: float


@dataclass
class _Waiting:
    delivery: Delivery
    is_settled: bool = False
    error: Exception | None = None


class CollectorActor:
    """Owns the run, and writes what the senders deliver.

    Its methods return their errors, which Ray would otherwise wrap and reword.
    """

    def __init__(self, identity: str, directory: Path, options: dict[str, Any]) -> None:
        self._identity = identity
        self._directory = directory
        self._options = options
        shard = check_shard(options.get("shard"))[0] or ""
        self._ledger = directory / shard / PRIVATE_DIR / "collector.json"
        self._storage: HostedStorage | None = None
        self._received: dict[str, int] = {}
        self._step_ends: deque[tuple[float, int]] = deque(maxlen=_REMEMBERED_STEPS)  # Of the root.
        self._inbox: list[_Waiting] = []
        self._commit_lock = asyncio.Lock()
        self._committed = asyncio.Event()  # Each commit sets it, and puts a new one in its place.
        self._expected: dict[asyncio.Task[None], Announcement] = {}

    async def expect(self, announced: Announcement) -> None:
        """Return once the rows have arrived, or are long overdue."""
        arrival = asyncio.create_task(self._wait_for_rows(announced))
        self._expected[arrival] = announced
        arrival.add_done_callback(self._expected.pop)
        await arrival

    async def receive(self, delivery: Delivery) -> Exception | None:
        """Write the delivery. Those that arrive during one commit share the next."""
        if delivery.stream is not None and (until := _last_unlabelled_time(delivery.rows)):
            await self._wait_for_root(until)
        waiting = _Waiting(delivery)
        self._inbox.append(waiting)
        async with self._commit_lock:
            if not waiting.is_settled:
                group, self._inbox = self._inbox, []
                await asyncio.to_thread(self._commit, group)
                self._committed.set()
                self._committed = asyncio.Event()
        return waiting.error

    async def close(self, drivers_ending: Ending) -> Exception | None:
        """Wait for the rows that were logged before now, and close the run."""
        await asyncio.sleep(_ANNOUNCEMENT_LAG_S)
        for _ in range(2):  # A backlog of several deliveries is announced whole with its first.
            await asyncio.gather(*self._expected)
        async with self._commit_lock:
            try:
                storage = await asyncio.to_thread(self._open)
                storage.end_as(drivers_ending)
                await storage.aclose()
            except SteptallyError as error:
                return error
        return None

    async def _wait_for_root(self, until: float) -> None:
        await asyncio.sleep(0.01)  # Ray starts calls that arrive together in any order.
        expected = self._expected.items()
        await asyncio.gather(*(task for task, a in expected if not a.stream and a.since < until))

    async def _wait_for_rows(self, announced: Announcement) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(announced.due_in_s + _PATIENCE_S):
                while self._received.get(announced.sender, 0) < announced.rows:
                    await self._committed.wait()

    def _commit(self, group: list[_Waiting]) -> None:
        failure = None
        try:
            storage = self._open()
            for waiting in group:
                waiting.error = self._log(storage, waiting.delivery)
            self._save_ledger(storage)
        except Exception as error:
            failure = error
        for waiting in group:
            waiting.is_settled, waiting.error = True, waiting.error or failure

    def _log(self, root: HostedStorage, delivery: Delivery) -> ValueError | None:
        try:
            storage = root if delivery.stream is None else root.stream(delivery.stream)
        except ValueError as error:
            return error
        for row in delivery.rows[self._received.get(delivery.sender, 0) - delivery.rows_before :]:
            self._log_row(root, storage, row)
            self._received[delivery.sender] = self._received.get(delivery.sender, 0) + 1
        return None

    def _log_row(self, root: HostedStorage, storage: HostedStorage, row: bytes) -> None:
        """Rows arrive late, so a stream's row gets the step that the root had at the row's time."""
        record, time, root_step = unpack_row(row)
        ends, open_step = self._step_ends, root.open_step
        if storage is not root and root_step is None and ends and time < ends[-1][0]:
            root_step = ends[bisect_right(ends, time, key=itemgetter(0))][1]
        storage.log_record(record, Stamps(time, root_step))
        if root.open_step != open_step:
            ends.append((max(time, ends[-1][0]) if ends else time, open_step))

    def _open(self) -> HostedStorage:
        if self._storage is None:
            options, received = self._options, {}
            if ledger := self._own_ledger():
                options = options | {"resume": ledger["mark"], "start_iter": None}
                received = ledger["received"]
            storage = HostedStorage(self._directory, **options).open()
            self._storage, self._received = storage, received
        return self._storage

    def _own_ledger(self) -> dict[str, Any] | None:
        try:
            ledger: dict[str, Any] = orjson.loads(self._ledger.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None  # A power loss can tear it, but that ends its collector too.
        return ledger if ledger["collector"] == self._identity else None

    def _save_ledger(self, storage: HostedStorage) -> None:
        mark = storage.checkpoint_sync()
        ledger = {"collector": self._identity, "mark": mark, "received": self._received}
        draft = self._ledger.with_suffix(".tmp")
        try:
            draft.write_bytes(orjson.dumps(ledger))
            draft.replace(self._ledger)
        except OSError as error:
            raise WriteError(
                f"{self._ledger}: {error.strerror}. The rows are kept; mend that and flush again."
            ) from None


def _last_unlabelled_time(rows: list[bytes]) -> float:
    """Return the time of the last row that was given no `root_step`, or 0."""
    unpacked = map(unpack_row, reversed(rows))
    return next((time for _, time, root_step in unpacked if root_step is None), 0.0)
