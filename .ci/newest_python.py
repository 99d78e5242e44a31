"""Print the path of the newest CPython with the GIL that is on PATH, or that pyenv has.

With --oldest, print that of the oldest one that steptally supports.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

SUPPORTED = [3, 11]
ASK = "import sys, ensurepip; assert 't' not in sys.abiflags; print(*sys.version_info[:3])"


def version_of(python: Path) -> list[int]:
    answer = subprocess.run([python, "-c", ASK], capture_output=True, text=True)
    return [int(part) for part in answer.stdout.split()]


pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/3.*/bin")]
found = [path for folder in folders for path in folder.glob("python3.*")]
pythons = [path for path in found if re.fullmatch(r"python3\.\d+", path.name)]
versions = {path: version_of(path) for path in [Path(sys.executable), *pythons]}
choose = min if "--oldest" in sys.argv else max
print(choose((path for path in versions if versions[path] >= SUPPORTED), key=versions.get))
