"""Images, figures and hyperparameters as TensorBoard's writers take them."""

import time
from collections.abc import Mapping
from typing import Any

from steptally import proto
from steptally.integrations._lenient import as_config, as_file_name, as_key
from steptally.integrations._storage import HostedStorage
from steptally.proto import SUMMARY_FIELD, WALL_TIME_FIELD
from steptally.sinks.tensorboard import _hparams
from steptally.storage.values import as_numpy

_GRID_COLUMNS = 8


def put_image(storage: HostedStorage, tag: object, image: Any, axes: str, step: int) -> None:
    """`axes` names each dimension by N, C, H or W. A batch becomes a grid."""
    import numpy as np

    array, axes = as_numpy(image), axes.upper()
    if len(axes) != array.ndim or not {"H", "W"} <= set(axes) <= set("NCHW"):
        raise ValueError(f"shape {array.shape} is not an image in {axes} layout")
    missing = [axis for axis in "NC" if axis not in axes]
    array = array.reshape(array.shape + (1,) * len(missing))
    batch = array.transpose([[*axes, *missing].index(axis) for axis in "NHWC"])
    if batch.dtype != np.uint8:
        batch = batch.astype(np.float32, copy=False)
    pixels = batch[0] if len(batch) == 1 else _grid(batch)
    key = as_key(tag)
    try:
        storage.put_image(key, pixels, step, layout="HWC")
    except ValueError:
        # The key names the folder of the PNG files, which a tag need not be fit for.
        storage.put_image(as_file_name(f"{key}/"), pixels, step, layout="HWC")


def put_figure(storage: HostedStorage, tag: object, figure: Any, close: bool, step: int) -> None:
    """Draw a matplotlib figure, or a list of them."""
    import numpy as np
    from matplotlib import pyplot
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas_class: Any = FigureCanvasAgg
    drawn = []
    for each in figure if isinstance(figure, list) else [figure]:
        canvas = canvas_class(each)
        canvas.draw()
        drawn.append(np.array(canvas.buffer_rgba())[:, :, :3])
        if close:
            pyplot.close(each)
    put_image(storage, tag, np.stack(drawn), "NHWC", step)


def put_hparams(storage: HostedStorage, hparams: Mapping[str, Any]) -> None:
    """Fill this run's line in TensorBoard's hparams table, if it has event files."""
    if hparams and "tensorboard" in storage.sink_names:
        summary = proto.message(SUMMARY_FIELD, _hparams(as_config(hparams)))
        storage.put_serialized("tensorboard", proto.double(WALL_TIME_FIELD, time.time()) + summary)


def _grid(batch: Any) -> Any:
    import numpy as np

    count, height, width, channels = batch.shape
    columns = min(count, _GRID_COLUMNS)
    cells = np.pad(batch, [(0, -count % columns), (0, 0), (0, 0), (0, 0)])
    lines = cells.reshape(-1, columns, height, width, channels).swapaxes(1, 2)
    return lines.reshape(-1, columns * width, channels)
