"""Every error names the path or key, says what became of the data, and says what to do."""


class SteptallyError(Exception):
    """Base of steptally's errors. A bad argument or value is a plain TypeError or ValueError."""


class StorageBusyError(SteptallyError):
    """Another live storage writes to this directory."""


class StorageClosedError(SteptallyError):
    """The storage is not open in this process."""


class NoStorageError(SteptallyError):
    """`get_event_storage()` found no storage, or several."""


class QueueFullError(SteptallyError):
    """The backlog has reached `max_pending_bytes`, and the row was not accepted."""


class WriteError(SteptallyError):
    """The run directory cannot be written at present."""


class MirrorError(WriteError):
    """The bucket cannot be used at present. The run directory is not affected."""


class ReadError(SteptallyError):
    """A file cannot be read without guessing."""


class SteptallyWarning(UserWarning):
    """Something needs attention, and the work goes on."""


class ResumeError(ValueError):
    """The open does not say how to go on from the rows that are there."""
