"""The responses of the API routes."""

import csv
import io
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from threading import Event
from urllib.parse import unquote
from xml.etree import ElementTree

import numpy as np
import pytest

from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.polling import read_topic_events, wait_until
from helpers.synthetic_data import create_reading_messages, format_hour, generate_readings
from helpers.web import (
    CURRENT_HOUR,
    SPECIAL_STATION_IDS,
    create_current_forecast,
    fetch_all_items,
    get_from_root,
    publish_forecasts,
    serve_api,
)
from smogcast.application.factories import connect_bus
from smogcast.daemon.monitoring.station_status import STATION_STATUSES
from smogcast.domain.air_quality_index import INDICES
from smogcast.domain.variables import VARIABLES
from smogcast.model_store.decisions import Decision
from smogcast.model_store.promotion import initialize_store
from smogcast.model_store.store import ModelStore
from smogcast.streaming.reconnect import run_stage
from smogcast.streaming.records import Message
from smogcast.streaming.topics import FORECASTS, READINGS, REJECTED
from smogcast.web.alerts.cap import ATOM_NAMESPACE, CAP_NAMESPACE

API_PAGE_PATH = Path(__file__).parents[2] / "docs/reference/http-api.md"
JSON_LINES_HEADERS = {"Content-Type": "application/x-ndjson"}


def parse_csv_rows(response):
    assert response.headers["content-type"] == "text/csv; charset=utf-8"
    return list(csv.DictReader(io.StringIO(response.text)))


def list_station_ids(client, **parameters):
    return [item["station"] for item in fetch_all_items(client, "stations", **parameters)]


def test_posted_readings_produce_forecast_window_and_rejections(settings, bus, forecaster):
    readings, stop = generate_readings(["顺义"], hour_count=30), Event()
    out_of_range_template = b'{"station": "new", "time": "%s", "pm25": -999}'
    lines = [message.value for message in create_reading_messages(readings)] + [
        out_of_range_template % format_hour(hour).encode() for hour in (0, 1)
    ]
    with serve_api(settings, "latest") as client, ThreadPoolExecutor(1) as executor:
        initial_readiness = get_from_root(client, "/ready")
        assert initial_readiness.status_code == 503
        expected_checks = {"redis": True, "bus": True, "forecaster": False, "stages": True}
        assert initial_readiness.json() == {"ready": False, "degraded": True} | expected_checks
        executor.submit(run_stage, forecaster, partial(connect_bus, settings), stop)
        try:
            wait_until(lambda: get_from_root(client, "/ready").is_success)
            response = client.post(
                "readings", content=b"\r\n".join(lines), headers=JSON_LINES_HEADERS
            )
            assert (response.status_code, response.json()) == (202, {"accepted": 32})
            get_latest = partial(client.get, "forecasts/latest", params={"station": "顺义"})
            wait_until(lambda: get_latest().json().get("origin") == format_hour(29))
            wait_until(lambda: client.get("rejected").json()["total"] == 2)
            wait_until(lambda: list_station_ids(client) == ["顺义", "new"])
            get_window = partial(client.get, "window", params={"station": "顺义", "hours": 31})
            wait_until(lambda: get_window().json()["time"][-1] == format_hour(29))
        finally:
            stop.set()

        assert get_latest().json() == wait_until(lambda: read_topic_events(bus, FORECASTS)[6:])[0]
        measured = readings["pm25"].astype(float).round(1).tolist()
        assert get_window().json()["values"]["pm25"] == [None, *measured]
        rated_station, new_station = fetch_all_items(client, "stations", index="india-2014")
        assert rated_station["now"]["concentration"] == pytest.approx(
            np.mean(measured[-24:]), abs=0.01
        )
        assert (new_station["status"], new_station["days"]) == ("waiting", [])
        cause = client.get("forecasts/latest", params={"station": "new"}).json()["cause"]
        assert (
            fetch_all_items(client, "stations", station="new")[0]["no_forecast"]["cause"] == cause
        )
        newest, oldest = fetch_all_items(client, "rejected", limit=1)
        assert (newest["cause"], "pm25=-999" in newest["reason"]) == ("impossible_value", True)
        assert [json.loads(item["message"])["time"] for item in (oldest, newest)] == [
            format_hour(0),
            format_hour(1),
        ]
        assert fetch_all_items(client, "rejected", per_station=1) == [newest]
        assert (newest["station"], newest["station_count"]) == ("new", 2)
        assert fetch_all_items(client, "rejected", station="顺义") == []


