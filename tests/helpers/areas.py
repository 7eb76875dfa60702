"""Complete forecasts for an area's stations, and a driver of both alerter stages without a bus."""

import json
from collections import defaultdict
from types import SimpleNamespace

from helpers.synthetic_data import create_forecast_payload, get_hour_timestamp
from smogcast.daemon.alerter.area_processor import AreaAlerter
from smogcast.daemon.alerter.processor import Alerter
from smogcast.domain.alerts import Alert
from smogcast.domain.bulletins import Bulletin
from smogcast.domain.stations import Site, StationRegistry
from smogcast.domain.timestamps import get_local_days
from smogcast.runtime.settings.alerts import AlertSettings
from smogcast.streaming.records import Message, Record
from smogcast.streaming.topics import ALERTS, AREAS, BULLETINS, FORECASTS

AREA = "Lake City"
SITES = {
    "a": Site("A", 40.0, 116.0, "UTC", AREA),
    "b": Site("B", 40.2, 116.1, "UTC", AREA),
    "c": Site("C", 40.1, 116.4, "UTC", AREA),
}
AREA_RULE = {"scope": "area", "probability": 0.5, "clear_hours": 3}
CLEAN, POLLUTED = 5, 80
"""PM2.5 in µg/m³: Good and Unhealthy on the US index."""
START_SECONDS = get_hour_timestamp(24 * 400)
"""The driver's initial clock, which makes the forecasts' hours a replay."""


def create_area_forecast(
    station, hour, today=CLEAN, tomorrow=None, *, pollutant="pm25", timezone="UTC", health=None
):
    """Return a forecast whose days have these medians, and a spread of 10% of them."""
    medians = [today, today if tomorrow is None else tomorrow]
    forecast = json.loads(create_forecast_payload(station, hour, today, "m", today / 10, pollutant))
    quantiles = {
        name: [round(median * values[0] / today, 2) for median in medians]
        for name, values in forecast["quantiles"].items()
    }
    dates = get_local_days(get_hour_timestamp(hour), timezone, 2)[0]
    forecast["daily"] = {"timezone": timezone, "dates": list(map(str, dates))}
    forecast["daily"] |= dict.fromkeys(("quantiles", "max_8h", "max_1h"), quantiles)
    if health:
        forecast["inputs"]["health"] = health
    return Message(FORECASTS, station.encode(), json.dumps(forecast).encode())


def create_hour(hour, *medians, stations="abc", **options):
    return [create_area_forecast(station, hour, *medians, **options) for station in stations]


def write_area_stations(path, area=AREA):
    rows = [f"{key},{site.latitude},{site.longitude},UTC,{area}" for key, site in SITES.items()]
    path.write_text("\n".join(["station,latitude,longitude,timezone,area", *rows]))
    return path


def summarize_alerts(events):
    """Return the status and the origin's hour of each alert."""
    return [
        (event.status, (int(event.origin.timestamp()) - get_hour_timestamp(0)) // 3600)
        for event in events
        if isinstance(event, Alert)
    ]


def select_bulletins(events):
    return [event for event in events if isinstance(event, Bulletin)]


class AreaDriver:
    """Runs both stages on one partition. Each method returns the events that it published."""

    def __init__(self, rules=None, served=("pm25",), sites=SITES, **settings):
        self.now, self.served, self.registry = (
            START_SECONDS,
            served,
            StationRegistry.from_sites(sites),
        )
        self.stored, self.topics = defaultdict(dict), defaultdict(list)
        self.bus = SimpleNamespace(
            get_partition=lambda key, topic: 0,
            get_partition_count=lambda topic: 1,
            read_history=self.topics.__getitem__,
            read_remote_state=lambda stage, topic, names, _: [
                [self.stored[stage][name]] if name in self.stored[stage] else [] for name in names
            ],
        )
        self.restart({"city": AREA_RULE} if rules is None else rules, **settings)

    def restart(self, rules=None, **settings):
        """Restore both stages from the stored entries and the topics, optionally with new rules."""
        if rules is not None:
            self.settings = AlertSettings(rules=rules, **settings)
        arguments = self.settings, self.registry, self.served
        self.stages = Alerter(*arguments), AreaAlerter(*arguments)
        self.states = {}
        for stage in self.stages:
            self.states[stage] = {0: stage.restore_state(self.stored[stage.name])}
            stage.restore_from_outputs(self.states[stage], self.bus)

    def send(self, *messages):
        """Process forecasts, and messages for the areas topic."""
        events, (alerter, area_alerter) = [], self.stages
        pending = [message for message in messages if message.topic == AREAS]
        forecasts = [message for message in messages if message.topic == FORECASTS]
        outputs = self._process_messages(alerter, forecasts)
        pending += [message for message in outputs if message.topic == AREAS]
        events += self._commit(alerter, outputs)
        return events + self._commit(area_alerter, self._process_messages(area_alerter, pending))

    def send_hours(self, hours, *medians, **options):
        return self.send(*(m for hour in hours for m in create_hour(hour, *medians, **options)))

    def advance_clock(self, seconds):
        """Run the area alerter's timer `seconds` later."""
        self.now += seconds
        stage = self.stages[1]
        return self._commit(stage, stage.handle_timer(self.now, self.states[stage]))

    def run_audits(self):
        return [
            event
            for stage in self.stages
            for event in self._commit(
                stage, stage.audit_outputs(self.now, self.states[stage], self.bus)
            )
        ]

    def _process_messages(self, stage, messages):
        records = [Record(0, 0, self.now * 1000, m.key, m.value) for m in messages]
        return stage.process_batch(records, self.states[stage], self.bus, publish=True)

    def _commit(self, stage, outputs):
        entries = self.stored[stage.name]
        for name, _, data in self.states[stage][0].take_patches(snapshot=False):
            entries.pop(name, None)
            entries |= {name: data} if data else {}
        for topic, key, value, *_ in outputs:
            self.topics[topic].append(Record(0, 0, self.now * 1000, key, value))
        event_types = {ALERTS: Alert, BULLETINS: Bulletin}
        return [
            event_types[m.topic].model_validate_json(m.value) for m in outputs if m.topic != AREAS
        ]
