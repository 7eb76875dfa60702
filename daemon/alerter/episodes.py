"""The open episodes of one station or area, and the alerts that raise, update and close them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Final, NamedTuple

from smogcast.daemon.alerter.formatting import LapseReason, format_alert_text
from smogcast.daemon.alerter.rules import Periods, Risk, RuleEvaluator
from smogcast.domain.alerts import Alert, AlertStatus, Intervention, Outlook
from smogcast.domain.retraction import Retraction
from smogcast.domain.sensor_health import CauseName
from smogcast.domain.station_events import StationControl
from smogcast.domain.stations import Site
from smogcast.domain.timestamps import DAY, HOUR
from smogcast.streaming.records import Message
from smogcast.streaming.topics import ALERTS

DEFAULT_TTL_SECONDS: Final = 48 * HOUR
"""The time until an alert expires if it announces no period."""
FAULT_GRACE_SECONDS: Final = 3 * DAY
"""Without a healthy sensor, a pollution alert lapses this long after the end of its period."""

type Sites = Mapping[str, Site]


class Episode(NamedTuple):
    last_alert: Alert
    published_risk: Risk | None
    """None for the `stale` rule."""


@dataclass(slots=True)
class EpisodeTracker:
    """Times are Unix seconds. `origin` and `published_at` are those of the latest forecast."""

    subject: str
    """The station's id or the area's name."""
    origin: int = 0
    published_at: int = 0
    timezone: str = "UTC"
    last_risk_origins: dict[str, int] = field(default_factory=dict)
    """For each open episode's rule, the latest origin at which a period was at risk."""
    episodes: dict[str, Episode] = field(default_factory=dict)
    cancelled_risks: dict[str, Risk] = field(default_factory=dict)
    """For each rule, the risk of the last episode that a person cancelled."""

    def apply_rule(
        self,
        evaluator: RuleEvaluator,
        origin: int,
        periods: Periods,
        probabilities: Sequence[float],
        min_probability: float,
        sites: Sites | None,
    ) -> Alert | None:
        """Track the rule's hysteresis, and return its next alert unless `sites` is None."""
        rule, risk_origins = evaluator.name, self.last_risk_origins
        published = self.episodes[rule].published_risk if rule in self.episodes else None
        risk = evaluator.compute_risk(origin, periods, probabilities, min_probability, published)
        if risk and self._is_cancelled(evaluator, risk, published):
            end = self.cancelled_risks[rule].end
            pairs = zip(probabilities, periods.edges, strict=False)
            remaining = [probability * (start >= end) for probability, start in pairs]
            risk = evaluator.compute_risk(origin, periods, remaining, min_probability, published)
        if published and risk:
            risk_origins[rule] = max(origin, risk_origins[rule])
        if sites is None:
            return None
        if risk and (not published or evaluator.requires_update(published, risk, periods)):
            status: AlertStatus = "updated" if published else "raised"
            return self.create_alert(rule, status, sites, outlook=evaluator.create_outlook(risk))
        if published and origin - risk_origins[rule] >= evaluator.rule.get_clear_hours() * HOUR:
            return self.create_alert(rule, "cleared", sites)
        return None

    def lapse_episodes(
        self, evaluators: Mapping[str, RuleEvaluator], sites: Sites, faulty_rules: Iterable[str]
    ) -> Iterator[Alert]:
        """Close the pollution episodes that the forecasts can no longer clear."""
        faulty_rules = set(faulty_rules)
        for rule, (last_alert, _) in list(self.episodes.items()):
            if (outlook := last_alert.outlook) is None:
                continue
            # A reset after misdated readings moves `origin` backwards.
            self.last_risk_origins[rule] = min(self.last_risk_origins[rule], self.origin)
            overdue_seconds = self.origin - outlook.end.timestamp()
            if not (rule in evaluators and evaluators[rule].matches_alert(last_alert)):
                reason = LapseReason.OUTDATED
            elif last_alert.origin.timestamp() > self.origin:
                reason = LapseReason.MISDATED
            elif rule in faulty_rules and overdue_seconds >= FAULT_GRACE_SECONDS:
                reason = LapseReason.SENSOR_FAULT
            else:
                continue
            yield self.create_alert(rule, "lapsed", sites, reason=reason)

    def apply_control(self, control: StationControl, sites: Sites, now: int) -> Iterator[Alert]:
        """Close the episodes that a station's retirement, rename, reset or maintenance ends."""
        for rule, (last_alert, _) in list(self.episodes.items()):
            if control.status in ("retired", "renamed"):
                reason = LapseReason[control.status.upper()]
            elif last_alert.issued_at.timestamp() < control.reset_at:
                reason = LapseReason.RESET
            elif any(map(control.find_maintenance, (now, int(last_alert.origin.timestamp())))):
                reason = LapseReason.MAINTENANCE
            else:
                continue
            yield self.create_alert(rule, "lapsed", sites, now=now, reason=reason)

    def apply_cancellations(
        self, cancellations: Mapping[str, Intervention], sites: Sites, now: int
    ) -> Iterator[Alert]:
        """Close the pollution episodes whose ids are in `cancellations`."""
        for rule, (last_alert, risk) in list(self.episodes.items()):
            if risk and (cancellation := cancellations.get(last_alert.episode)):
                yield self.create_alert(rule, "lapsed", sites, now=now, cancellation=cancellation)

    def find_retracted_rules(self, retraction: Retraction) -> list[str]:
        """Return the rules whose last alert is based on a forecast that `retraction` invalidates.

        An episode that a later forecast has supported is kept. So is an update, unless the
        remaining readings no longer show the pollution.
        """
        return [
            rule
            for rule, (last_alert, published_risk) in self.episodes.items()
            if published_risk
            and retraction.contains_origin(int(last_alert.origin.timestamp()))
            and self.last_risk_origins[rule] <= retraction.last_origin
            and (retraction.removes_evidence or last_alert.status == "raised")
        ]

    def record_alert(self, alert: Alert) -> None:
        rule, risk_origins = alert.rule, self.last_risk_origins
        risk = Risk.from_outlook(alert.outlook) if alert.outlook else None
        if alert.is_open:
            self.episodes[rule] = Episode(alert, risk)
            risk_origins[rule] = max(int(alert.origin.timestamp()), risk_origins.get(rule, 0))
        else:
            self.episodes.pop(rule, None)
            risk_origins.pop(rule, None)
        if alert.cancellation and risk:
            self.cancelled_risks[rule] = risk

    def create_alert(
        self,
        rule: str,
        status: AlertStatus,
        sites: Sites,
        *,
        now: int | None = None,
        outlook: Outlook | None = None,
        sensor_fault: CauseName | None = None,
        cancellation: Intervention | None = None,
        reason: LapseReason = LapseReason.OUTDATED,
    ) -> Alert:
        """Create and record the next alert of `rule`, issued at `now` or else `published_at`."""
        now = self.published_at if now is None else now
        last = self.episodes[rule].last_alert if status != "raised" else None
        episode_key = f"{self._get_identity()}\n{rule}\n{self.origin}".encode()
        episode_id = last.episode if last else hashlib.sha256(episode_key).hexdigest()[:24]
        sequence = last.sequence + 1 if last else 1
        if outlook:
            expires = outlook.end
        elif last and last.expires <= (last.previous_issued_at or last.issued_at):
            # The previous alert had expired and was not delivered, so delivery must skip this too.
            expires = last.expires
        else:
            event_time = self.origin + now - self.published_at  # In a replay, far in the past.
            expires = datetime.fromtimestamp(event_time + DEFAULT_TTL_SECONDS, UTC)
        alert = Alert(
            id=f"{episode_id}-{sequence}",
            episode=episode_id,
            sequence=sequence,
            status=status,
            rule=rule,
            station=self.subject,
            timezone=self.timezone,
            origin=datetime.fromtimestamp(self.origin, UTC),
            issued_at=datetime.fromtimestamp(now, UTC),
            previous_issued_at=last.issued_at if last else None,
            expires=expires,
            outlook=outlook or (last.outlook if last else None),
            headline="",
            description="",
            sensor_fault=sensor_fault,
            cancellation=cancellation,
            **self._describe_location(sites, last),
        )
        alert.headline, alert.description = format_alert_text(alert, reason)
        self.record_alert(alert)
        return alert

    def _is_cancelled(self, evaluator: RuleEvaluator, risk: Risk, published: Risk | None) -> bool:
        """A cancelled period raises no alert again, unless its peak rises significantly."""
        cancelled = self.cancelled_risks.get(evaluator.name)
        return (
            cancelled is not None
            and risk.start < cancelled.end
            and risk.end > cancelled.start
            and not (published and published.start < cancelled.end)
            and not evaluator.has_peak_risen(cancelled, risk)
        )

    def _get_identity(self) -> str:
        return self.subject

    def _describe_location(self, sites: Sites, last: Alert | None) -> dict[str, Any]:
        site = sites.get(self.subject) or Site()
        return {"name": site.name, "latitude": site.latitude, "longitude": site.longitude}


def is_from_area_alerter(alert: Alert) -> bool:
    return alert.outlook is not None and alert.outlook.pollutant is not None


def select_last_alerts(alerts: Iterable[Alert]) -> Iterable[Alert]:
    """Return each series' last alert and last cancellation, in order of publication."""
    last_alerts: dict[object, Alert] = {}
    for alert in alerts:
        key = alert.series, alert.area is None, alert.cancellation is None
        last_alerts.pop(key, None)
        last_alerts[key] = alert
    return last_alerts.values()


def create_alert_message(alert: Alert) -> Message:
    payload = alert.model_dump_json().encode()
    return Message(ALERTS, alert.subject.encode(), payload, label=alert.status)