def test_overview_ranks_by_concentration_and_leaves_stale_stations_unrated(settings, bus):
    Path("s.csv").write_text("station,name,latitude,longitude\nmid,São Paulo,-23.5,-46.6\n")
    with serve_api(settings, "latest", stations=Path("s.csv")) as client:
        publish_forecasts(
            bus,
            client,
            create_current_forecast("worst", 2, CURRENT_HOUR - 1),
            create_current_forecast("clean", 5),
            create_current_forecast("mid", 35.5),
            create_current_forecast("worst", 300),
            create_current_forecast("behind", 400, CURRENT_HOUR - 7),
            create_current_forecast("stopped", 3, issued_at=format_hour(CURRENT_HOUR - 7)),
        )
        assert list_station_ids(client, limit=2) == ["worst", "mid", "clean", "behind", "stopped"]
        overview = client.get("stations").json()
        assert overview["by_level"] == [1, 0, 1, 0, 0, 1]
        assert overview["by_status"] == dict.fromkeys(STATION_STATUSES, 0) | {
            "current": 3,
            "stale": 2,
        }
        tomorrow = overview["items"][1]["days"][1]
        assert (tomorrow["category"], tomorrow["value"]) == ("Unhealthy for sensitive groups", 101)
        assert tomorrow["chances"] == pytest.approx([1, 0.5, 0, 0, 0], abs=0.01)
        assert [(item["days"], item["now"]) for item in overview["items"][3:]] == [([], None)] * 2
        assert (
            list_station_ids(client, search=" SAO p")
            == list_station_ids(client, level=2)
            == ["mid"]
        )
        assert list_station_ids(client, status="stale") == ["behind", "stopped"]
        assert list_station_ids(client, order="name") == [
            "behind",
            "clean",
            "mid",
            "stopped",
            "worst",
        ]
        points = client.get("map").json()
        assert (points["name"], points["latitude"], points["level"]) == (
            ["São Paulo"],
            [-23.5],
            [2],
        )


def test_overview_counts_match_rows_at_band_boundaries(streams_settings, streams_bus):
    indices = {name: index for name, index in INDICES.items() if index.sub_index_pollutants}
    boundaries = {bound for index in indices.values() for bound in index.get_upper_bounds()}
    medians = sorted(boundary + step for boundary in boundaries for step in (0, 0.05, 0.1))
    with serve_api(streams_settings, "latest") as client:
        publish_forecasts(
            streams_bus,
            client,
            *(create_current_forecast(str(median), median) for median in medians),
        )
        for name, index in indices.items():
            overview = client.get("stations", params={"index": name}).json()
            levels = [index.get_band_index(median) for median in reversed(medians)]
            assert [item["days"][1]["level"] for item in overview["items"]] == levels
            assert overview["by_level"] == np.bincount(levels, minlength=len(index.bands)).tolist()


def test_hourly_index_rates_each_day_by_peak_hour(streams_settings, streams_bus):
    medians = np.full(48, 10.0)
    medians[[3, 4, 28]] = 60, 100, 500  # Today's last hour, tomorrow's first, and day 3.
    with serve_api(streams_settings, "latest", index="europe-2024") as client:
        publish_forecasts(streams_bus, client, create_current_forecast("a", medians, hour=20))
        overview = client.get("stations").json()
        assert [day["category"] for day in overview["items"][0]["days"]] == ["Poor", "Very poor"]
        assert overview["by_level"] == [0, 0, 0, 0, 1, 0]


