"""Print the path of the newest CPython with the GIL that is on PATH, or that pyenv has."""

import os
import re
import subprocess
import sys
from pathlib import Path

ASK = "import sys, ensurepip; assert 't' not in sys.abiflags; print(*sys.version_info[:3])"


def version_of(python: Path) -> list[int]:
    answer = subprocess.run([python, "-c", ASK], capture_output=True, text=True)
    return [int(part) for part in answer.stdout.split()]


pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
folders = [*map(Path, os.get_exec_path()), *pyenv.glob("versions/3.*/bin")]
found = [path for folder in folders for path in folder.glob("python3.*")]
pythons = [path for path in found if re.fullmatch(r"python3\.\d+", path.name)]
print(max([Path(sys.executable), *pythons], key=version_of))
