"""How often one writer tells an alert."""

from steptally.schema.alerts import Alert

SAME_CAUSE_S = 60.0
BURST = 10  # Of one kind. After those, one a minute.


class Limiter:
    """Limits the rate of one kind of alert. What it holds back is counted, and told later."""

    def __init__(self) -> None:
        self._free_at = float("-inf")  # From when the whole burst is allowed again.
        self._titles: dict[str, float] = {}  # When each was last let through.
        self._held: Alert | None = None
        self._held_count = 0

    def admit(self, alert: Alert, now: float) -> Alert | None:
        if self._allows(alert, now):
            return self._let_through(alert, now)
        if self._held is None or self._rank(alert) >= self._rank(self._held):
            self._held = alert
        self._held_count += 1
        return None

    def release(self, now: float, *, is_last: bool = False) -> Alert | None:
        """Return the most telling alert that was held back, once the rate allows it."""
        if (alert := self._held) is None or not (is_last or self._allows(alert, now)):
            return None
        others, self._held, self._held_count = self._held_count - 1, None, 0
        return self._let_through(with_count(alert, others, "held back"), now)

    def _rank(self, alert: Alert) -> tuple[bool, bool]:
        return alert.title not in self._titles, alert.level == "error"

    def _allows(self, alert: Alert, now: float) -> bool:
        has_room = self._free_at - now <= (BURST - 1) * SAME_CAUSE_S
        is_repeat = now - self._titles.get(alert.title, float("-inf")) < SAME_CAUSE_S
        return has_room and not is_repeat

    def _let_through(self, alert: Alert, now: float) -> Alert:
        self._free_at = max(self._free_at, now) + SAME_CAUSE_S
        recent = {title: at for title, at in self._titles.items() if now - at < SAME_CAUSE_S}
        self._titles = recent | {alert.title: now}
        return alert


def with_count(alert: Alert, count: int, fate: str) -> Alert:
    note = f"\n({count:,} more like it {fate}.)"
    return alert._replace(text=(alert.text + note).lstrip()) if count else alert
