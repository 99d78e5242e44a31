"""Work on other threads, and waiting for it under asyncio, trio or no event loop."""

import _thread
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")

Schedule = Callable[[Callable[[], object]], object]

# Set by an asyncio loop's own callback. Being on its thread is not enough: a signal handler is
# too, while the loop sleeps.
awake_loop: ContextVar[object] = ContextVar("awake_loop", default=False)


class Promise(Generic[T]):
    """A result to come. Unlike a `Future`, it has no lock, and each waiter blocks on its own.

    A Ctrl-C could leave a shared lock held, and a signal handler could wait for it forever.
    """

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._value: Any = None
        self._callbacks: dict[Callable[[], object], bool] = {}

    def settle(self, value: T | None = None, error: BaseException | None = None) -> None:
        """Give it its value or its error, and call its callbacks. Only the first call counts."""
        if not self.is_done:
            self._value, self.error, self.is_done = value, error, True
            for callback in list(self._callbacks):
                self._call_once(callback)

    def fulfil(self, call: Callable[[], T]) -> None:
        try:
            value = call()
        except BaseException as error:
            self.settle(error=error)
        else:
            self.settle(value)

    def then(self, callback: Callable[[], object]) -> None:
        """Call `callback` on the thread that settles this, or now if that is past."""
        self._callbacks[callback] = True
        if self.is_done:
            self._call_once(callback)

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block, and say whether it is done."""
        gate = _thread.allocate_lock()
        gate.acquire()
        self.then(gate.release)
        gate.acquire(timeout=-1 if timeout_s is None else min(timeout_s, _thread.TIMEOUT_MAX))
        self._callbacks.pop(gate.release, None)
        return self.is_done

    def result(self) -> T:
        if not self.is_done:
            self.wait()
        if self.error is not None:
            raise self.error
        value: T = self._value
        return value

    def _call_once(self, callback: Callable[[], object]) -> None:
        if self._callbacks.pop(callback, False):
            callback()


def done(value: T) -> Promise[T]:
    promise: Promise[T] = Promise()
    promise.settle(value)
    return promise


def start_thread(function: Callable[[], object]) -> None:
    """Start a daemon thread. Unlike `Thread.start`, this does not wait for it."""
    _thread.start_new_thread(function, ())


def in_background(call: Callable[[], T]) -> Promise[T]:
    promise: Promise[T] = Promise()
    try:
        start_thread(lambda: promise.fulfil(call))
    except RuntimeError:  # Python 3.12.0 to 3.12.2 start none once the main thread has ended.
        promise.fulfil(call)
    return promise


def asyncio_loop() -> Any:
    """Return the loop that is running in this thread, if any, without importing asyncio."""
    get_loop = getattr(sys.modules.get("asyncio.events"), "_get_running_loop", None)
    return get_loop() if get_loop else None


def running_loop() -> Schedule | None:
    """Return a thread-safe way to run a callback in this thread's event loop, if it has one."""
    schedule: Schedule | None = None
    if (trio := _running_trio()) is not None:
        schedule = trio.lowlevel.current_trio_token().run_sync_soon
    elif loop := asyncio_loop():
        schedule = loop.call_soon_threadsafe
    return schedule


def current_task() -> tuple[str, object] | None:
    """Return the name of the task that this code runs in, and the task."""
    if (loop := asyncio_loop()) and (task := sys.modules["asyncio"].current_task(loop)):
        return task.get_name(), task
    if trio := _running_trio():
        return (task := trio.lowlevel.current_task()).name, task
    return None


async def wait(promise: Promise[T]) -> T:
    """Return the promise's result. Cancelling abandons the wait, never the work."""
    await _until_done(promise)
    return promise.result()


async def wait_shielded(promise: Promise[T]) -> T:
    """Like `wait`, but a cancellation is held back until the promise is done."""
    cancelled: BaseException | None = None
    with _shield():
        while not promise.is_done:
            try:
                await _until_done(promise)
            except BaseException as error:
                asyncio = sys.modules.get("asyncio")
                if asyncio is None or not isinstance(error, asyncio.CancelledError):
                    raise
                cancelled = error  # No scope stops a native `task.cancel()`.
    if cancelled is not None:
        raise cancelled
    return promise.result()


async def _until_done(promise: Promise[Any]) -> None:
    schedule = running_loop()
    if schedule is None:
        raise RuntimeError("steptally can be awaited under asyncio or trio only")
    trio = _running_trio()
    done = (trio or sys.modules["asyncio"]).Event()
    loop = None if trio else asyncio_loop()

    def wake() -> None:
        if awake_loop.get() is loop:
            done.set()
        else:
            with suppress(RuntimeError):  # The loop has ended.
                schedule(done.set)

    promise.then(wake)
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
