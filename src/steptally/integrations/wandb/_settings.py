"""A run's settings: `init`'s arguments, or else its `settings=`, or else the environment."""

import os
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from steptally.integrations.wandb.errors import UsageError
from steptally.storage.hosted import as_text

# For each setting that is text, the variable WANDB_...
_VARIABLES = {
    "mode": "MODE",
    "root_dir": "DIR",
    "project": "PROJECT",
    "entity": "ENTITY",
    "run_name": "NAME",
    "run_id": "RUN_ID",
    "run_notes": "NOTES",
    "run_tags": "TAGS",
    "run_group": "RUN_GROUP",
    "run_job_type": "JOB_TYPE",
    "resume": "RESUME",
    "resume_from": "RESUME_FROM",
    "fork_from": "FORK_FROM",
    "config_paths": "CONFIG_PATHS",
}
_TEXTS = ("project", "entity", "run_name", "run_id", "run_notes", "run_group", "run_job_type")
_RESUME_ALIASES = {"true": "auto", "false": None, "none": None}


class Settings(SimpleNamespace):
    """It takes any keyword. One that was not given is None."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return None


def resolve(given: Settings | Mapping[str, Any] | None, **arguments: Any) -> Settings:
    values = {name: os.environ.get(f"WANDB_{end}") or None for name, end in _VARIABLES.items()}
    for source in (vars(given) if isinstance(given, Settings) else given or {}, arguments):
        values |= {name: value for name, value in source.items() if value is not None}
    values |= {name: as_text(values[name]) or None for name in _TEXTS if values[name] is not None}
    settings = Settings(**values)

    for name in ("run_tags", "config_paths"):
        if isinstance(text := values[name], str):
            setattr(settings, name, text.split(","))
    if settings.run_id and set(settings.run_id) & set("/\\#?%:"):
        raise UsageError(f"The id {settings.run_id!r} must have none of / \\ # ? % and :.")
    resume = str(settings.resume).lower()
    settings.resume = _RESUME_ALIASES.get(resume, resume)
    if settings.resume not in (None, "allow", "must", "never", "auto"):
        raise UsageError(f"resume={resume!r} is not one of allow, must, never and auto.")
    if sum(map(bool, (settings.resume, settings.resume_from, settings.fork_from))) > 1:
        raise UsageError("Give only one of resume, resume_from and fork_from.")
    if settings.mode not in (None, "online", "offline", "dryrun", "run", "shared", "disabled"):
        raise UsageError(f"mode={settings.mode!r} is not online, offline, shared or disabled.")
    settings.mode = settings.mode if settings.mode in ("disabled", "shared") else "offline"
    settings.project = settings.project or "uncategorized"
    return settings
