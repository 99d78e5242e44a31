"""A `SummaryWriter` in the place of PyTorch's or tensorboardX's.

Only graphs, embeddings, meshes, PR curves, custom scalars and boxes need PyTorch.
"""

import os
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from steptally.errors import SteptallyError, StorageClosedError
from steptally.integrations import _media
from steptally.integrations._file_writer import Action, FileWriter, put_embedding
from steptally.integrations._hosts import SharedByCopies
from steptally.integrations._lease import Lease, absolute
from steptally.integrations._lenient import Lenient, as_config, as_key, as_scalar
from steptally.schema.wandb_record import run_of
from steptally.storage.hosted import (
    HostedStorage,
    Recipe,
    as_file_name,
    as_text,
    element_count,
    recipes,
)

__all__ = ["SummaryWriter"]


def _by_torch(name: str) -> Callable[..., None]:
    def method(self: "SummaryWriter", /, *args: Any, **kwargs: Any) -> None:
        def build(*_: object) -> None:
            self.file_writer.torch_method(name)(*args, **kwargs)

        tag = kwargs.get("tag", args[0] if args else None)
        self._add(tag if isinstance(tag, str) else name, None, build)

    method.__name__, method.__doc__ = name, f"PyTorch's `{name}`, which needs PyTorch."
    return method


