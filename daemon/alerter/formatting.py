"""The published headline and description of an alert, with times in the station's time zone."""

from datetime import timedelta
from enum import Enum
from typing import Final

from smogcast.domain.alerts import Alert, Outlook
from smogcast.domain.bulletin_text import format_day, format_hour, format_probability
from smogcast.domain.sensor_health import CauseName
from smogcast.domain.timestamps import load_timezone
from smogcast.domain.variables import LABELS

_FAULT_DESCRIPTIONS: Final[dict[CauseName | None, str]] = {
    "stuck": "is stuck at one value",
    "near_zero": "reports only values near zero",
    "scale": "reports values hundreds of times its previous level",
}
_STATISTIC_NAMES: Final = {"max_8h": "highest 8-hour mean", "max_1h": "highest hourly mean"}


class LapseReason(Enum):
    """Why a pollution alert closes without being cleared. Each value is the published sentence."""

    OUTDATED = "Its rule has changed, or the station is gone."
    SENSOR_FAULT = "Its period is over, and the station's sensor is still faulty."
    RETRACTED = "The reading behind it was retracted or corrected."
    MISDATED = "The readings behind it had a wrong date."
    RETIRED = "The station was retired."
    RENAMED = "The station was renamed. Its alerts continue under the new id."
    RESET = "The station's history was reset."
    MAINTENANCE = "The station is in maintenance."


def _format_period(alert: Alert, outlook: Outlook) -> tuple[str, str]:
    """Return the period at risk, and the time of the peak with its preposition.

    An open alert's period omits the part before its origin.
    """
    timezone, first = alert.timezone, max(outlook.start, alert.origin)
    times = first if alert.is_open else outlook.start, outlook.end, outlook.peak_start
    if outlook.averaging == "hourly":
        start_hour, end_hour, peak_hour = (format_hour(time, timezone) for time in times)
        return f"{start_hour} to {end_hour}", f"in the hour from {peak_hour}"
    start, end, peak = (time.astimezone(load_timezone(timezone)) for time in times)
    first_day, last_day = format_day(start), format_day(end - timedelta(hours=12))
    period = first_day if first_day == last_day else f"{first_day} to {last_day}"
    return period, f"on {format_day(peak)}"


def _format_peak(alert: Alert, outlook: Outlook, peak_period: str) -> str:
    subject = _STATISTIC_NAMES.get(outlook.statistic or "", f"{outlook.averaging} mean")
    cause = f"The main pollutant is {_get_label(outlook)}. " if outlook.min_category else ""
    category = f" ({outlook.category})" if outlook.category else ""
    return (
        f"{cause}{'Its' if cause else 'The'} {subject}{' in the area' if alert.area else ''} is "
        f"expected to peak {peak_period} at about {outlook.peak:.0f} µg/m³{category}, with a 1 in "
        f"10 chance of {outlook.peak_high:.0f} or more."
    )


def _get_label(outlook: Outlook) -> str:
    return LABELS[outlook.pollutant or "pm25"]


def format_alert_text(alert: Alert, lapse_reason: LapseReason) -> tuple[str, str]:
    """Return a one-line headline and a description. Only a lapsed alert uses `lapse_reason`."""
    name = " ".join((alert.name or alert.station).split())
    as_of = f"{format_hour(alert.origin, alert.timezone)} ({alert.timezone})"
    if (outlook := alert.outlook) is None:
        if alert.status == "lapsed" and lapse_reason is not LapseReason.OUTDATED:
            return f"{name}: the station's alert has lapsed", lapse_reason.value
        return _format_availability_text(alert, name, as_of)

    period, peak_period = _format_period(alert, outlook)
    if outlook.min_category:
        condition = f"air quality of “{outlook.min_category}” or worse"
    else:
        condition = f"{_get_label(outlook)} above {outlook.threshold:g} µg/m³"
    if cancellation := alert.cancellation:
        headline = f"{name}: alert for {condition} is cancelled"
        return (
            headline,
            f"{cancellation.author} cancelled the alert for {period}: {cancellation.note}",
        )
    if alert.status == "lapsed":
        headline = f"{name}: alert for {condition} has lapsed"
        return headline, f"{lapse_reason.value} This says nothing about the air."
    if alert.status == "cleared":
        headline = f"{name}: {condition} is no longer expected"
        return headline, f"This ends the alert for {period}. Forecast of {as_of}."
    suffix = " (update)" if alert.status == "updated" else ""
    severity = f"; expected peak: {outlook.category}" if outlook.category else ""
    probability = format_probability(outlook.probability)
    return (
        f"{name}: {probability} chance of {condition}, {period}{severity}{suffix}",
        f"{_format_peak(alert, outlook, peak_period)} Forecast of {as_of}.",
    )


def _format_availability_text(alert: Alert, name: str, as_of: str) -> tuple[str, str]:
    warning = "The air there is unknown, and may be bad."
    if alert.status == "cleared" and alert.sensor_fault:
        return f"{name}: the sensor has recovered", f"Its readings are valid again as of {as_of}."
    if alert.status == "cleared":
        return f"{name} is reporting again", f"Forecasts resumed with that of {as_of}."
    if alert.sensor_fault and alert.status != "lapsed":
        fault = _FAULT_DESCRIPTIONS.get(alert.sensor_fault, "reports implausible values")
        return (
            f"{name}: the sensor is faulty",
            f"As of {as_of}, its PM2.5 sensor {fault}. {warning} No pollution alert is raised or "
            "cleared until it recovers.",
        )
    summary = "is no longer watched" if alert.status == "lapsed" else "has fallen silent"
    return f"{name} {summary}", f"Its last forecast was that of {as_of}. {warning}"
