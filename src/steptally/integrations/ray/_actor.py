"""The collector's actor. It answers a batch only once that is on disk, and in its ledger.

The ledger holds a checkpoint of the run, and how many rows of each sender that covers. A restarted
actor rewinds to it. So an unanswered batch can always be sent again: no row is written twice.

A sender also announces the rows that wait for its tick, with a call that lasts until they arrive.
Ray lets no process end by itself while it has a call open, and a close waits for these calls too.
A stream's batch waits for the root's earlier rows, since those decide which step its rows are of.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson

from steptally.errors import SteptallyError, WriteError
from steptally.integrations.ray._packed import CollectedStorage, last_unlabelled_time
from steptally.schema.layout import PRIVATE_DIR
from steptally.storage.attempt import Ending
from steptally.storage.settings import check_shard

# The driver's close can overtake an announcement that another process made just before it.
_ANNOUNCEMENT_LAG_S = 0.5
# A sender whose rows are this late is taken to have been killed.
_PATIENCE_S = 10.0


class Batch(NamedTuple):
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
    batch: Batch
    is_settled: bool = False
    error: Exception | None = None


class CollectorActor:
    """Its methods return their errors, which Ray would otherwise wrap and reword."""

    def __init__(self, identity: str, directory: Path, options: dict[str, Any]) -> None:
        self._identity = identity
        self._directory = directory
        self._options = options
        shard = check_shard(options.get("shard"))[0] or ""
        self._ledger = directory / shard / PRIVATE_DIR / "collector.json"
        self._storage: CollectedStorage | None = None
        self._received: dict[str, int] = {}
        self._inbox: list[_Waiting] = []
        self._turn = asyncio.Lock()
        self._committed = asyncio.Event()  # Each commit sets it, and puts a new one in its place.
        self._expected: dict[asyncio.Task[None], Announcement] = {}

    async def expect(self, announced: Announcement) -> None:
        """Return once the rows have arrived, or are long overdue."""
        arrival = asyncio.create_task(self._wait_for_rows(announced))
        self._expected[arrival] = announced
        arrival.add_done_callback(self._expected.pop)
        await arrival

    async def receive(self, batch: Batch) -> Exception | None:
        """Write the batch. Those that arrive during one commit share the next."""
        if batch.stream is not None and (until := last_unlabelled_time(batch.rows)):
            await self._wait_for_root(until)
        waiting = _Waiting(batch)
        self._inbox.append(waiting)
        async with self._turn:
            if not waiting.is_settled:
                group, self._inbox = self._inbox, []
                await asyncio.to_thread(self._commit, group)
                self._committed.set()
                self._committed = asyncio.Event()
        return waiting.error

    async def close(self, drivers_ending: Ending) -> Exception | None:
        """Wait for the rows that were logged before now, and close the run."""
        await asyncio.sleep(_ANNOUNCEMENT_LAG_S)
        for _ in range(2):  # A backlog of several batches is announced whole with its first.
            await asyncio.gather(*self._expected)
        async with self._turn:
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
                waiting.error = self._log(storage, waiting.batch)
            self._save_ledger(storage)
        except Exception as error:
            failure = error
        for waiting in group:
            waiting.is_settled, waiting.error = True, waiting.error or failure

    def _log(self, root: CollectedStorage, batch: Batch) -> ValueError | None:
        try:
            storage = root if batch.stream is None else root.stream(batch.stream)
        except ValueError as error:
            return error
        for row in batch.rows[self._received.get(batch.sender, 0) - batch.rows_before :]:
            root.log_packed(storage, row)
            self._received[batch.sender] = self._received.get(batch.sender, 0) + 1
        return None

    def _open(self) -> CollectedStorage:
        if self._storage is None:
            options, received = self._options, {}
            if ledger := self._own_ledger():
                options = options | {"resume": ledger["mark"], "start_iter": None}
                received = ledger["received"]
            storage = CollectedStorage(self._directory, **options).open()
            self._storage, self._received = storage, received
        return self._storage

    def _own_ledger(self) -> dict[str, Any] | None:
        try:
            ledger: dict[str, Any] = orjson.loads(self._ledger.read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None  # A power loss can tear it, but that ends its collector too.
        return ledger if ledger["collector"] == self._identity else None

    def _save_ledger(self, storage: CollectedStorage) -> None:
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
