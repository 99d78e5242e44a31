"""A `logging` handler that keeps a program's log records beside its metrics, without secrets."""

import logging

from steptally.errors import StorageClosedError
from steptally.integrations._hosts import SharedByCopies
from steptally.integrations._lenient import Lenient
from steptally.schema.layout import MAX_ROW_BYTES
from steptally.storage.hosted import EventStorage, Tolerant
from steptally.util.masking import mask_message

__all__ = ["SteptallyHandler"]

_STANDARD_ATTRIBUTES = frozenset({*vars(logging.makeLogRecord({})), "message", "asctime"})


class SteptallyHandler(SharedByCopies, logging.Handler):
    """Logs each record as a row of a JSON lines stream of `storage`, which must be open.

    A row has `level`, `logger`, the formatter's `message`, and `extra` with unknown objects as
    text. Secrets are masked in the row only, so other handlers get the record unchanged. Records
    that come after the storage's close are skipped, with one warning.
    """

    def __init__(
        self, storage: EventStorage, level: int | str = logging.NOTSET, *, stream: str = "logs"
    ) -> None:
        if not isinstance(storage, EventStorage):
            raise TypeError(f"storage must be an open EventStorage, not {type(storage).__name__}")
        self._stream = storage.stream(stream, sinks=["jsonl"])
        self._lenient = Lenient(warns_of_text=False)
        super().__init__(level)

    def handle(self, record: logging.LogRecord) -> bool:
        # No lock: a storage needs none, and a thread that waits for room in the queue would
        # hold it against the thread whose warning, once captured, comes through here.
        verdict: object = self.filter(record)
        if verdict:
            self.emit(verdict if isinstance(verdict, logging.LogRecord) else record)
        return bool(verdict)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            row: dict[str, object] = {
                "level": record.levelname,
                "logger": record.name,
                "message": mask_message(self.format(record)),
            }
            if extra := {k: v for k, v in vars(record).items() if k not in _STANDARD_ATTRIBUTES}:
                with self._lenient.skipping("extra"):
                    row["extra"] = mask_message(_Extra(MAX_ROW_BYTES).take(extra, "extra"))
            self._lenient.log(self._stream, row, None)
        except StorageClosedError:
            self._lenient.warn_once(
                "\0closed",
                f"{self._stream.output_dir} is not open in this process, so log records no "
                "longer go there. Remove its SteptallyHandler before closing the storage.",
            )
        except Exception:
            self.handleError(record)


class _Extra(Tolerant):
    """Makes plain data of `extra`, so that the text of its objects can be masked too."""

    def name(self, key: object) -> str:
        name: str = mask_message(super().name(key))
        return name
