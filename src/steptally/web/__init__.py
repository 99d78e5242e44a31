"""The viewer and the report: one page, which a server answers or which carries its answers."""

from importlib.util import find_spec
from pathlib import Path

PAGE = Path(__file__).parent / "static"


def plotly_script() -> Path:
    """Return the plotly.js in its makers' wheel. Raise ImportError without the extra `view`."""
    specs = [find_spec(name) for name in ("plotly", "starlette", "uvicorn")]
    if not (all(specs) and specs[0] and specs[0].origin):
        raise ImportError('the viewer needs the extra "view": pip install ".[view]" in a clone.')
    return Path(specs[0].origin).parent / "package_data/plotly.min.js"
