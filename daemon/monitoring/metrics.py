"""The Prometheus metrics. They cover every worker, so one scrape target is enough."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from itertools import accumulate, chain, pairwise
from types import SimpleNamespace
from typing import Any, get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from smogcast.daemon.delivery.dead_letters import STAGE_PREFIX
from smogcast.daemon.monitoring.system_status import SystemStatus, WorkerReports
from smogcast.model_store.decisions import Action, ChampionState
from smogcast.streaming.topics import ALERTS, BULLETINS, FORECASTS, REJECTED

type Samples = Mapping[Any, float]
"""Keyed by the label value, or by a tuple if the metric does not have exactly one label."""


class Metric(Enum):
    """The public name without `smogcast_`, the help text and the labels. `_total` is a counter."""

    SERVICE_UP = "service_up", "Whether the service could be read.", "service"
    STAGE_SERVED = "stage_served", "Whether every partition has a worker.", "stage"
    STAGE_LAG = "stage_lag_records", "Records not yet consumed.", "stage"
    RECORDS = "records_total", "Records processed.", "stage"
    BATCHES = "batches_total", "Batches committed.", "stage"
    STEP_SECONDS = "step_seconds_total", "Time spent in each worker step.", "stage", "step"
    FORECASTS = "forecasts_total", "Forecasts published.", "model"
    SKIPPED = "skipped_forecasts_total", "Hours that got no forecast on arrival.", "cause"
    REJECTIONS = "rejected_total", "Messages rejected.", "cause"
    ALERTS = "alerts_total", "Alert messages published.", "status"
    BULLETINS = "bulletins_total", "Bulletins published.", "status"
    COMPONENT_FAILING = "component_failing", "Whether the last attempt failed.", "component"
    UNDELIVERED_ALERTS = "undelivered_alerts", "Alerts in the dead-letter store.", "receiver"
    DELIVERIES = "deliveries_total", "Alerts processed, by outcome.", "receiver", "outcome"
    STATIONS = "stations", "Stations, by status.", "status"
    NEWEST_ORIGIN = "newest_origin_seconds", "The event time, as Unix time."
    OPEN_ALERTS = "open_alerts", "Open alert episodes."
    CHAMPION = "champion_info", "The promoted version.", "pollutant", "model", "pinned"
    SWAPS = "swaps_total", "Changes of champion."
    TRAINER_DECISIONS = "trainer_decisions_total", "Decisions recorded by the trainer.", "action"
    UNUSABLE_VERSIONS = "unusable_versions_total", "Versions that a worker failed to load."
    MAE = "skill_mae", "Mean absolute error over 7 days, in µg/m³.", "model"
    PERSISTENCE_MAE = "skill_persistence_mae", "MAE of persistence over 7 days.", "model"
    PINBALL = "skill_pinball", "Mean pinball loss over 7 days, in µg/m³.", "model"
    COVERAGE = "skill_coverage", "Coverage of the q10-q90 interval over 7 days.", "model"
    SCORED_HOURS = "skill_hours", "Forecast hours scored over 7 days.", "model"


def _collect_stage_samples(status: SystemStatus) -> Iterator[tuple[Metric, Samples]]:
    def select_counts(counter_name: str, key_slice: slice) -> Samples:
        totals: defaultdict[Any, float] = defaultdict(float)
        for stage in status.stages:
            for (name, label), count in stage.counts.items():
                if name == counter_name:
                    totals[(stage.name, label)[key_slice]] += count
        return totals

    by_stage, by_label, by_both = slice(0, 1), slice(1, 2), slice(0, 2)
    yield Metric.STAGE_SERVED, {stage.name: stage.is_served for stage in status.stages}
    yield Metric.STAGE_LAG, {stage.name: stage.lag for stage in status.stages}
    yield Metric.RECORDS, select_counts("records", by_stage)
    yield Metric.BATCHES, select_counts("batches", by_stage)
    yield Metric.STEP_SECONDS, select_counts("seconds", by_both)
    yield Metric.FORECASTS, select_counts(FORECASTS, by_label)
    yield Metric.SKIPPED, select_counts("skipped", by_label)
    yield Metric.REJECTIONS, select_counts(REJECTED, by_label)
    yield Metric.ALERTS, select_counts(ALERTS, by_label)
    yield Metric.BULLETINS, select_counts(BULLETINS, by_label)


def _collect_failure_samples(reports: WorkerReports) -> Iterator[tuple[Metric, Samples]]:
    failing = {failure.component: 1 for failure in reports.failures}
    yield Metric.COMPONENT_FAILING, dict.fromkeys(reports.counters_by_stage, 0) | failing
    yield Metric.UNDELIVERED_ALERTS, reports.undelivered_counts
    # Every outcome starts at 0, so that `increase()` detects its first occurrence.
    deliveries = {
        (name.removeprefix(STAGE_PREFIX), outcome): counters.counts.get(("deliveries", outcome), 0)
        for name, counters in reports.counters_by_stage.items()
        if name.startswith(STAGE_PREFIX)
        for outcome in ("delivered", "set_aside", "expired")
    }
    yield Metric.DELIVERIES, deliveries


def _collect_model_samples(status: SystemStatus) -> Iterator[tuple[Metric, Samples]]:
    champions, swap_count = {}, 0
    for pollutant, decisions in status.decisions.items():
        states = list(accumulate(decisions, ChampionState.apply_decision, initial=ChampionState()))
        champions[pollutant, states[-1].champion, str(states[-1].pinned is not None).lower()] = 1
        swap_count += sum(old.champion not in (None, new.champion) for old, new in pairwise(states))
    if decisions := list(chain(*status.decisions.values())):
        yield Metric.CHAMPION, champions
        yield Metric.SWAPS, {(): swap_count}
        counts = Counter(decision.action for decision in decisions if decision.as_of)
        trainer_actions = set(get_args(Action)) - {"add", "pin", "unpin"}
        yield Metric.TRAINER_DECISIONS, {action: counts[action] for action in trainer_actions}
        actions = [decision.action for decision in decisions if decision.trigger == "worker"]
        yield Metric.UNUSABLE_VERSIONS, {(): actions.count("refuse")}
    scores = status.skill_scores
    yield Metric.MAE, {score.group: score.mae for score in scores}
    yield Metric.PERSISTENCE_MAE, {score.group: score.persistence_mae for score in scores}
    yield Metric.PINBALL, {score.group: score.pinball for score in scores}
    yield Metric.COVERAGE, {score.group: score.coverage for score in scores}
    yield Metric.SCORED_HOURS, {score.group: score.hours for score in scores}


def render_metrics(status: SystemStatus, open_alert_count: int | None) -> bytes:
    """Render Prometheus's text format. A value that is unknown has no sample."""
    families = []
    for metric, samples in [
        (Metric.SERVICE_UP, {name: not error for name, error in status.errors_by_service.items()}),
        *_collect_stage_samples(status),
        *_collect_failure_samples(status.reports),
        (Metric.STATIONS, status.station_counts),
        (Metric.NEWEST_ORIGIN, {(): status.newest_origin} if status.newest_origin else {}),
        (Metric.OPEN_ALERTS, {} if open_alert_count is None else {(): open_alert_count}),
        *_collect_model_samples(status),
    ]:
        name, help_text, *label_names = metric.value
        family_type = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
        families.append(family := family_type(f"smogcast_{name}", help_text, labels=label_names))
        for labels, value in samples.items():
            family.add_metric([labels] if isinstance(labels, str) else labels, value)
    collector: Any = SimpleNamespace(collect=lambda: families)
    return generate_latest(collector)
