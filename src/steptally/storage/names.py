"""Names for files and folders, from text that a host program chose and we cannot refuse."""

import hashlib
import re
from contextlib import suppress

from steptally.schema.paths import check_file_name
from steptally.storage.values import as_text


def as_file_name(name: object) -> str:
    """Return `name` if it is safe as one part of a path, or else a name of its own that is."""
    text = as_text(name)
    with suppress(ValueError):
        # TensorBoard takes any file with this word in its name for an event file.
        if len(text.encode()) <= 200 and "tfevents" not in text:
            return check_file_name(text, "the name")
    return shortened(text, 40)


def as_folder_name(name: str) -> str:
    """Readers pass over a hidden folder, and `s3:/` would be taken for a URL."""
    return as_file_name(f"{name}/" if name.startswith(".") or name.endswith(":") else name)


def shortened(text: str, length: int) -> str:
    readable = re.sub(r"[^\w-]|tfevents", "_", text[:length])
    return f"{readable}-{hashlib.sha256(text.encode()).hexdigest()[:8]}"
