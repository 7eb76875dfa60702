"""The latest revision of each recent bulletin, in memory."""

from collections.abc import Iterable
from datetime import date
from threading import Lock
from typing import Final

from smogcast.domain.alerts import parse_events
from smogcast.domain.bulletins import Bulletin
from smogcast.streaming.records import Record

MAX_DAYS_PER_AREA: Final = 35


class BulletinCache:
    """Thread-safe. Must receive each area's records in order."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._by_area: dict[str, dict[date, Bulletin]] = {}

    def add_records(self, records: Iterable[Record]) -> list[Bulletin]:
        """Add and return the bulletins in `records`. Invalid records are skipped."""
        bulletins = list(parse_events(Bulletin, records))
        with self._lock:
            for bulletin in bulletins:
                by_date = self._by_area.setdefault(bulletin.area, {})
                by_date[bulletin.date] = bulletin
                if len(by_date) > MAX_DAYS_PER_AREA:
                    del by_date[next(iter(by_date))]
        return bulletins

    def list_latest(self) -> list[Bulletin]:
        """Return each area's last bulletin, sorted by area."""
        with self._lock:
            return [next(reversed(self._by_area[area].values())) for area in sorted(self._by_area)]

    def get_bulletin(self, area: str, day: date | None = None) -> Bulletin | None:
        """Return the bulletin of `day`, by default the last one."""
        with self._lock:
            by_date = self._by_area.get(area, {})
            return by_date.get(day) if day else next(reversed(by_date.values()), None)