class SummaryWriter(SharedByCopies):
    """Writes event files and `history.json`. Other keyword `options` go to `EventStorage`.

    Arguments that only tune the original writers, such as `max_queue`, are ignored.

    Rows are written within a second, or within `flush_secs` if that is less. `purge_step` rewinds
    the run when the writer is made, unless another process is writing it just then. The writers of
    one process can share a directory, and another process gets the shard `process<pid>`.

    A tag that is unfit for a path, such as `/input`, stays as it is, and only its folder gets
    another name. An array past a row's limit of 128 MiB is binned or encoded in the call.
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
        options = defaults | options | ({} if write_to_disk else {"resume": None})
        self._lease = Lease(run_of(absolute(self.log_dir)), options, shard_if_busy=True)
        self.file_writer = FileWriter(self._lease, self._add)
        self._log_row: Callable[[dict[str, Any], Any], None] | None = None  # The storage's `log`.
        self._writes = write_to_disk
        if write_to_disk:
            self._lease.directory.mkdir(parents=True, exist_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_log_row": None}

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
        if type(scalar_value) is not float and type(scalar_value) is not int:
            if not _is_number(scalar_value):
                return self._add_scalar(tag, scalar_value, global_step, walltime)
            scalar_value = as_scalar(scalar_value)
        if walltime is None and self._log_row:
            try:
                return self._log_row({tag: scalar_value}, global_step or 0)
            except Exception as error:  # The general way opens the run again, or mends the value.
                if isinstance(error, SteptallyError) and not isinstance(error, StorageClosedError):
                    raise
        return self._add_scalar(tag, scalar_value, global_step, walltime)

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
                with self._lenient.skipping(name := f"{as_text(main_tag).replace('/', '_')}_{tag}"):
                    self._log(_stream(run, name, step), main_tag, value, step, walltime)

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
        """Log the distribution of `values`. `bins` is PyTorch's, but 30 by default."""
        self._put(tag, global_step, walltime, _histogram, values, bins, max_bins)

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Any,
        bucket_counts: Any,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log a histogram that is binned already. A limit is the upper edge of its bucket."""
        totals = min, max, num, sum, sum_squares
        self._put(tag, global_step, walltime, _raw_histogram, bucket_counts, bucket_limits, totals)

    def add_image(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "CHW",
    ) -> None:
        """Log an image: uint8, or else from 0 to 1."""
        self._put(tag, global_step, walltime, _media.image, img_tensor, dataformats)

    def add_images(
        self,
        tag: str,
        img_tensor: Any,
        global_step: int | None = None,
        walltime: float | None = None,
        dataformats: str = "NCHW",
    ) -> None:
        """Log a batch of images as a grid."""
        if isinstance(img_tensor, list) and "N" not in as_text(dataformats).upper():
            dataformats = f"N{dataformats}"  # tensorboardX names the axes of one image here.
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
        self._put(tag, global_step, walltime, _media.figure, figure, close)

    def add_video(
        self,
        tag: str,
        vid_tensor: Any,
        global_step: int | None = None,
        fps: float = 4,
        walltime: float | None = None,
        dataformats: str = "NTCHW",
    ) -> None:
        """Log a batch of videos, side by side. It needs Pillow."""
        self._put(tag, global_step, walltime, _media.video, vid_tensor, dataformats, fps)

    def add_audio(
        self,
        tag: str,
        snd_tensor: Any,
        global_step: int | None = None,
        sample_rate: int = 44100,
        walltime: float | None = None,
    ) -> None:
        """Log mono or stereo sound, from -1 to 1."""
        self._put(tag, global_step, walltime, _audio, snd_tensor, sample_rate)

    def add_tensor(
        self, tag: str, tensor: Any, global_step: int | None = None, walltime: float | None = None
    ) -> None:
        """Log a whole array."""
        self._put(tag, global_step, walltime, recipes.tensor, tensor)

    def add_text(
        self,
        tag: str,
        text_string: str,
        global_step: int | None = None,
        walltime: float | None = None,
    ) -> None:
        """Log text, which TensorBoard shows as Markdown.

        As in PyTorch, TensorBoard's tag ends in `/text_summary`, unless event files are the only
        sinks. The key in `history.json` is `tag` itself.
        """

        def add(run: HostedStorage, step: int) -> None:
            recipe = _media.text(run, key := as_key(tag), text_string)
            run.put_media(key, recipe, step, _media.as_time(walltime))

        self._add(tag, global_step, add)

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
        """Add a line to TensorBoard's hparams table, from a stream named `run_name` or `name`.

        The name defaults to the time, and "." means the run itself. The hyperparameters are that
        stream's config, and update the run's. `hparam_domain_discrete` is ignored.
        """
        if isinstance(hparam_domain_discrete, str):  # tensorboardX's order: name, global_step.
            name = hparam_domain_discrete
            if not isinstance(run_name, str | None):
                run_name, global_step = None, run_name

        def add(run: HostedStorage, step: int) -> None:
            stream = _stream(run, as_text(run_name or name or time.time()), step)
            with self._lenient.skipping("hparam_dict"):
                _media.put_hparams(stream, config := as_config(hparam_dict))
                run.update_config(config)
                if stream is not run:
                    _media.put_hparams_file(stream, config, step)
            self._lenient.log(stream, {k: as_scalar(v) for k, v in metric_dict.items()}, step)

        self._add("hparams", global_step, add)

    def add_embedding(
        self,
        mat: Any,
        metadata: Any = None,
        label_img: Any = None,
        global_step: int | None = None,
        tag: str = "default",
        metadata_header: Any = None,
    ) -> None:
        """PyTorch's `add_embedding`, which needs PyTorch.

        The files are written in the call. A rewind takes them, and their entry in the projector's
        list.
        """

        def add(run: HostedStorage, step: int) -> None:
            put_embedding(run, step, mat, metadata, label_img, step, tag, metadata_header)

        self._add(tag, global_step, add)

    add_custom_scalars = _by_torch("add_custom_scalars")
    add_custom_scalars_marginchart = _by_torch("add_custom_scalars_marginchart")
    add_custom_scalars_multilinechart = _by_torch("add_custom_scalars_multilinechart")
    add_graph = _by_torch("add_graph")
    add_image_with_boxes = _by_torch("add_image_with_boxes")
    add_mesh = _by_torch("add_mesh")
    add_onnx_graph = _by_torch("add_onnx_graph")
    add_pr_curve = _by_torch("add_pr_curve")
    add_pr_curve_raw = _by_torch("add_pr_curve_raw")

    def add_openvino_graph(self, *ignored: Any, **also_ignored: Any) -> None:
        """Only tensorboardX can write this."""
        self._lenient.skip("add_openvino_graph", "steptally does not write this kind")

    def flush(self) -> None:
        """Wait until everything logged so far is in the files."""
        self._lease.flush()

    def close(self) -> None:
        """Write everything and release the directory. Logging again opens it again."""
        self._lease.close()

    def _get_file_writer(self) -> FileWriter:
        """Private in PyTorch too, but subclasses call it."""
        return self.file_writer

    def _add_scalar(self, tag: str, value: Any, step: Any, walltime: Any) -> None:
        """Apart from `add_scalar`, whose every call would pay for this closure's cells."""

        def add(run: HostedStorage, at: int) -> None:
            self._log_row = run.log
            self._log(run, tag, value, at, walltime)

        self._add(tag, step, add)

    def _put(
        self, tag: str, step: Any, walltime: Any, make: Callable[..., Recipe], *arguments: Any
    ) -> None:
        def add(run: HostedStorage, at: int) -> None:
            run.put_media(key := as_key(tag), make(key, *arguments), at, _media.as_time(walltime))

        self._add(tag, step, add)

    def _add(self, tag: str, step: Any, action: Action) -> None:
        """The wandb layer's `sync_tensorboard` wraps this."""

        def add(run: HostedStorage) -> None:
            with self._lenient.skipping(tag):
                action(run, 0 if step is None else self._lenient.step(step, run))

        if self._writes:
            self._lease.use(add)

    def _log(
        self, storage: HostedStorage, tag: str, value: Any, step: int, walltime: float | None
    ) -> None:
        when = _media.as_time(walltime)
        write = None if when is None else partial(storage.log_at, when)
        self._lenient.log(storage, {tag: as_scalar(value)}, step, write=write)
        if not _is_number(value):
            name = as_key(tag)[:100]
            said = "is not one number, so TensorBoard leaves it out. This is said once."
            self._lenient.warn_once(name, f"{name!r} {said}")


