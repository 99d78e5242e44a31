"""The public side of a collector: it starts and ends the actor, and hands out handles."""

import atexit
import os
import time
import uuid
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from steptally.errors import SteptallyError, StorageClosedError
from steptally.integrations._hosts import SharedByCopies, needs
from steptally.integrations._lease import absolute
from steptally.integrations.ray._actor import CollectorActor, Delivery
from steptally.integrations.ray._sender import Route, Sender, error_of
from steptally.schema.layout import MAX_ROW_BYTES
from steptally.schema.paths import check_relative_path
from steptally.storage.hosted import (
    AttemptTracker,
    HostedStorage,
    OnFull,
    Stamps,
    Stats,
    check_choice,
    check_pending_bytes,
    check_step,
    pack_row,
)
from steptally.util.background import Promise, wait
from steptally.util.notices import warn

with needs("ray", "ray[tune]"):
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_MAX_RESTARTS = 8
_MAX_OPEN_CALLS = 3 * 4096  # A sender has a delivery and up to two announcements.
_MAX_TICK_S = 10.0  # Ray gives an ending actor 30 s, in which its last rows must be sent.

_senders: dict[Route, Sender] = {}  # A handle's copies in one process share one queue.


class CollectorHandle:
    """Logs to a `Collector` from any process of the cluster. Get one from `Collector.handle()`.

    A handle's copies in one process share one queue of `max_pending_bytes`. Its rows are sent once
    a tick, or sooner at a flush or at 1 MiB. A stream's rows wait for the root's earlier rows,
    which can add a tick to a flush. Rows with a `root_step` do not wait.
    """

    def __init__(self, actor: Any, route: Route) -> None:
        self._actor = actor
        self._route = route
        if not _senders:
            # Only now that Ray is running, so that at exit this comes before its shutdown.
            atexit.unregister(_flush_all)
            atexit.register(_flush_all)
        self._sender = _senders.get(route) or _senders.setdefault(route, Sender(actor, route))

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
        for route, sender in list(_senders.items()):
            if self._route.stream and not route.stream and route.collector == self._route.collector:
                sender.hurry()  # A stream's rows wait for the root's.
        return self._sender.flush()


def _flush_all() -> None:
    for flushed in [sender.flush() for sender in list(_senders.values())]:
        if flushed.wait() and flushed.error:
            warn(str(flushed.error))


class Collector(SharedByCopies):
    """Starts a Ray actor on this node that owns the run in `output_dir`, and waits until it does.

    `actor_options` go to Ray's `options()`, and other keyword `options` to `EventStorage`.

    `flush_period` is also the handles' tick, up to 10 seconds. The writer's alerts go to the
    driver's `STEPTALLY_NOTIFY`. A collector that is still open when the driver exits is closed
    then, unless its actor is detached.

    The collector spends CPU on each delivery, and less on each row, so a longer `flush_period` lets
    it serve more actors. If its disk stalls, it holds up to 1 MiB for each of them.
    """

    def __init__(
        self,
        output_dir: str | os.PathLike[str],
        *,
        actor_options: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        self.output_dir = absolute(output_dir)
        if "on_full" in options:
            raise TypeError("a collector never drops rows; pass on_full= to its handle()")
        self._settings = HostedStorage(None, **options).settings
        if not ray.is_initialized():
            raise RuntimeError("Call ray.init() before starting a Collector.")
        self._identity = uuid.uuid4().hex
        self._is_closed = False
        self._attempt = AttemptTracker()  # The run ends as this process does, and not as the actor.
        this_node = ray.get_runtime_context().get_node_id()
        defaults = {
            "num_cpus": 0,
            # A restart must find the files, so it may not move to another node.
            "scheduling_strategy": NodeAffinitySchedulingStrategy(this_node, soft=False),
            "max_restarts": _MAX_RESTARTS,
            "max_task_retries": -1,
            "max_concurrency": _MAX_OPEN_CALLS,
        }
        actor_class = ray.remote(CollectorActor).options(**{**defaults, **(actor_options or {})})
        options["config"] = self._settings.config  # As plain data, which is sure to pickle.
        if self._settings.notify:  # The actor has the node's environment, and not the driver's.
            options["notify"] = self._settings.notify
        self._actor = actor_class.remote(self._identity, self.output_dir, options)
        try:
            self._prepare(None)
        except BaseException:
            ray.kill(self._actor)
            raise
        if (actor_options or {}).get("lifetime") != "detached":
            self._pid = os.getpid()
            atexit.register(self._close_at_exit)  # It runs before Ray's own, which is older.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, users_error: BaseException | None, trace: object) -> None:
        self._attempt.end_by(users_error)
        try:
            self.close()
        except SteptallyError as error:
            if users_error is None:
                raise
            warn(str(error))

    def __reduce__(self) -> Any:
        raise TypeError("A Collector cannot be sent to another process. Send collector.handle().")

    def handle(
        self,
        stream: str | None = None,
        *,
        max_pending_bytes: int = 16 << 20,
        on_full: OnFull = "wait",
    ) -> CollectorHandle:
        """Return a picklable handle that logs to the run, or to one of its streams."""
        if self._is_closed:
            raise self._closed_error()
        cap = check_pending_bytes(max_pending_bytes)
        route = Route(
            collector=self._identity,
            directory=str(self.output_dir),
            stream=None if stream is None else check_relative_path(stream, "the stream"),
            flush_period_s=min(self._settings.flush_period, _MAX_TICK_S),
            stall_timeout_s=self._settings.stall_timeout,
            max_pending_bytes=cap,
            max_row_bytes=min(cap, self._settings.max_pending_bytes, MAX_ROW_BYTES),
            on_full=check_choice(on_full, "on_full", "wait", "drop", "raise"),
        )
        if stream is not None and route not in _senders:
            self._prepare(stream)
        return CollectorHandle(self._actor, route)

    def close(self) -> None:
        """Wait for the rows that any process has logged so far, close the run and end the actor.

        The wait ends once those rows are 10 seconds overdue. An exception that is being handled is
        recorded as the run's ending.
        """
        if self._is_closed:
            return
        self._is_closed = True
        atexit.unregister(self._close_at_exit)
        own = [_senders.pop(route) for route in list(_senders) if route.collector == self._identity]
        try:
            flushes = [sender.flush() for sender in own]
            errors = [flushed.error for flushed in flushes if flushed.wait()]
            closing = self._actor.close.remote(self._attempt.ending(_no_exit_file).result())
            errors.append(error_of(closing.future(), str(self.output_dir)))
        finally:
            for sender in own:
                sender.end(self._closed_error())
            with suppress(Exception):  # Ray may be gone already.
                ray.kill(self._actor)
        if error := next(filter(None, errors), None):
            raise error

    def _close_at_exit(self) -> None:
        if self._pid == os.getpid() and ray.is_initialized():
            try:
                self.close()
            except Exception as error:  # Ray's own, if it was shut down and started again.
                warn(str(error))

    def _closed_error(self) -> StorageClosedError:
        return StorageClosedError(f"The collector of {self.output_dir} has been closed.")

    def _prepare(self, stream: str | None) -> None:
        """Send no rows, so that what is wrong with the directory is raised here."""
        call = self._actor.receive.remote(Delivery("", stream, 0, []))
        if error := error_of(call.future(), str(self.output_dir)):
            raise error


def _no_exit_file(attempt: str) -> int:
    """The actor has the directory, so the code of a `sys.exit` stays unknown."""
    raise FileNotFoundError
