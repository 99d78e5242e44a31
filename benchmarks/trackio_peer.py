"""trackio as a peer: offline, with no dashboard, and its database in the trial's directory."""

import os
from contextlib import redirect_stdout
from importlib.util import find_spec

from benchmarks.contenders import Contender
from benchmarks.workloads import Row

IS_INSTALLED = find_spec("trackio") is not None

_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "TRACKIO_HANDLE_SIGTERM": "0",
    "TRACKIO_STORAGE_MODE": "sqlite",
    "TRACKIO_SQLITE_SYNCHRONOUS": "OFF",  # No other contender is timed doing an fsync.
}


class Trackio(Contender):
    name = "trackio"
    formats = ("sqlite",)

    async def open(self) -> None:
        for name in [name for name in os.environ if name.startswith("TRACKIO_")]:
            del os.environ[name]  # One could name a Space, a server or a webhook.
        os.environ.update(_SETTINGS, TRACKIO_DIR=str(self.directory))
        import trackio

        # It reads its directory only once, at the import.
        for module in (trackio, trackio.utils, trackio.sqlite_storage):
            module.TRACKIO_DIR = self.directory
        extras = dict.fromkeys(("embed", "auto_log_cpu", "auto_log_gpu", "capture_console"), False)
        with redirect_stdout(None):
            self.run = trackio.init("trackio", name="run", **extras)
        self._finish = trackio.finish

    def log(self, row: Row) -> None:
        self.run.log(row)

    async def flush(self) -> None:
        # It has no public flush. This is what its thread does every half second.
        with self.run._client_lock:
            self.run._flush_queues_inline()

    async def close(self) -> None:
        with redirect_stdout(None):
            self._finish()
