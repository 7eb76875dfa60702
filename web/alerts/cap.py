"""Alerts as Common Alerting Protocol 1.2 messages, and an Atom feed that lists them."""

import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Final
from xml.etree.ElementTree import Element, SubElement, tostring

from smogcast.domain.air_quality_index import INDICES, AirQualityIndex
from smogcast.domain.alerts import Alert, Outlook
from smogcast.domain.variables import LABELS

CAP_NAMESPACE: Final = "urn:oasis:names:tc:emergency:cap:1.2"
ATOM_NAMESPACE: Final = "http://www.w3.org/2005/Atom"
CAP_MEDIA_TYPE: Final = "application/cap+xml"
ATOM_MEDIA_TYPE: Final = "application/atom+xml"

_CAP_TYPES = {"raised": "Alert", "updated": "Update", "cleared": "Cancel", "lapsed": "Cancel"}
_SEVERITIES: Final = ("Minor", "Moderate", "Severe", "Extreme")
_PARAMETER_NAMES: Final = {
    "threshold",
    "probability",
    "peak",
    "pollutant",
    "statistic",
    "min_category",
}
_INVALID_XML_CHARACTERS: Final = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def _format_cap_time(time: datetime) -> str:
    # CAP forbids the suffix Z, and requires -00:00 for UTC.
    return f"{time.astimezone(UTC):%Y-%m-%dT%H:%M:%S}-00:00"


def _add_children(parent: Element, **children: str | None) -> Element:
    """Append text elements in argument order, which the CAP schema fixes. None is skipped."""
    for tag, text in children.items():
        if text is not None:
            SubElement(parent, tag).text = _INVALID_XML_CHARACTERS.sub("\ufffd", text)
    return parent


def _compute_severity(outlook: Outlook, indices: Mapping[str, AirQualityIndex]) -> str:
    """The index's default alert band is Moderate. Each band above or below it moves one step."""
    index, pollutant = indices.get(outlook.index), outlook.pollutant or "pm25"
    if index and outlook.min_category:
        names = outlook.category, outlook.min_category
        level = max((i for i, band in enumerate(index.bands) if band.name in names), default=0)
    elif index and outlook.threshold and pollutant in index.sub_index_pollutants:
        level = index.get_band_index(max(outlook.peak, outlook.threshold + 0.1), pollutant)
        if outlook.threshold in (bounds := index.get_upper_bounds(pollutant)):
            level = max(level, bounds.index(outlook.threshold) + 1)
    else:
        return "Unknown"
    step = level - index.get_level(index.default_alert_category) + _SEVERITIES.index("Moderate")
    return _SEVERITIES[min(max(step, 0), len(_SEVERITIES) - 1)]


def _classify_alert(alert: Alert, indices: Mapping[str, AirQualityIndex]) -> dict[str, str]:
    outlook = alert.outlook
    if alert.status == "lapsed":
        return {"urgency": "Unknown", "severity": "Unknown", "certainty": "Unknown"}
    if alert.status == "cleared":
        return {"urgency": "Past", "severity": "Minor", "certainty": "Unlikely"}
    if outlook is None:
        return {"urgency": "Unknown", "severity": "Unknown", "certainty": "Observed"}
    return {
        "urgency": "Expected" if outlook.start <= alert.origin else "Future",
        "severity": _compute_severity(outlook, indices),
        "certainty": "Likely" if outlook.probability > 0.5 else "Possible",
    }


def _get_event_name(alert: Alert) -> str:
    if alert.outlook:
        return f"Air pollution ({LABELS[alert.outlook.pollutant or 'pm25']})"
    return "Monitoring station faulty" if alert.sensor_fault else "Monitoring station silent"


def _build_urn(sender: str, name: str) -> str:
    return uuid.uuid5(uuid.NAMESPACE_URL, f"{sender}/{name}").urn


def _add_area(info: Element, alert: Alert) -> None:
    ring = alert.area.polygon if alert.area else None
    has_circle = not ring and alert.latitude is not None and alert.longitude is not None
    area = _add_children(
        SubElement(info, "area"),
        areaDesc=alert.name or alert.station,
        polygon=" ".join(f"{lat:.4f},{lon:.4f}" for lat, lon in ring) if ring else None,
        circle=f"{alert.latitude:.5f},{alert.longitude:.5f} 0" if has_circle else None,
    )
    code_name = "area" if alert.area else "station"
    _add_children(SubElement(area, "geocode"), valueName=code_name, value=alert.station)


def render_cap_message(
    alert: Alert, sender: str, indices: Mapping[str, AirQualityIndex] = INDICES
) -> bytes:
    """Return a CAP 1.2 document, which references the previous message of the episode."""
    last_sent, previous_id = alert.previous_issued_at, f"{alert.episode}-{alert.sequence - 1}"
    root = _add_children(
        Element("alert", xmlns=CAP_NAMESPACE),
        identifier=alert.id,
        sender=sender,
        sent=_format_cap_time(alert.issued_at),
        status="Actual",
        msgType=_CAP_TYPES[alert.status],
        scope="Public",
        references=f"{sender},{previous_id},{_format_cap_time(last_sent)}" if last_sent else None,
        incidents=alert.episode,
    )
    outlook = alert.outlook if alert.is_open else None
    info = _add_children(
        SubElement(root, "info"),
        language="en",
        category="Health" if alert.outlook else "Other",
        event=_get_event_name(alert),
        responseType="AllClear" if alert.outlook and alert.status == "cleared" else None,
        **_classify_alert(alert, indices),
        onset=_format_cap_time(outlook.start) if outlook else None,
        expires=_format_cap_time(alert.expires),
        headline=alert.headline,
        description=alert.description,
    )
    fields = outlook.model_dump(include=_PARAMETER_NAMES, exclude_none=True) if outlook else {}
    for name, value in {"rule": alert.rule, **fields}.items():
        _add_children(SubElement(info, "parameter"), valueName=name, value=str(value))
    _add_area(info, alert)
    return bytes(tostring(root, "utf-8", xml_declaration=True))


def render_atom_feed(
    alerts: Sequence[Alert],
    sender: str,
    feed_url: str,
    get_cap_url: Callable[[Alert], str],
    now: datetime,
) -> bytes:
    """Return an Atom document with one entry per alert, linked to the alert's CAP message."""
    feed = Element("feed", xmlns=ATOM_NAMESPACE)
    updated = now.isoformat(timespec="seconds")
    _add_children(
        feed, id=_build_urn(sender, "alerts"), title="Air quality alerts", updated=updated
    )
    _add_children(SubElement(feed, "author"), name=sender)
    SubElement(feed, "link", rel="self", type=ATOM_MEDIA_TYPE, href=feed_url)
    for alert in alerts:
        entry = _add_children(
            SubElement(feed, "entry"),
            id=_build_urn(sender, alert.id),
            title=alert.headline,
            updated=alert.issued_at.isoformat(timespec="seconds"),
            summary=alert.description,
        )
        SubElement(entry, "link", rel="alternate", type=CAP_MEDIA_TYPE, href=get_cap_url(alert))
    return bytes(tostring(feed, "utf-8", xml_declaration=True))