def test_special_station_ids_are_escaped_in_json_csv_xml_and_headers(streams_settings, streams_bus):
    with serve_api(streams_settings, "latest", "alerter") as client:
        publish_forecasts(
            streams_bus,
            client,
            *(create_current_forecast(name, 300) for name in SPECIAL_STATION_IDS),
        )
        assert sorted(list_station_ids(client)) == sorted(SPECIAL_STATION_IDS)
        expected_cells = {
            name: f"'{name}" if name == "=1+1" else name for name in SPECIAL_STATION_IDS
        }
        rows = parse_csv_rows(client.get("stations", params={"format": "csv"}))
        assert {row["station"] for row in rows} == set(expected_cells.values())
        for name, cell in expected_cells.items():
            response = client.get("forecasts/latest", params={"station": name, "format": "csv"})
            assert [row["station"] for row in parse_csv_rows(response)] == [cell] * 48
            filename = response.headers["content-disposition"].removeprefix(
                "attachment; filename*=UTF-8''"
            )
            assert filename.isascii()
            assert set(filename).isdisjoint('<>"/;= ')
            assert unquote(filename) == f"smogcast-{name}.csv"

        wait_until(lambda: client.get("alerts").json().get("total") == len(SPECIAL_STATION_IDS))
        assert client.get("activity").json()["open_alerts"] == len(SPECIAL_STATION_IDS)
        wait_until(lambda: client.get("activity").json()["alerter_running"])
        (alert,) = fetch_all_items(client, "alerts", station="顺义")
        assert alert["headline"].startswith("顺义")
        feed = ElementTree.fromstring(client.get("alerts.atom").content)
        links = [
            link.get("href")
            for link in feed.iterfind(f"{{{ATOM_NAMESPACE}}}entry/{{{ATOM_NAMESPACE}}}link")
        ]
        documents = [ElementTree.fromstring(client.get(link).content) for link in links]
        assert sorted(
            document.findtext(f".//{{{CAP_NAMESPACE}}}areaDesc") for document in documents
        ) == sorted(SPECIAL_STATION_IDS)


def test_past_forecasts_and_skill_are_read_from_archive(streams_settings, streams_bus):
    readings = generate_readings(["a"], hour_count=60).assign(pm25=np.float32(50))
    messages = [
        create_current_forecast("a", 40 + hour % 2, hour, format_hour(hour)) for hour in range(10)
    ]
    archive_and_score_forecasts(
        create_readings_archive(readings), [message.value for message in messages]
    )
    with serve_api(streams_settings, "latest") as client:
        publish_forecasts(streams_bus, client, messages[-1])
        actual = fetch_all_items(client, "forecasts", station="a", limit=3)
        expected = [json.loads(message.value) for message in messages]
        for field in ("id", "origin", "quantiles", "daily"):
            assert [item[field] for item in actual] == [item[field] for item in expected]

        unescaped_url = (
            "forecasts/origins?station=a&from=2020-03-01T10:00+08:00&to=2020-03-01T03:00Z"
        )
        assert client.get(unescaped_url).json()["items"] == [format_hour(2), format_hour(3)]
        first_page = client.get("forecasts", params={"station": "a", "format": "csv", "limit": 9})
        (row, *other_rows) = parse_csv_rows(get_from_root(client, first_page.links["next"]["url"]))
        assert (row["origin"], row["time"], row["q50"], len(other_rows)) == (
            format_hour(9),
            format_hour(10),
            "41.0",
            47,
        )
        rated = client.get(
            "forecasts/rated", params={"station": "a", "origin": format_hour(4)}
        ).json()
        assert rated["days"][1]["concentration"] == 40

        (score,) = fetch_all_items(client, "skill")
        assert (score["hours"], score["mae"], score["persistence_mae"]) == (480, 9.5, 0)
        assert len(fetch_all_items(client, "skill", by="lead", limit=20)) == 48
        assert fetch_all_items(client, "skill", station="other") == []


def test_models_routes_list_champion_and_decisions(streams_settings):
    with serve_api(streams_settings) as client:
        assert fetch_all_items(client, "models") == []
        assert not client.get("activity").json()["alerter_running"]
        initialize_store(store := ModelStore(streams_settings.models_url, "pm25"), None)
        store.record_decision(Decision(action="refuse", version="other", reason="it was no better"))
        (version,) = fetch_all_items(client, "models")
        assert (version["name"], version["champion"]) == (store.read_state().champion, True)
        assert (
            fetch_all_items(client, "models/decisions", limit=1)[0]["reason"] == "it was no better"
        )


def test_event_stream_sends_only_new_matching_records(settings, bus):
    expected = create_current_forecast("a", 20)
    query = {"station": "a", "topic": ["forecasts", "rejected"]}
    bus.send([create_current_forecast("a", 10, CURRENT_HOUR - 1)])
    with serve_api(settings) as client, client.stream("GET", "events", params=query) as response:
        bus.send([create_current_forecast("b", 30), expected])
        lines = (line for line in response.iter_lines() if line and not line.startswith(":"))
        assert [next(lines), next(lines)] == [
            "event: forecasts",
            f"data: {expected.value.decode()}",
        ]
        bus.send([Message(REJECTED, b"a", b'{"reason":\n"why"}')])
        assert [next(lines) for _ in range(3)] == [
            "event: rejected",
            'data: {"reason":',
            'data: "why"}',
        ]