def _is_number(value: Any) -> bool:
    """TensorBoard also shows the numbers in a mapping."""
    try:
        if hasattr(value, "shape"):
            return not value.shape or element_count(value) == 1
    except Exception:  # Probing a value runs its own code, which may raise anything.
        return False
    return isinstance(value, int | float | Mapping)


def _histogram(key: str, values: Any, bins: Any, max_bins: Any) -> Recipe:
    if isinstance(bins, str) and bins != "tensorflow":
        import numpy as np

        values = recipes.check_array(key, values)
        bins = np.histogram_bin_edges(values[np.isfinite(values)].astype(float), bins)
    bins = 30 if bins is None else bins
    return recipes.histogram(key, values, bins, max(int(max_bins), 1) if max_bins else None)


def _raw_histogram(key: str, counts: Any, limits: Any, totals: Any) -> Recipe:
    limits = recipes.check_array(key, limits).tolist()
    return _media.binned(key, counts, [min([float(totals[0]), *limits[:1]]), *limits], totals)


def _audio(key: str, samples: Any, sample_rate: Any) -> Recipe:
    array = recipes.check_array(key, samples).squeeze()
    array = array if array.dtype.kind == "f" or array.dtype == "int16" else array.astype("f4")
    return recipes.audio(key, array if array.ndim else array[None], sample_rate)


def _stream(run: HostedStorage, name: str, step: int) -> HostedStorage:
    """As in PyTorch, `name` is a path from the run's directory. But it cannot lead out of it."""
    run.iter = step  # `purge_step` rewinds a stream by the root's step.
    with suppress(ValueError):
        path = os.path.relpath(os.path.join(run.output_dir or "", name), run.output_dir)
        return run if path == "." else run.stream(path.replace(os.sep, "/"))
    return run.stream(as_file_name(f"{name}/"))
