"""A report: the viewer's page as one file, with the answers that its screens will ask for."""

import base64
import gzip
import json
import math
import re
import secrets
from collections import defaultdict
from collections.abc import Sequence

from steptally.analysis.catalog import Catalog
from steptally.analysis.charts import RUN_STEP
from steptally.analysis.keys import details
from steptally.analysis.selection import QueryError, matches, no_such_key
from steptally.analysis.summary import Fields
from steptally.formats.records import SHARD, suggest
from steptally.reading.pooling import sibling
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
    split_by: str | None = None,
    steps: Sequence[int] = (),
) -> tuple[str, list[str]]:
    """Return the page, and the notes on what it leaves out."""
    if len(runs := list(catalog.entries())) > MAX_RUNS:
        raise QueryError(f"a report holds up to {MAX_RUNS} runs, and these are {len(runs):,}.")
    found, privacy = Collection(catalog), Privacy(runs, provenance=provenance)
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
        if record:
            privacy.strip(record, [keys for (own, _), keys in parts.items() if own == run])
    splits = _splits(parts, split_by) if split_by else {}
    _choose_keys(parts, patterns, found.notes)
    add_samples(found, runs, parts, splits, steps)
    _add_curves(found, parts, {"runs": runs, "by": group_by} if group_by else {}, smooth, splits)
    privacy.learn_folders(catalog.paths, catalog.top)
    found.notes += privacy.notes()
    labels = [f"{stream}:{key}" for stream, key in splits.items()]
    fixed = {"smooth": [str(smooth)], "by": group_by, "split": labels}
    content = {"answers": found.replies, "notes": found.notes, "fixed": fixed}
    return _page(as_json(privacy.clean(content))), found.notes


def _splits(parts: Parts, wanted: str) -> dict[str, str]:
    """Return the key that splits each stream's curves."""
    found, known = {}, list[str]()
    for (_, stream), keys in parts.items():
        names = {key: key for key in keys["groupings"] if stream}
        if SHARD in names:
            names.setdefault("shard", SHARD)
        known += names
        if key := names.get(wanted.removeprefix(f"{stream}:")):
            found[stream] = key
    if not found:
        raise QueryError(f"no stream has {wanted!r} to split by. {suggest(wanted, known)}")
    return found


def _choose_keys(parts: Parts, patterns: Sequence[str], notes: list[str]) -> None:
    """Leave in each part only the numbers that get a curve."""
    first = [(stream, key) for (_, stream), own in parts.items() for key in own["leading"]]
    others = [(stream, key) for (_, stream), own in parts.items() for key in own["numbers"]]
    lesser = {
        (stream, key)
        for (_, stream), own in parts.items()
        for key in details(own["numbers"])
        if sibling(key, "mean") in own["numbers"]
    }
    ordered = sorted([*first, *others], key=lambda pair: (pair in lesser, pair[0].startswith("_")))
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


def _add_curves(
    found: Collection, parts: Parts, grouping: Fields, smooth: float, splits: dict[str, str]
) -> None:
    """Give each curve as many points as there is room for. A spike shows with any number."""
    count = sum(len(keys["numbers"]) for keys in parts.values()) * (2 if smooth else 1)
    slices = min(_MOST_SLICES, _SLICES_IN_ALL // max(count, 1))
    while True:
        view = {"smooth": smooth, "slices": max(slices, _FEWEST_SLICES)}
        charts: dict[tuple[str, str | None, str, str], Fields] = defaultdict(dict)
        for (run, stream), keys in parts.items():
            split = splits.get(stream, "") if keys["axis"] == RUN_STEP else ""
            wanted = {(bool(grouping), key, split) for key in keys["numbers"]}
            # The Rollouts screen draws its own run's score, whatever else is drawn.
            if "category" in keys and keys["score"]:
                wanted.add((False, keys["score"], keys["category"]))
            for is_grouped, key, by in sorted(wanted):
                name = "groups" if is_grouped else "curves"
                own = charts[name, None if is_grouped else run, stream, by]
                x = keys["axes"].get(key, keys["axis"])
                fields = view | {"stream": stream, "keys": [key], "x": x, "split_by": by}
                if key not in own:
                    own |= _charts(found, name, (grouping if is_grouped else {"run": run}) | fields)
        found.room = _CURVES_BYTES if slices > _FEWEST_SLICES else math.inf
        replies = [([*name, None], {"answer": own}) for name, own in charts.items()]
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