def test_sse_connection_limit_is_released_on_disconnect(streams_settings, monkeypatch):
    monkeypatch.setattr("smogcast.web.dependencies.MAX_EVENT_STREAMS", 1)

    def get_stream_status():
        with client.stream("GET", "events") as response:
            return response.status_code

    with serve_api(streams_settings) as client:
        with client.stream("GET", "events"):
            assert get_stream_status() == 429
        wait_until(lambda: get_stream_status() == 200)


def test_post_with_any_invalid_event_publishes_nothing(streams_settings, streams_bus):
    reading = {"station": "a", "time": format_hour(0), "pm25": 5}
    json_headers = {"Content-Type": "application/json; charset=utf-8"}
    cases = [
        (422, "Item 2: pm2.5: unknown name", {"json": [reading, reading | {"pm2.5": 1}]}),
        (422, "timezone", {"json": reading | {"time": "2020-03-01T00:00:00"}}),
        (
            422,
            "Item 1",
            {"content": json.dumps(reading | {"pm25": np.nan}), "headers": json_headers},
        ),
        (
            422,
            "Item 1",
            {"content": json.dumps(reading | {"station": "\ud800"}), "headers": json_headers},
        ),
        (422, "Line 3 is not JSON", {"content": "{}\n\n{", "headers": JSON_LINES_HEADERS}),
        (422, "not JSON", {"content": "[" * 100_000, "headers": json_headers}),
        (415, "Content-Type", {"data": reading}),
        (413, "10,000", {"json": [reading] * 10_001}),
        (413, "", {"content": b" " * (8 * 2**20 + 1), "headers": json_headers}),
    ]
    with serve_api(streams_settings) as client:
        for expected_status, expected_text, request in cases:
            response = client.post("readings", **request)
            assert (response.status_code, expected_text in response.text) == (
                expected_status,
                True,
            ), response.text
        assert read_topic_events(streams_bus, READINGS) == []
        body_with_bom = json.dumps(reading).encode("utf-8-sig")
        assert (
            client.post("readings", content=body_with_bom, headers=json_headers).status_code == 202
        )
        assert read_topic_events(streams_bus, READINGS) == [reading]


def test_invalid_request_returns_status_and_reason(streams_settings):
    cases = {
        "forecasts/latest": (422, "station: Field required"),
        "forecasts/latest?station=nobody": (404, "it is unknown"),
        "window?station=nobody": (404, "no window"),
        "stations?limit=501": (422, "limit"),
        "stations?index=aqi": (422, "us-epa-2024"),
        "forecasts?station=a&to=2020-03-01": (422, "to: "),
        "forecasts?station=a&from=2010-01-01T00:00Z&to=2020-01-01T00:00Z": (422, "366 days"),
        "forecasts?station=a&from=2021-01-01T00:00Z&to=2020-01-01T00:00Z": (422, "after"),
        "alerts/none.cap": (404, "No open"),
        "events?topic=readings": (422, "topic"),
    }
    with serve_api(streams_settings) as client:
        for path, (expected_status, expected_text) in cases.items():
            response = client.get(path)
            assert (response.status_code, expected_text in response.json()["detail"]) == (
                expected_status,
                True,
            ), path


def test_manual_documents_every_route(streams_settings):
    page = API_PAGE_PATH.read_text()
    with serve_api(streams_settings) as client:
        paths = get_from_root(client, "/openapi.json").json()["paths"]
    routes = [
        path.removeprefix("/api/v1").replace("{message}", "ID").replace("{area}", "AREA")
        for path in paths
    ]
    assert len(routes) > 15
    assert [route for route in routes if f" {route}`" not in page] == []


def test_openapi_schema_names_are_independent_of_class_names(streams_settings):
    expected = {"Accepted", "Activity", "Band", "Day", "Hours", "Overview", "Points", "Rating"}
    expected |= {"RatedForecast", "Readiness", "Rejected", "Scale", "Score", "Station", "Version"}
    expected |= {"Page_Rejected_", "Page_Score_", "Page_Version_"}
    with serve_api(streams_settings) as client:
        schemas = get_from_root(client, "/openapi.json").json()["components"]["schemas"]
    assert expected <= schemas.keys()


def test_dashboard_variable_labels_cover_registry(streams_settings):
    with serve_api(streams_settings) as client:
        labels = get_from_root(client, "/variables.json").json()
    assert (tuple(labels), labels["no2"]) == (VARIABLES, "NO₂")
