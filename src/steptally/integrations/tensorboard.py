"""A `SummaryWriter` in the place of PyTorch's or tensorboardX's. It needs neither."""

import math
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import Any, Self

from steptally.errors import SteptallyError
from steptally.integrations import _media
from steptally.integrations._copies import SharedByCopies
from steptally.integrations._lease import Lease
from steptally.integrations._lenient import Lenient, as_file_name, as_key, as_scalar
from steptally.integrations._storage import HostedStorage
from steptally.storage.values import as_text

__all__ = ["SummaryWriter"]

_UNSUPPORTED = frozenset({
    "add_audio", "add_custom_scalars", "add_custom_scalars_marginchart",
    "add_custom_scalars_multilinechart", "add_embedding", "add_graph", "add_histogram_raw",
    "add_image_with_boxes", "add_mesh", "add_onnx_graph", "add_openvino_graph", "add_pr_curve",
    "add_pr_curve_raw", "add_tensor", "add_video",
})  # fmt: skip


class SummaryWriter(SharedByCopies):
    """Writes event files and `history.json`. Other keyword `options` go to `EventStorage`.

    Arguments that only tune the original writers, such as `max_queue` and `bins`, are ignored.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        *,
        logdir: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        self._lenient = Lenient()
        if (options.pop("comet_config", None) or {}).get("disabled") is False:
            self._lenient.skip("comet_config", "steptally does not upload to Comet")
        default = f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}"
        self.log_dir = self.logdir = os.fspath(log_dir or logdir or os.path.join("runs", default))
        # No CSV: with one value a row, it would be nearly all commas.
        defaults = {"sinks": ("jsonl", "tensorboard"), "resume": purge_step}
        if 0 < flush_secs < 1:
            options.setdefault("flush_period", flush_secs)
        self._lease = Lease(self.log_dir, defaults | options, shard_if_busy=True)
        self._writes = write_to_disk
        if write_to_disk:
            self._lease.directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name not in _UNSUPPORTED:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return lambda *_, **__: self._lenient.skip(name, "steptally does not write this kind")

    def get_logdir(self) -> str:
        return self.log_dir

    def add_scalar(
        self,
        tag: str,
        scalar_value: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        *ignored: Any,
        **also_ignored: Any,
    ) -> None:
        """Log one number."""
        self._add(tag, global_step, lambda run, at: self._log(run, tag, scalar_value, at, walltime))

    def add_scalars(
        self,
        main_tag: str,
        tag_scalar_dict: Mapping[str, Any],
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log each number to the stream `<main_tag>_<tag>`, so that they share one chart."""

        def add(run: HostedStorage, step: int) -> None:
            for tag, value in tag_scalar_dict.items():
                stream = _stream(run, f"{main_tag}_{tag}".replace("/", "_"), step)
                self._log(stream, main_tag, value, step, walltime)

        self._add(main_tag, global_step, add)

    def add_histogram(
        self,
        tag: str,
        values: Any,
        global_step: int | None = None,
        bins: Any = None,
        walltime: float | None = None,
        max_bins: int | None = None,
    ) -> None:
        """Log the distribution of `values`."""
        self._add(tag, global_step, lambda run, at: run.put_histogram(as_key(tag), values, at))

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image: uint8, or else from 0 to 1."""
        self._add(
            tag,
            global_step,
            lambda run, at: _media.put_image(run, tag, img_tensor, dataformats, at),
        )

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch of images as a grid."""
        if isinstance(img_tensor, list) and "N" not in dataformats.upper():
            dataformats = "N" + dataformats  # tensorboardX names the axes of one image here.
        self.add_image(tag, img_tensor, global_step, walltime, dataformats)

    def add_figure(
        self,
        tag: str,
        figure: Any,
        global_step: int | None = None,
        close: bool = True,
        walltime: float | None = None,
    ) -> None:
        """Log a matplotlib figure as an image."""
        self._add(tag, global_step, lambda run, at: _media.put_figure(run, tag, figure, close, at))

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log text, which TensorBoard shows as Markdown."""
        text = as_text(text_string)
        self._add(tag, global_step, lambda run, at: run.put_text(as_key(tag), text, at))

    def add_hparams(
        self,
        hparam_dict: Mapping[str, Any],
        metric_dict: Mapping[str, Any],
        hparam_domain_discrete: Any = None,
        run_name: str | None = None,
        global_step: int | None = None,
        *,
        name: str | None = None,
    ) -> None:
        """Add a line to TensorBoard's hparams table, from a stream named `run_name` or `name`."""
        if isinstance(hparam_domain_discrete, str):  # tensorboardX's order: name, global_step.
            name = hparam_domain_discrete
            if not isinstance(run_name, str | None):
                run_name, global_step = None, run_name

        def add(run: HostedStorage, step: int) -> None:
            stream = _stream(run, run_name or name or str(time.time()), step)
            _media.put_hparams(stream, hparam_dict)
            self._lenient.log(stream, {k: as_scalar(v) for k, v in metric_dict.items()}, step)

        self._add("hparams", global_step, add)

    def flush(self) -> None:
        """Wait until everything logged so far is in the files."""
        self._lease.flush()

    def close(self) -> None:
        """Write everything and release the directory. Logging again opens it again."""
        self._lease.close()

    def _add(self, tag: str, step: Any, action: Callable[[HostedStorage, int], None]) -> None:
        def add(run: HostedStorage) -> None:
            with self._lenient.skipping(tag):
                action(run, 0 if step is None else self._lenient.step(step, run))

        if self._writes:
            self._lease.use(add)

    def _log(
        self, storage: HostedStorage, tag: str, value: Any, step: int, walltime: float | None
    ) -> None:
        row = {tag: as_scalar(value)}
        if walltime is not None:
            try:
                if math.isfinite(walltime):
                    return storage.log_at(float(walltime), row, step)
            except SteptallyError:
                raise
            except Exception:
                pass  # The row is then logged at the present time.
        return self._lenient.log(storage, row, step)


def _stream(run: HostedStorage, name: str, step: int) -> HostedStorage:
    run.iter = step  # `purge_step` rewinds a stream by the root's step.
    try:
        return run.stream(name)
    except (TypeError, ValueError):
        return run.stream(as_file_name(f"{name}/"))
