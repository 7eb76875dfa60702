"""Evaluates the rules and the bulletin schedule on a group's aligned forecasts."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache

from smogcast.daemon.alerter.bulletins import create_bulletin, get_local_time
from smogcast.daemon.alerter.episodes import Sites
from smogcast.daemon.alerter.evaluators import Evaluator, IndexRuleEvaluator, split_evaluators
from smogcast.daemon.alerter.forecast_buffer import MAX_FORECAST_AGE_SECONDS, BufferedForecast
from smogcast.daemon.alerter.formatting import LapseReason
from smogcast.daemon.alerter.group_state import GroupState
from smogcast.daemon.alerter.snapshot import Snapshot
from smogcast.domain.alerts import Alert
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.retraction import Retraction
from smogcast.domain.station_controls import StationControls, assign_areas
from smogcast.domain.stations import StationRegistry, group_stations_by_area
from smogcast.domain.timestamps import load_timezone
from smogcast.domain.variables import Pollutant
from smogcast.runtime.settings.alerts import AlertSettings

type Output = Alert | Bulletin


class GroupEvaluator:
    """Each method changes the `group` that it is given. `now` is Unix time in seconds."""

    def __init__(
        self, settings: AlertSettings, stations: StationRegistry, served: Collection[Pollutant]
    ) -> None:
        self._settings, self._registry, self._served = settings, stations, served
        self._evaluators = split_evaluators(settings, served)[1]
        self.wait_seconds = settings.area_wait_minutes * 60
        self._get_read_pollutants = lru_cache(100_000)(self._list_read_pollutants)
        self._listed_sites: Sites = {}
        self.sites: Sites = {}
        self.controls: StationControls = {}
        self._areas: Mapping[str, tuple[str, ...]] = {}

    def refresh_stations(self, controls: StationControls) -> None:
        self._registry.refresh()
        if self._registry.sites is not self._listed_sites or controls != self.controls:
            self._listed_sites, self.controls = self._registry.sites, controls
            self.sites = assign_areas(self._listed_sites, controls)
            self._areas = group_stations_by_area(self.sites)

    def get_members(self, group: GroupState) -> Collection[str]:
        return self._areas.get(group.subject, ()) if group.is_area else (group.subject,)

    def release_snapshots(self, group: GroupState, now: int) -> Iterator[Snapshot]:
        """Yield the forecasts of each origin that the buffer releases, in order."""
        members, buffer = self.get_members(group), group.buffer
        expected = self._served if group.is_area else self._get_read_pollutants(group.subject)
        while buffer.release_next_origin(members, expected, now, self.wait_seconds):
            if snapshot := self._create_snapshot(group):
                yield snapshot

    def prepare_snapshots(self, snapshots: Sequence[Snapshot]) -> None:
        """Rate a batch's snapshots together, which is much faster than one at a time."""
        if any(isinstance(item, IndexRuleEvaluator) for item in self._evaluators.values()):
            Snapshot.rate_all(snapshots)

    def apply_snapshot(
        self, group: GroupState, snapshot: Snapshot, now: int, *, publish: bool
    ) -> Iterator[Output]:
        """Call once for each released snapshot, in order."""
        is_new = group.accept_origin(snapshot.origin, now, snapshot.timezone) and publish
        yield from self._apply_rules(group, snapshot, is_new=is_new)
        if publish and group.is_area:
            yield from self._issue_bulletin(group, snapshot, snapshot.origin, now)

    def issue_overdue_bulletin(self, group: GroupState, now: int) -> Iterator[Bulletin]:
        """Issue the bulletin from earlier forecasts if those of the bulletin's hour are late."""
        is_live = 0 <= now - group.buffer.released_origin <= MAX_FORECAST_AGE_SECONDS
        time = int(now - self.wait_seconds)
        today = datetime.fromtimestamp(time, load_timezone(group.timezone)).date()
        is_missing = group.is_area and is_live and today not in group.bulletin_dates
        if (
            is_missing
            and not group.buffer.is_awaiting(now)
            and (snapshot := self._create_snapshot(group))
        ):
            yield from self._issue_bulletin(group, snapshot, time, now)

    def lapse_outdated(self, group: GroupState, now: int, *, is_expired: bool) -> Iterator[Alert]:
        """Close the episodes of changed rules and removed areas, which may get no more input."""
        is_gone = is_expired or not self.get_members(group)
        for rule, (last_alert, _) in list(group.episodes.items()):
            evaluator = self._evaluators.get(rule)
            if is_gone or not (evaluator and evaluator.matches_alert(last_alert)):
                yield group.create_alert(rule, "lapsed", self.sites, now=now)

    def lapse_retracted(
        self, group: GroupState, retractions: Mapping[str, Retraction], now: int
    ) -> Iterator[Alert]:
        """Close the episodes that have no risk without the retracted PM2.5 forecasts."""
        rules = {
            rule
            for retraction in retractions.values()
            for rule in group.find_retracted_rules(retraction)
            if (risk := group.episodes[rule].published_risk) and risk.pollutant == "pm25"
        }
        snapshot = self._create_snapshot(group, retractions) if rules else None
        for rule in sorted(rules & self._evaluators.keys()):
            if not (snapshot and _has_risk(group, self._evaluators[rule], snapshot)):
                reason = LapseReason.RETRACTED
                yield group.create_alert(rule, "lapsed", self.sites, now=now, reason=reason)

    def _list_read_pollutants(self, station_id: str) -> list[Pollutant]:
        evaluators = [item for item in self._evaluators.values() if item.covers_subject(station_id)]
        return [name for name in self._served if any(e.reads_pollutant(name) for e in evaluators)]

    def _create_snapshot(
        self, group: GroupState, retractions: Mapping[str, Retraction] = {}
    ) -> Snapshot | None:
        forecasts = [
            entry.forecast
            for entry in group.buffer.get_current(self.get_members(group))
            if self._is_usable(entry, group.buffer.released_origin, retractions)
        ]
        return (
            Snapshot(group.buffer.released_origin, forecasts, self._settings) if forecasts else None
        )

    def _is_usable(
        self, entry: BufferedForecast, origin: int, retractions: Mapping[str, Retraction]
    ) -> bool:
        station_id = entry.forecast.station
        retraction = retractions.get(station_id) if entry.forecast.pollutant == "pm25" else None
        if retraction and retraction.contains_origin(entry.origin):
            return False
        control = self.controls.get(station_id)
        return control is None or not (
            control.status in ("retired", "renamed")
            or entry.forecast.issued_at.timestamp() < control.reset_at
            or any(map(control.find_maintenance, (entry.origin, origin)))
        )

    def _apply_rules(
        self, group: GroupState, snapshot: Snapshot, *, is_new: bool
    ) -> Iterator[Alert]:
        # The other pollutants must not clear an episode whose own has no healthy sensor.
        unmeasured_rules = {
            rule
            for rule, (_, risk) in group.episodes.items()
            if risk and risk.pollutant not in snapshot.pollutants
        }
        if is_new:
            yield from group.lapse_episodes(self._evaluators, self.sites, unmeasured_rules)
        for rule, evaluator in self._evaluators.items():
            if not evaluator.covers_subject(group.subject, is_area=group.is_area):
                continue
            result = snapshot.evaluate_rule(evaluator)
            if rule in group.episodes and (not result or rule in unmeasured_rules):
                group.last_risk_origins[rule] = max(group.last_risk_origins[rule], snapshot.origin)
            if result:
                probability = evaluator.rule.get_probability_threshold(snapshot.has_weather)
                sites = self.sites if is_new else None
                if alert := group.apply_rule(
                    evaluator, snapshot.origin, *result, probability, sites
                ):
                    yield alert

    def _issue_bulletin(
        self, group: GroupState, snapshot: Snapshot, time: int, now: int
    ) -> Iterator[Bulletin]:
        """Issue the bulletin of the local day of `time`, if it is due and does not exist."""
        hour = self._settings.bulletin_hour
        today = datetime.fromtimestamp(time, load_timezone(snapshot.timezone)).date()
        is_due = time >= get_local_time(today, hour, snapshot.timezone)
        if (
            is_due
            and today not in group.bulletin_dates
            and (bulletin := create_bulletin(group.subject, snapshot, today, hour, now))
        ):
            group.record_bulletin(bulletin)
            yield bulletin


def _has_risk(group: GroupState, evaluator: Evaluator, snapshot: Snapshot) -> bool:
    result = snapshot.evaluate_rule(evaluator)
    probability = evaluator.rule.get_probability_threshold(snapshot.has_weather)
    published = group.episodes[evaluator.name].published_risk
    return bool(result and evaluator.compute_risk(snapshot.origin, *result, probability, published))
