"""The examples in docs/integrations, and what TensorBoard and the command make of a directory."""

import json
import re
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from steptally import open_run

from support import TESTS


def examples(page):
    text = (TESTS.parent / "docs" / "integrations" / page).read_text()
    found = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


def run_examples(page):
    for code in examples(page):
        exec(compile(code, page, "exec"), {"__name__": "__main__"})


def rows_of(run):
    """A wandb run's rows as readers give them, without their times."""
    return [{k: v for k, v in row.items() if k != "_time"} for row in open_run(run).rows()]


def board(directory):
    return EventAccumulator(str(directory), purge_orphaned_data=False).Reload()


def scalars(directory, tag):
    return [(point.step, point.value) for point in board(directory).Scalars(tag)]


def hparams(directory):
    content = board(directory).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in found.items()}


def shown(path):
    """What `ls` counts, `plot` draws and `compare` compares, unasked and without a warning."""

    def command(*arguments):
        line = [sys.executable, "-m", "steptally", *arguments, str(path)]
        done = subprocess.run(line, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        return done.stdout

    counts = {}
    for run in json.loads(command("ls", "--json")):
        for entry in run["keys"]:
            label = ":".join(filter(None, (entry["stream"], entry["key"])))
            counts.setdefault(label, []).append(entry["count"])
    panels = [line for line in command("plot").splitlines() if line in counts]
    return counts, panels, json.loads(command("compare", "--json"))
