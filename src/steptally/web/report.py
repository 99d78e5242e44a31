"""A report: the viewer's page as one file, with the answers that its screens will ask for."""

import base64
import gzip
import json
import math
import re
import secrets
from collections.abc import Sequence

from steptally.analysis.catalog import Catalog
from steptally.analysis.selection import QueryError, matches, no_such_key
from steptally.analysis.summary import Fields
from steptally.web import PAGE, plotly_script
from steptally.web.answers import MAX_RUNS, as_json
from steptally.web.privacy import Privacy
from steptally.web.samples import Collection, Parts, add_samples

_DEFAULT_KEYS = 24
_NAMED_KEYS = 20
# With the samples' shares, plotly and base64, this keeps a report under 8 MB.
_CURVES_BYTES = 1_000_000
_SLICES_IN_ALL, _FEWEST_SLICES, _MOST_SLICES = 30_000, 32, 800


def make_report(
    catalog: Catalog,
    patterns: Sequence[str],
    group_by: Sequence[str],
    smooth: float,
    *,
    provenance: bool,
) -> tuple[str, list[str]]:
    """Return the page, and the notes on what it leaves out."""
    found, privacy = Collection(catalog), Privacy()
    if len(runs := list(catalog.entries())) > MAX_RUNS:
        raise QueryError(f"a report holds up to {MAX_RUNS} runs, and these are {len(runs):,}.")
    listed = found.keep("runs", watch=runs)
    if not listed or not found.keep("legend", runs=runs, by=group_by):
        raise QueryError(found.replies[-1][1]["error"])
    parts: Parts = {}
    for run in runs:
        if not found.keep("table", run=run):
            found.notes.append(f"{run} is left out: {found.replies[-1][1]['error']}")
        found.keep("marks", run=run)
        record = found.keep("run", run=run)
        for stream in sorted(listed["watched"][run]["parts"].keys() - {"_trace"}):
            if keys := found.keep("keys", run=run, stream=stream):
                parts[run, stream] = keys
        if record and not provenance:
            privacy.strip(record, [keys for (own, _), keys in parts.items() if own == run])
    _choose_keys(parts, patterns, found.notes)
    _add_curves(found, parts, {"runs": runs, "by": group_by} if group_by else {}, smooth)
    add_samples(found, runs, parts)
    if not provenance:
        privacy.learn_folders(catalog.paths, catalog.top)
        found.notes.append("Hosts, command lines and the folders of absolute paths are left out.")
    fixed = {"smooth": [str(smooth)], "by": group_by}
    content = {"answers": found.replies, "notes": found.notes, "fixed": fixed}
    return _page(as_json(content, str if provenance else privacy.hide)), found.notes


def _choose_keys(parts: Parts, patterns: Sequence[str], notes: list[str]) -> None:
    """Leave in each part only the numbers that get a curve."""
    first = [(stream, key) for (_, stream), own in parts.items() for key in own["leading"]]
    others = [(stream, key) for (_, stream), own in parts.items() for key in own["numbers"]]
    ordered = sorted([*first, *others], key=lambda pair: pair[0].startswith("_"))
    labels = {(stream, key): f"{stream}:{key}" if stream else key for stream, key in ordered}
    wanted = set() if patterns else set(list(labels)[:_DEFAULT_KEYS])
    for pattern in patterns:
        fitting = {k for k in labels if matches(k[1], pattern) or matches(labels[k], pattern)}
        if not fitting:
            raise no_such_key(pattern, labels.values())
        wanted |= fitting
    if left := [label for key, label in labels.items() if key not in wanted]:
        named = ", ".join(left[:_NAMED_KEYS]) + ", ..." * (len(left) > _NAMED_KEYS)
        notes.append(f"{len(left):,} key(s) have no curve, and --key chooses others: {named}")
    for (_, stream), own in parts.items():
        own["numbers"] = [key for key in own["numbers"] if (stream, key) in wanted]


def _add_curves(found: Collection, parts: Parts, grouping: Fields, smooth: float) -> None:
    """Give each curve as many points as there is room for. A spike shows with any number."""
    count = sum(len(keys["numbers"]) for keys in parts.values()) * (2 if smooth else 1)
    slices = min(_MOST_SLICES, _SLICES_IN_ALL // max(count, 1))
    while True:
        view = {"smooth": smooth, "slices": max(slices, _FEWEST_SLICES)}
        charts: dict[tuple[str, str | None, str], Fields] = {}
        for (run, stream), keys in parts.items():
            own = charts.setdefault(("curves", run, stream), {})
            shared = charts.setdefault(("groups", None, stream), {})
            # The Rollouts screen draws its own run's score, whatever else is drawn.
            score = [keys["score"]] if stream and keys["texts"] and keys["score"] else []
            for key in dict.fromkeys([*keys["numbers"], *score]):
                x = keys["axes"].get(key, keys["axis"])
                fields = view | {"stream": stream, "keys": [key], "x": x}
                if grouping and key in keys["numbers"] and key not in shared:
                    shared |= _charts(found, "groups", grouping | fields)
                if not grouping or key in score:
                    own |= _charts(found, "curves", {"run": run} | fields)
        found.room = _CURVES_BYTES if slices > _FEWEST_SLICES else math.inf
        replies = [([*name, None, None], {"answer": own}) for name, own in charts.items()]
        if found.keep_if_room(replies):
            return found.notes.append("Curves keep every spike, but a zoom adds no detail.")
        slices //= 2


def _charts(found: Collection, name: str, fields: Fields) -> Fields:
    _, reply = found.ask(name, **fields)
    if "error" in reply:
        note = f"Some curves are left out: {reply['error']}"
        found.notes += [note] * (note not in found.notes)
    return dict(reply.get("answer", {}))


def _page(content: Fields) -> str:
    """A single file has no folder for its modules, so an import map gives each as a data URL."""
    modules = {
        f"steptally/{path.name}": "data:text/javascript;base64,"
        + as_json(path.read_bytes().replace(b'from "./', b'from "steptally/'))
        for path in PAGE.glob("*.js")
    }
    nonce = secrets.token_urlsafe()
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; "
        "img-src data:; media-src data:; base-uri 'none'; form-action 'none'"
    )
    answers = base64.b64encode(gzip.compress(json.dumps(content).encode())).decode()
    plotly = re.sub(r"(?i)<(?=/script|!--)", r"\\x3C", plotly_script().read_text("utf-8"))
    files = f"""<meta http-equiv="content-security-policy" content="{policy}">
<style>{(PAGE / "style.css").read_text("utf-8")}</style>
<script type="text/plain" id="answers">{answers}</script>
<script nonce="{nonce}">{plotly}</script>
<script nonce="{nonce}" type="importmap">{json.dumps({"imports": modules})}</script>
<script nonce="{nonce}" type="module">import "steptally/app.js";</script>"""
    before, _, after = re.split(r"<!--.*?-->", (PAGE / "index.html").read_text("utf-8"))
    return before + files + after
