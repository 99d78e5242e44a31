"""Takes one writer's alerts off the machine, unless another writer of the run already has."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from steptally.alerts.delivery import Courier, Origin, start
from steptally.alerts.limits import with_count
from steptally.alerts.sent import Sent, with_shared_record
from steptally.schema.alerts import INTERRUPTED, TROUBLE, Alert
from steptally.util.background import Promise, done, in_background

_RECORD_WAIT_S = 10.0
_ECHO_WAIT_S = 0.5  # For the other shards, so that the message can say how many are hit.
_ORDER_WAIT_S = 1.0


class Notifier:
    """`folder` is the one that all writers of the run share, and `writer` our name among them."""

    def __init__(
        self,
        urls: Sequence[str],
        origin: Origin,
        folder: Path,
        writer: str,
        warn: Callable[[str], None],
        *,
        is_first_on_machine: bool,
    ) -> None:
        self.sending: set[Promise[None]] = set()
        self.courier = Courier(urls, warn)
        self._origin = origin
        self._folder = folder
        self._writer = writer
        self._is_first_on_machine = is_first_on_machine
        self._last_decided = done(None)

    def prepare(self) -> None:
        """Check the URLs, and make the shared record while the disk has room. Blocks."""
        self.courier.check()
        making = in_background(partial(with_shared_record, self._folder, lambda sent: None))
        making.wait(_ORDER_WAIT_S)

    def send(self, alert: Alert, since: float) -> None:
        """Start to send an alert whose cause began at `since`."""
        earlier, self._last_decided = self._last_decided, Promise()
        decided = self._last_decided

        def work() -> None:
            admitted = self._admit(alert, since)
            earlier.wait(_ORDER_WAIT_S)
            sent = self.courier.send(self._origin, admitted) if admitted else []
            decided.settle()
            for each in sent:
                each.wait()

        self.sending.add(promise := start(work))
        promise.then(lambda: self.sending.discard(promise))

    def _admit(self, alert: Alert, since: float) -> Alert | None:
        asking = in_background(partial(self._ask_the_others, alert, since))
        if asking.wait(_RECORD_WAIT_S) and not asking.error:
            return asking.result()
        # The folder is out of reach. If that is the very trouble, all ranks have it.
        is_anothers = alert.kind == TROUBLE and not self._is_first_on_machine
        return None if is_anothers or alert.kind == INTERRUPTED else alert

    def _ask_the_others(self, alert: Alert, since: float) -> Alert | None:
        admit = partial(Sent.admit, alert=alert, writer=self._writer, since=since)
        if (admitted := with_shared_record(self._folder, admit)) and self._origin.shard:
            time.sleep(_ECHO_WAIT_S)
            echoes = with_shared_record(self._folder, lambda sent: sent.echoes(alert))
            return with_count(admitted, echoes, "from other shards, so far")
        return admitted
