"""Use the installed steptally as a newcomer would: the quickstart, the README's example, a report.

Run it as `python first_use.py compiled` or `... twin`, with the Python that has steptally[view].
cibuildwheel runs it too, so it needs only the standard library.
"""

import base64
import gzip
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
COMMAND = Path(sysconfig.get_path("scripts"), "steptally")


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and "Warning" not in done.stderr, (command, done.stderr)
    return done.stdout


def blocks(page):
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.S | re.M)


def check_the_package(is_compiled):
    import steptally

    folder = Path(steptally.__file__).resolve().parent
    assert folder == Path(sysconfig.get_path("platlib"), "steptally").resolve(), folder
    assert steptally.COMPILED is is_compiled, f"steptally.COMPILED is {steptally.COMPILED}"
    assert (folder / "py.typed").exists()
    version = call(sys.executable, "-m", "steptally", "--version").strip()
    assert ("(compiled core)" if is_compiled else "(pure Python)") in version, version
    code = "import importlib.metadata as m, wandb; assert m.version('wandb') == wandb.__version__"
    call(COMMAND, "as-wandb", sys.executable, "-c", code)
    return version


def run_and_report(program):
    """Return the rows of runs/first, having seen that the report draws their loss."""
    Path("train.py").write_text(program, "utf-8")
    call(sys.executable, "train.py")
    run = Path("runs/first")
    rows = [json.loads(line) for line in (run / "history.json").read_bytes().splitlines()]
    assert len((run / "progress.csv").read_bytes().splitlines()) == 1 + len(rows)
    assert [path.read_bytes().count(b"loss") for path in run.glob("*.tfevents.*")] == [len(rows)]

    call(COMMAND, "report", "runs", "-o", "report.html")
    page = Path("report.html").read_text("utf-8")
    static = ROOT / "src/steptally/web/static"
    assert (static / "style.css").read_text("utf-8") in page and "plotly.js v" in page
    assert [path.name for path in static.glob("*.js") if f'/{path.name}": "data:' not in page] == []
    content = json.loads(gzip.decompress(base64.b64decode(re.search('"answers">(.*?)<', page)[1])))
    (curves,) = [reply for name, reply in content["answers"] if name[:3] == ["curves", "first", ""]]
    (line,) = curves["answer"]["loss"]["lines"]
    assert len(line["x"]) > len(rows) / 2 and line["x"][-1] == len(rows) - 1, line
    for step, loss in zip(line["x"], line["y"], strict=True):
        assert abs(loss / rows[int(step)]["loss"] - 1) < 1e-4, (step, loss)
    return rows


def main(core):
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["STEPTALLY_CACHE_DIR"] = f"{temporary}/cache"
        os.chdir(temporary)
        version = check_the_package({"compiled": True, "twin": False}[core])
        # Both write runs/first, so each gets a folder.
        os.chdir(tempfile.mkdtemp(dir=temporary))
        assert run_and_report("".join(blocks("docs/quickstart.md")))
        os.chdir(tempfile.mkdtemp(dir=temporary))
        assert len(run_and_report(blocks("README.md")[0])) == 1000
        os.chdir(ROOT)
    print(f"{version} works on Python {platform.python_version()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
