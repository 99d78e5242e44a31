"""Where each stream of a run goes on from, given what the open found and what `resume=` says."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from steptally.schema import journal
from steptally.schema.layout import MAX_STEP
from steptally.storage.resume.marks import next_step_of, unpack_pending
from steptally.storage.settings import Settings


class Start(NamedTuple):
    """The counter and the aggregates with which one stream begins an attempt."""

    step: int = 0
    has_ended: bool = False  # Whether a `log` has ended that step.
    totals: Mapping[str, float] = {}
    journaled_totals: frozenset[str] = frozenset()
    windows: Mapping[str, bytes] = {}
    has_gap: bool = False  # Whether some of the run's steps are missing, so that no total is known.


class Starts:
    """Every stream's start. A mark takes from here the streams that this attempt has not opened."""

    def __init__(self, settings: Settings, found: dict[str, Any], *, may_lack_steps: bool) -> None:
        """`found` is the writer's answer to the open. It is empty if nothing is written."""
        replayed: journal.Replayed = found.get("journal") or journal.replay(())
        highest = found.get("highest_steps", {}).items()
        self.counters = {name: min(at + 1, MAX_STEP) for name, at in highest if at is not None}
        self.totals: dict[str, dict[str, float]] = found.get("totals", {})
        for name, totals in replayed["totals"].items():
            self.totals[name] = self.totals.get(name, {}) | totals
        self.ended: set[str] = set()
        self.pending = unpack_pending(settings.mark)  # Until their streams are opened.
        self.paths = replayed["paths"]  # The artifacts and nested storages that are in use.
        self.has_gap = replayed["has_gap"]
        self.notes: list[tuple[journal.Note, int | None]] = []  # Each with the root's step.
        self.warning: str | None = None
        self._replayed = replayed
        if mark := settings.mark:
            self.counters, self.totals = {"": mark["iter"], **mark["streams"]}, mark["totals"]
            self.ended, self.has_gap = set(mark["ended"]), self.has_gap or mark["has_gap"]
            if found.get("lacks_marked_rows"):
                self._go_on_without_rows(next_step_of(mark))
        elif (missing := found.get("missing_steps")) and not may_lack_steps:
            self._go_on_after_gap(*missing)
        if not mark:
            self._reopen_unfinished_steps()
        if settings.resume_step is not None:
            self.counters[""] = settings.resume_step
        # A program gives its first step at every open, so that must not undo a resume.
        reached = self.counters.get("") if settings.resume else None
        if (first := settings.start_iter) is not None and (reached is None or first > reached):
            self.counters[""] = first
            self.ended.discard("")

    def of(self, stream: str) -> Start:
        return Start(
            self.counters.get(stream, 0),
            stream in self.ended,
            self.totals.get(stream, {}),
            frozenset(self._replayed["totals"].get(stream, ())),
            self._replayed["windows"].get(stream, {}),
            self.has_gap,
        )

    def _reopen_unfinished_steps(self) -> None:
        """Go back to a step that has only the sums which a close wrote, so it is not skipped."""
        for stream, step in self._replayed["unfinished"].items():
            if self.counters.get(stream) == step + 1:
                self.counters[stream] = step
            self.notes.append((journal.unfinished_note(stream, None), None))

    def _go_on_without_rows(self, next_step: int) -> None:
        """No row here has the mark's totals, so the journal must keep them for a later open."""
        self._replayed["totals"] = self.totals
        for stream, totals in self.totals.items():
            self.notes += [
                (journal.total_note(stream, *each), next_step - 1) for each in totals.items()
            ]
        if self.has_gap:
            self.notes.append((journal.gap_note(0, next_step - 1), 0))
        self.warning = (
            "does not have the rows that the mark describes. The run goes on at step "
            f"{next_step:,} with the mark's counters and totals, but without its earlier rows, "
            "windows and summary. To keep those, copy the run's directory here before you resume."
        )

    def _go_on_after_gap(self, first: int, last: int) -> None:
        self.has_gap = True
        self.notes.append((journal.gap_note(first, last), first))
        steps = f"step {first}" if first == last else f"steps {first} to {last}"
        self.warning = (
            f"has no rows for {steps}, and the run goes on without them. Its totals are not known, "
            "so count() writes NaN for them, and what it counts from here on under "
            "KEY/partial/total. To keep one history, copy the run's whole directory here, and "
            f"resume again. To begin a new run there, pass resume=0 and start_iter={last + 1}."
        )
