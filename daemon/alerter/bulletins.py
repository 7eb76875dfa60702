"""Creates an area's bulletin from its combined forecast, and applies an override to one."""

import hashlib
from datetime import UTC, date, datetime, time, timedelta

from smogcast.daemon.alerter.snapshot import Snapshot
from smogcast.domain.bulletin_text import format_description, format_headline
from smogcast.domain.bulletins import (
    Bulletin,
    BulletinDay,
    Category,
    DayForecast,
    HourlySeries,
    Override,
)
from smogcast.domain.index_ratings import select_most_probable_band
from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.domain.ratings import DayRating
from smogcast.domain.timestamps import HOUR, load_timezone
from smogcast.domain.variables import Pollutant
from smogcast.streaming.records import Message
from smogcast.streaming.topics import BULLETINS


def get_local_time(day: date, hour: int, timezone: str) -> int:
    """Return Unix seconds. An hour that daylight saving time skips becomes the next one."""
    return int(datetime.combine(day, time(hour), load_timezone(timezone)).timestamp())


def _build_id(area: str, day: date, revision: int) -> str:
    return f"{day}-{hashlib.sha256(area.encode()).hexdigest()[:16]}-{revision}"


def _create_day(snapshot: Snapshot, rating: DayRating) -> BulletinDay:
    level, value = select_most_probable_band(snapshot.index, rating)
    band = snapshot.index.bands[level]
    forecast = DayForecast(
        category=band.name,
        value=value,
        pollutant=rating.pollutant,
        confidence=rating.probabilities[level],
        probabilities=rating.probabilities,
        pollutants=[name for name in snapshot.index.pollutants if name not in rating.missing],
    )
    return BulletinDay(
        date=rating.date, category=band.name, advice=band.advice, forecast=forecast, override=None
    )


def _create_series(snapshot: Snapshot, pollutant: Pollutant, end: int) -> HourlySeries:
    quantiles = snapshot.get_quantiles(pollutant, None)[: (end - snapshot.origin) // HOUR]
    columns = dict(zip(QUANTILE_NAMES, quantiles.round(1).T.tolist(), strict=True))
    origin = datetime.fromtimestamp(snapshot.origin, UTC)
    values = {name: columns[name] for name in ("q10", "q50", "q90")}
    return HourlySeries(pollutant=pollutant, origin=origin, **values)


def _add_text(bulletin: Bulletin) -> Bulletin:
    bulletin.headline = format_headline(bulletin)
    bulletin.description = format_description(bulletin)
    return bulletin


def create_bulletin(
    area: str, snapshot: Snapshot, today: date, bulletin_hour: int, now: int
) -> Bulletin | None:
    """Return revision 1, issued at Unix time `now`. None unless today and tomorrow are rated."""
    tomorrow, index, timezone = today + timedelta(1), snapshot.index, snapshot.timezone
    ratings = [day for day in snapshot.ratings if day and day.date in (today, tomorrow)]
    if len(ratings) < 2:
        return None
    end = get_local_time(tomorrow + timedelta(1), 0, timezone)
    dominant_pollutants = dict.fromkeys(rating.pollutant for rating in ratings)
    bulletin = Bulletin(
        id=_build_id(area, today, 1),
        area=area,
        date=today,
        revision=1,
        timezone=timezone,
        origin=datetime.fromtimestamp(snapshot.origin, UTC),
        issued_at=datetime.fromtimestamp(now, UTC),
        expires=datetime.fromtimestamp(get_local_time(tomorrow, bulletin_hour, timezone), UTC),
        index=index.name,
        index_title=index.title,
        method=snapshot.method,
        stations=sorted({forecast.station for forecast in snapshot.forecasts}),
        models=sorted({forecast.model for forecast in snapshot.forecasts}),
        categories=[
            Category(name=band.name, colour=band.colour, advice=band.advice) for band in index.bands
        ],
        days=[_create_day(snapshot, rating) for rating in ratings],
        chart=[_create_series(snapshot, pollutant, end) for pollutant in dominant_pollutants],
        headline="",
        description="",
    )
    return _add_text(bulletin)


def apply_override(bulletin: Bulletin, day: date, override: Override, now: int) -> Bulletin | None:
    """Return the next revision, or None if `bulletin` already has `override`.

    Raises ValueError if `bulletin` has no such day or category.
    """
    revised = bulletin.model_copy(deep=True)
    (entry,) = (entry for entry in revised.days if entry.date == day)
    if entry.override == override:
        return None
    category = revised.get_category(override.category)
    entry.category, entry.advice, entry.override = category.name, category.advice, override
    revised.revision += 1
    revised.id = _build_id(revised.area, revised.date, revised.revision)
    revised.issued_at = datetime.fromtimestamp(now, UTC)
    return _add_text(revised)


def create_bulletin_message(bulletin: Bulletin) -> Message:
    payload = bulletin.model_dump_json().encode()
    return Message(BULLETINS, bulletin.subject.encode(), payload, label=bulletin.status)
