"""Waking one task. A flush wakes several, and an `asyncio.Event` would cost twice as much."""

import asyncio


class Bell:
    """For one waiter. A ring while it is busy is lost, so it looks for work before each wait."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_awaited(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def wait(self) -> asyncio.Future[None]:
        self._waiter = asyncio.Future(loop=self._loop)
        return self._waiter

    def ring(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
