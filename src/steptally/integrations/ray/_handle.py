"""What a remote actor logs through. Its copies in one process share one queue."""

import atexit
import time
from collections.abc import Mapping
from typing import Any

from steptally.integrations.ray._packed import pack_row
from steptally.integrations.ray._sender import Route, Sender
from steptally.storage.backlog import Stats
from steptally.storage.stream import Stamps
from steptally.storage.values import check_step
from steptally.util.background import Promise, wait
from steptally.util.notices import warn

senders: dict[Route, Sender] = {}


class CollectorHandle:
    """Logs to a `Collector` from any process of the cluster. Get one from `Collector.handle()`."""

    def __init__(self, actor: Any, route: Route) -> None:
        self._actor = actor
        self._route = route
        if not senders:
            # Only now that Ray is running, so that at exit this comes before its shutdown.
            atexit.unregister(_flush_all)
            atexit.register(_flush_all)
        self._sender = senders.get(route) or senders.setdefault(route, Sender(actor, route))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._actor, self._route)

    def __repr__(self) -> str:
        return f"<CollectorHandle {self._route.directory!r}, stream={self._route.stream!r}>"

    def log(
        self, values: Mapping[str, Any], step: int | None = None, *, root_step: int | None = None
    ) -> None:
        """Queue one row. Without a step, it gets the run's next one when it arrives."""
        if root_step is not None:
            if self._route.stream is None:
                raise ValueError(
                    "root_step= is for a stream's handle. Nothing was logged; here, pass step=."
                )
            root_step = check_step(root_step, "root_step")
        stamps = Stamps(time.time(), root_step)
        self._sender.add(pack_row(values, step, stamps, self._route.max_row_bytes))

    async def flush(self, durable: bool = True) -> None:
        """Wait until the rows logged here so far are in the collector's files, always fsynced."""
        await wait(self._flush())

    def flush_sync(self, durable: bool = True) -> None:
        """Like `flush`, but blocking."""
        self._flush().result()

    flush_history = flush_sync  # As on a storage, where it is SJC's name.

    async def drain(self) -> None:
        """Return at once, unless the backlog is high: then wait for room."""
        if 2 * self.stats().pending_bytes > self._route.max_pending_bytes:
            await self.flush()

    def stats(self) -> Stats:
        """Return the counts of the rows that this process has logged."""
        return self._sender.stats()

    def _flush(self) -> Promise[None]:
        for route, sender in list(senders.items()):
            if self._route.stream and not route.stream and route.collector == self._route.collector:
                sender.hurry()  # A stream's rows wait for the root's.
        return self._sender.flush()


def _flush_all() -> None:
    for flushed in [sender.flush() for sender in list(senders.values())]:
        if flushed.wait() and flushed.error:
            warn(str(flushed.error))
