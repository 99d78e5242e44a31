"""The layer below a `SummaryWriter`, which takes TensorBoard's protobuf messages.

Scripts reach for it as `writer.file_writer`, and PyTorch's own methods build the rare kinds on it.
"""

import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from steptally.formats.events import proto
from steptally.integrations import _media
from steptally.integrations._lease import Lease
from steptally.integrations._lenient import as_key
from steptally.storage.hosted import HostedStorage

_GRAPH_FIELD, _RUN_METADATA_FIELD = 4, 8
_PROJECTOR = "projector_config.pbtxt"

Action = Callable[[HostedStorage, int], None]


class FileWriter:
    """Puts protobuf messages in the run's event files.

    `add` runs an action for a tag and a step, and turns its errors into a warning.
    """

    def __init__(self, lease: Lease, add: Callable[[str, Any, Action], None]) -> None:
        self._lease = lease
        self._add = add
        self._torch_writer: Any = None

    def get_logdir(self) -> str:
        return str(self._lease.directory)

    def flush(self) -> None:
        self._lease.flush()

    def close(self) -> None:
        self._lease.close()

    def add_event(self, event: Any, step: Any = None, walltime: Any = None) -> None:
        self._put("add_event", step, walltime, event.SerializeToString)

    def add_summary(self, summary: Any, global_step: Any = None, walltime: Any = None) -> None:
        def fields() -> bytes:
            return proto.message(proto.SUMMARY_FIELD, summary.SerializeToString())

        values = getattr(summary, "value", [])
        if len(values) == 1 and values[0].HasField("image"):  # It gets a file, as our own do.
            key, content = as_key(values[0].tag), values[0].image.encoded_image_string
            when = _media.as_time(walltime)
            self._add(
                key,
                global_step,
                lambda run, at: run.put_media(key, _media.encoded(content), at, when),
            )
        else:
            self._put("add_summary", global_step, walltime, fields)

    def add_graph(self, graph_profile: Any, walltime: Any = None) -> None:
        def fields() -> bytes:
            statistics = proto.message(2, graph_profile[1].SerializeToString())
            return proto.message(_RUN_METADATA_FIELD, proto.text(1, "step1"), statistics)

        self.add_onnx_graph(graph_profile[0], walltime)
        self._put("add_graph", None, walltime, fields)

    def add_onnx_graph(self, graph: Any, walltime: Any = None) -> None:
        def fields() -> bytes:
            return proto.message(_GRAPH_FIELD, graph.SerializeToString())

        self._put("add_graph", None, walltime, fields)

    def torch_method(self, name: str) -> Callable[..., None]:
        """Return that method of a PyTorch writer that opens no file, and writes through this."""
        self._torch_writer = self._torch_writer or _torch_writer(name, self)
        method: Callable[..., None] = getattr(self._torch_writer, name)
        return method

    def _put(self, name: str, step: Any, walltime: Any, fields: Callable[[], bytes]) -> None:
        def put(run: HostedStorage, at: int) -> None:
            stamps = proto.double(proto.WALL_TIME_FIELD, _media.as_time(walltime) or time.time())
            stamps += b"" if step is None else proto.integer(proto.STEP_FIELD, at)
            run.put_serialized("tensorboard", fields() + stamps)  # A repeated field's last counts.

        self._add(name, step, put)


def put_embedding(run: HostedStorage, step: int, *arguments: Any) -> None:
    """PyTorch makes the files and their entry in the projector's list. The storage takes both."""
    with tempfile.TemporaryDirectory() as made:
        writer = _torch_writer("add_embedding", SimpleNamespace(get_logdir=lambda: made))
        writer.add_embedding(*arguments)
        name = next(Path(made).rglob("tensors.tsv")).parent.relative_to(made).as_posix()
        is_listed = run.output_dir and (run.output_dir / name).exists()
        run.save_file(name, partial(shutil.copytree, Path(made, name)), step)
        if not is_listed:
            run.append_file(_PROJECTOR, Path(made, _PROJECTOR).read_bytes(), step)


def _torch_writer(needed_by: str, file_writer: object) -> Any:
    """Return a PyTorch writer that opens no event file."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError(f"{needed_by} needs torch and tensorboard ({error})") from error
    writer = object.__new__(SummaryWriter)
    writer.file_writer, writer.all_writers = file_writer, {}
    return writer
