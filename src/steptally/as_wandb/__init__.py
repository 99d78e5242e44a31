"""Lead `import wandb` to the wandb layer in other processes.

The folder `stand-in` has a `wandb.py` that puts the layer in its own place, and the package
metadata that frameworks look for. The folder goes first on PYTHONPATH. Nothing runs when Python
starts, so a process that never imports wandb only has one more folder to search.

A `sitecustomize` of the user's is left alone. A Python that lacks steptally prints one line when it
imports wandb, and raises an error only if it uses it.
"""

import os
from pathlib import Path

STAND_IN = Path(__file__).with_name("stand-in")

# A process that drops PYTHONPATH finds the real wandb, which would upload the run. That client
# takes its service's address from WANDB_SERVICE, and `init` raises with the text if it is none.
_REFUSAL = (
    "This is the real wandb, but steptally was to take its place. Keep the inherited PYTHONPATH "
    "first, or start this process with `steptally as-wandb`, and give Python neither -I nor -E. "
    "To use the real wandb here, unset WANDB_SERVICE."
)


def redirect_children() -> None:
    """Change this process's environment, which the programs that it starts inherit."""
    inherited = os.environ.get("PYTHONPATH")
    entries = inherited.split(os.pathsep) if inherited else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(STAND_IN), *entries]))
    os.environ["WANDB_SERVICE"] = _REFUSAL
