"""The names and limits of a run directory, shared by writing and reading."""

import re
from typing import Any, Literal

FORMAT_VERSION = 2  # The newest. A run has the oldest that its files allow.

PRIVATE_DIR = ".steptally"
MANIFEST = f"{PRIVATE_DIR}/run.json"
ATTEMPTS = f"{PRIVATE_DIR}/attempts.jsonl"
PULSE = f"{PRIVATE_DIR}/pulse"
REWOUND = f"{PRIVATE_DIR}/rewound"
REWINDING = f"{PRIVATE_DIR}/rewinding"
ALERTS = f"{PRIVATE_DIR}/alerts.jsonl"
# In the folder that a run's shards share. Deleting it can only cost a second message.
SENT = f"{PRIVATE_DIR}/sent.json"
EXIT_CODE = PRIVATE_DIR + "/exit.{}"  # With an attempt's id.
CTRL_C_CODE = 130  # The exit code by which a program says that it was interrupted.
CONFIG = "config.json"
HEALTH_STREAM = "_health"
TRACE_STREAM = "_trace"
ALERTS_STREAM = "_alerts"
SUMMARY_STREAM = f"{PRIVATE_DIR}-summary"
CONFIG_STREAM = f"{PRIVATE_DIR}-config"
JOURNAL_STREAM = f"{PRIVATE_DIR}-journal"
HIDDEN_STREAMS = (SUMMARY_STREAM, CONFIG_STREAM, JOURNAL_STREAM)  # Readers do not list them.
INTERNAL_STREAMS = frozenset({HEALTH_STREAM, TRACE_STREAM, ALERTS_STREAM, *HIDDEN_STREAMS})
MEDIA_FILE_NAME = re.compile(rb"step_-?\d+_[0-9a-f]{8}\.(?:png|jpg|gif|wav|npy)")

# For each sink that can be asked for by name: its file, or the name of its family of files.
BUILT_IN_SINKS = {
    "jsonl": "history.json",
    "jsonl.zst": "history.json.zst",
    "csv": "progress.csv",
    "tensorboard": "tensorboard",
    "mindspore": "mindspore",
}
CHANGES_FILE = BUILT_IN_SINKS["jsonl"]  # In each of the hidden streams.

STEP = "iter"
TIME = "_time"
ROOT_STEP = "_root_iter"
NONFINITE = "_nonfinite"
EXTRA = "_extra"
RESERVED_KEYS = frozenset({STEP, TIME, ROOT_STEP, NONFINITE, EXTRA})

MAX_ROW_BYTES = 128 << 20
MAX_NESTING = 64
MAX_KEY_LENGTH = 1024
MAX_COLUMNS = 2048
MAX_STEP = 2**63 - 1  # Exclusive, so that the step after any step is still an int64.
MAX_STREAMS = 4096  # The root included.
MAX_SINKS = 16

Row = dict[str, Any]
Kind = Literal["run", "shard", "stream"]
