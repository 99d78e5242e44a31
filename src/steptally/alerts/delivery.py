"""Words an alert, and sends it through apprise, on threads that nothing else waits for.

A URL is a secret, so it is named only by its place in the list. Logged text stays text.
"""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from typing import Any, NamedTuple

from steptally.schema.alerts import FAILED, Alert
from steptally.util.background import Promise, done, in_background

RETRY_FOR_S = 600.0
NEEDS_APPRISE = (
    'Notifications need the extra "notify": pip install ".[notify]" in a steptally clone.'
)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0
_ANSWER_WAIT_S = 30.0  # A slow endpoint may have the message already, and would get it again.
_ORDER_WAIT_S = 2.0
_APPRISE_TYPES = {"info": "info", "warning": "warning", "error": "failure"}
# What begins a mention, a link or a tag in some chat service. A zero-width space disarms it.
_MARKUP = re.compile(r"[@<](?=\S)|!(?=\w)|\](?=\()")

_unfinished: set[Promise[None]] = set()


class Origin(NamedTuple):
    """Where an alert comes from."""

    run: str
    shard: str | None = None
    host: str | None = None

    def line(self, alert: Alert) -> str:
        """Word it for stderr, where Python prints a failure's traceback itself."""
        text = alert.text.partition("\n")[0] if alert.kind == FAILED else alert.text
        summary = ": ".join(filter(None, (alert.title, text)))
        line = f"steptally: {alert.level}: {self._place(alert)}: {summary}"
        return _printable(line).replace("\n", "\n  ") + "\n"

    def message(self, alert: Alert) -> tuple[str, str]:
        """Return the title and the body of a notification."""
        title = f"{'/'.join(PurePath(self.run).parts[-2:])}: {alert.title}".replace("\n", " ")
        place = self._place(alert) + (f", on {self.host}" if self.host else "")
        return _harmless(title), _harmless(f"{place}\n{alert.text}".rstrip())

    def _place(self, alert: Alert) -> str:
        shard = f" ({self.shard})" if self.shard else ""
        return f"{self.run}{shard}" + ("" if alert.step is None else f", step {alert.step:,}")


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _harmless(text: str) -> str:
    return _MARKUP.sub("\\g<0>\u200b", _printable(text))


class Courier:
    """Sends messages to some URLs, each with its own retries. Any thread may call it."""

    def __init__(self, urls: Sequence[str], warn: Callable[[str], None]) -> None:
        self._urls = urls
        self._warn = warn
        self._first_tries = [done(None) for _ in urls]  # Of each URL's latest message.
        self._failing: set[int] = set()

    def check(self) -> None:
        """Raise ImportError or ValueError unless every URL can be used. It sends nothing."""
        try:
            from apprise.logger import quiet_logs
        except ImportError as error:
            raise ImportError(f"{NEEDS_APPRISE} ({error})") from None
        with quiet_logs():  # Its complaints quote the URL.
            for index, url in enumerate(self._urls):
                if _service(url) is None:
                    raise ValueError(
                        f"{self._name(index)} is not one that apprise can use. It is not shown, "
                        "since it may be a secret; `apprise --details` lists the forms."
                    )

    def send(self, origin: Origin, alert: Alert) -> list[Promise[None]]:
        """Start to send it. Each promise is done once one URL has it, or has been given up."""
        sending = []
        for index, earlier in enumerate(self._first_tries):
            tried = self._first_tries[index] = Promise()
            sending.append(start(partial(self._deliver, index, origin, alert, earlier, tried)))
        return sending

    def warn_of_unanswered(self) -> None:
        """Say which URLs are still silent, while there is someone to hear it."""
        for index, tried in enumerate(self._first_tries):
            if not tried.is_done:
                self._warn_once(index)

    def _deliver(
        self, index: int, origin: Origin, alert: Alert, earlier: Promise[None], tried: Promise[None]
    ) -> None:
        earlier.wait(_ORDER_WAIT_S)
        deadline, delay_s = time.monotonic() + RETRY_FOR_S, _FIRST_RETRY_S
        while not _try_to_send(self._urls[index], *origin.message(alert), alert.level):
            tried.settle()
            self._warn_once(index)
            if time.monotonic() + delay_s > deadline:
                return
            time.sleep(delay_s)
            delay_s = min(2 * delay_s, _LAST_RETRY_S)
        tried.settle()

    def _warn_once(self, index: int) -> None:
        if index not in self._failing:
            self._failing.add(index)
            self._warn(
                f"{self._name(index)} has not taken an alert. It is retried in the background."
            )

    def _name(self, index: int) -> str:
        count = len(self._urls)
        return "The notification URL" if count == 1 else f"Notification URL {index + 1} of {count}"


def _service(url: str) -> Any:
    import apprise

    with suppress(Exception):  # Any of its plugins may raise anything, with the URL in it.
        # With no time limit of its own, it needs no thread pool, which refuses work at exit.
        asset = apprise.AppriseAsset(service_timeout=0, async_mode=False)
        if (service := apprise.Apprise.instantiate(url, asset)) is not None and "rto=" not in url:
            service.socket_read_timeout = _ANSWER_WAIT_S
        return service
    return None


def _try_to_send(url: str, title: str, body: str, level: str) -> bool:
    with suppress(Exception):
        import apprise
        from apprise.logger import quiet_logs

        with quiet_logs():
            sender = apprise.Apprise(service := _service(url), service.asset)
            return bool(sender.notify(body, title, _APPRISE_TYPES[level], body_format="text"))
    return False


def start(work: Callable[[], None]) -> Promise[None]:
    """Do work in the background that is worth finishing before the process ends."""
    _unfinished.add(promise := in_background(work))
    promise.then(lambda: _unfinished.discard(promise))
    return promise


def finish(timeout_s: float) -> None:
    """Block until all such work is done, or for that long."""
    deadline = time.monotonic() + timeout_s
    while (waiting := _unfinished.copy()) and (left_s := deadline - time.monotonic()) > 0:
        waiting.pop().wait(left_s)
