"""The examples in docs/integrations, and what TensorBoard makes of a directory."""

import re

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from support import TESTS


def examples(page):
    text = (TESTS.parent / "docs" / "integrations" / page).read_text()
    found = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert found
    return found


def run_examples(page):
    for code in examples(page):
        exec(compile(code, page, "exec"), {"__name__": "__main__"})


def board(directory):
    return EventAccumulator(str(directory), purge_orphaned_data=False).Reload()


def scalars(directory, tag):
    return [(point.step, point.value) for point in board(directory).Scalars(tag)]


def hparams(directory):
    content = board(directory).PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    found = metadata.parse_session_start_info_plugin_data(content).hparams
    return {key: getattr(value, value.WhichOneof("kind")) for key, value in found.items()}
