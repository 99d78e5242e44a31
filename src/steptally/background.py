"""Work on other threads, and waiting for it under asyncio, trio or no event loop."""

import _thread
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

T = TypeVar("T")

Schedule = Callable[[Callable[[], object]], object]


def done(result: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(result)
    return future


def fulfil(future: Future[T], call: Callable[[], T]) -> None:
    try:
        result = call()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def in_background(call: Callable[[], T]) -> Future[T]:
    """Run `call` on a new daemon thread. Unlike `Thread.start`, this does not wait for it."""
    future: Future[T] = Future()
    _thread.start_new_thread(fulfil, (future, call))
    return future


def running_loop() -> Schedule | None:
    """Return a thread-safe way to run a callback in this thread's event loop, if it has one."""
    schedule: Schedule | None = None
    if (trio := _running_trio()) is not None:
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    elif (asyncio := sys.modules.get("asyncio")) and (loop := asyncio._get_running_loop()):
        schedule = loop.call_soon_threadsafe
    return schedule


async def wait(future: Future[T]) -> T:
    """Return the future's result. Cancelling abandons the wait, never the work."""
    await _until_done(future)
    return future.result()


async def wait_shielded(future: Future[T]) -> T:
    """Like `wait`, but a cancellation is held back until the future is done."""
    cancelled: BaseException | None = None
    with _shield():
        while not future.done():
            try:
                await _until_done(future)
            except BaseException as error:
                asyncio = sys.modules.get("asyncio")
                if asyncio is None or not isinstance(error, asyncio.CancelledError):
                    raise
                cancelled = error  # No scope stops a native `task.cancel()`.
    if cancelled is not None:
        raise cancelled
    return future.result()


async def _until_done(future: Future[Any]) -> None:
    schedule = running_loop()
    if schedule is None:
        raise RuntimeError("steptally can be awaited under asyncio or trio only")
    done = (_running_trio() or sys.modules["asyncio"]).Event()

    def wake(_: Future[Any]) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            schedule(done.set)

    future.add_done_callback(wake)
    await done.wait()


def _running_trio() -> Any:
    if trio := sys.modules.get("trio"):
        with suppress(RuntimeError, AttributeError):
            trio.lowlevel.current_task()
            return trio
    return None


def _shield() -> AbstractContextManager[Any]:
    # anyio is asked only if its asyncio half is loaded: an import would block the loop.
    library = _running_trio() or (
        sys.modules["anyio"] if "anyio._backends._asyncio" in sys.modules else None
    )
    return library.CancelScope(shield=True) if library else nullcontext()
