"""A bulletin as English text, with times in the area's time zone."""

from datetime import date, datetime
from typing import Final

from smogcast.domain.bulletins import Bulletin, BulletinDay
from smogcast.domain.timestamps import load_timezone
from smogcast.domain.variables import LABELS

DAY_NAMES: Final = ("Today", "Tomorrow")


def format_day(day: date) -> str:
    return f"{day:%a} {day.day} {day:%b}"


def format_hour(time: datetime, timezone: str) -> str:
    local_time = time.astimezone(load_timezone(timezone))
    return f"{format_day(local_time)} {local_time:%H:%M}"


def format_probability(probability: float) -> str:
    """A forecast is never certain, so the result is at most 99%."""
    return f"{min(probability, 0.99):.0%}"


def format_model_forecast(day: BulletinDay) -> str:
    forecast = day.forecast
    value = "" if forecast.value is None else f" (index {forecast.value})"
    return (
        f"{forecast.category}{value}, mainly from {LABELS[forecast.pollutant]}. "
        f"Confidence {format_probability(forecast.confidence)}."
    )


def format_basis(bulletin: Bulletin) -> str:
    """Return a sentence on the index, the pollutants and the stations."""
    pollutants = dict.fromkeys(name for day in bulletin.days for name in day.forecast.pollutants)
    stations = "one station"
    if (count := len(bulletin.stations)) > 1:
        stations = f"the {bulletin.method} of {count} stations"
    return (
        f"{bulletin.index_title} from {', '.join(LABELS[name] for name in pollutants)}, at "
        f"{stations}. Forecast of {format_hour(bulletin.origin, bulletin.timezone)} "
        f"({bulletin.timezone})."
    )


def format_headline(bulletin: Bulletin) -> str:
    today, tomorrow = bulletin.days
    suffix = " (amended)" if bulletin.revision > 1 else ""
    return (
        f"{bulletin.area} air quality, {format_day(bulletin.date)}: {today.category} today, "
        f"{tomorrow.category} tomorrow{suffix}"
    )


def format_description(bulletin: Bulletin) -> str:
    paragraphs = []
    for name, day in zip(DAY_NAMES, bulletin.days, strict=True):
        label, model_text = f"{name}, {format_day(day.date)}", format_model_forecast(day)
        lines = [f"{label}: {model_text}", day.advice]
        if override := day.override:
            time = format_hour(override.time, bulletin.timezone)
            lines = [
                f"{label}: {day.category}.",
                day.advice,
                f"Set by {override.author}, {time}: {override.note}",
                f"The model's forecast: {model_text}",
            ]
        paragraphs.append("\n".join(filter(None, lines)))
    return "\n\n".join([*paragraphs, format_basis(bulletin)])


def format_bulletin(bulletin: Bulletin) -> str:
    return f"{bulletin.headline}\n\n{bulletin.description}\n"
