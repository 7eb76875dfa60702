"""The routes that rate several pollutants, for stations and for areas."""

import csv
import io
from pathlib import Path

import pytest

from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.synthetic_data import format_hour, generate_readings, get_hour_timestamp
from helpers.web import (
    CURRENT_HOUR,
    create_current_forecast,
    fetch_all_items,
    publish_forecasts,
    serve_api,
)
from smogcast.domain.sliding_window import SlidingWindow
from smogcast.domain.station_controls import encode_controls
from smogcast.domain.station_events import StationControl
from smogcast.domain.variables import COLUMNS, POLLUTANTS
from smogcast.streaming.records import Checkpoint, Patch
from smogcast.streaming.redis_client import connect_redis
from smogcast.streaming.state.keys import CONTROLS_ENTRY
from smogcast.streaming.state.store import RedisStateStore
from smogcast.streaming.topics import FORECASTER

SITES = "station,area,latitude,longitude\na,Zürich,1,1\nb,Zürich,2,2\nc,Zürich,3,3\nd,=Basel,4,4\n"


def read_csv(client, path, **parameters):
    response = client.get(path, params={"format": "csv", **parameters}).raise_for_status()
    return list(csv.DictReader(io.StringIO(response.text)))


def store_forecaster_entries(settings, entries):
    with connect_redis(settings.redis.get_secret_value()) as redis:
        patches = [Patch(name, None, data) for name, data in entries.items()]
        store = RedisStateStore(redis, settings.namespace, FORECASTER, "", "")
        assert store.save(Checkpoint(0, None, 0, patches, is_snapshot=True))


def encode_window(**series):
    """Each series ends at the current hour."""
    window = SlidingWindow(origin := get_hour_timestamp(CURRENT_HOUR))
    window.origins = [origin] * len(POLLUTANTS)
    for pollutant, values in series.items():
        for age, value in enumerate(reversed(values)):
            window.get_mutable_row(origin - age * 3600)[COLUMNS[pollutant]] = value
    return window.to_bytes()


@pytest.fixture
def client(streams_settings):
    Path("s.csv").write_text(SITES, encoding="utf-8")
    with serve_api(streams_settings, "latest", stations=Path("s.csv")) as client:
        yield client


def test_overview_ranks_by_worst_current_pollutant(client, streams_bus):
    publish_forecasts(
        streams_bus,
        client,
        create_current_forecast("a", 20),
        create_current_forecast("a", 900, CURRENT_HOUR - 7, pollutant="pm10"),
        create_current_forecast("b", 5),
        create_current_forecast("b", 150, pollutant="o3"),
        create_current_forecast("c", 180, pollutant="o3"),
        create_current_forecast("d", 400, CURRENT_HOUR - 7),
        create_current_forecast("d", 20, pollutant="no2"),
    )
    overview = client.get("stations").json()
    rows = {item["station"]: item for item in overview["items"]}
    assert (list(rows), overview["by_level"]) == (["c", "b", "a", "d"], [1, 1, 1, 1, 0, 0])
    assert overview["pollutants"] == ["pm25", "pm10", "no2", "o3"]
    day = rows["b"]["days"][1]
    assert (day["pollutant"], day["value"], day["missing"]) == (
        "o3",
        119,
        ["pm10", "so2", "no2", "co"],
    )
    assert [(item["pollutant"], item["value"]) for item in day["sub_indices"]] == [
        ("o3", 119),
        ("pm25", 28),
    ]
    assert day["probabilities"] == pytest.approx([0, 0, 1, 0, 0, 0], abs=0.001)
    assert (rows["c"]["status"], rows["c"]["pollutant"], rows["c"]["medians"][0]) == (
        "current",
        "o3",
        180,
    )
    assert rows["d"]["statuses"] == {"pm25": "stale", "no2": "current"}
    assert (
        client.get("forecasts/rated", params={"station": "b"}).json()["days"] == rows["b"]["days"]
    )

    points = client.get("map").json()
    assert points["pollutant"] == ["no2", "pm25", "o3", "o3"]
    assert points["value"] == [rows[name]["days"][1]["value"] for name in points["station"]]
    assert client.get("map", params={"pollutant": "pm25"}).json()["level"] == [-1, -1, 0, 1]
    selected = fetch_all_items(client, "stations", station=["a", "c", "x"], area="Zürich")
    assert [item["station"] for item in selected] == ["c", "a"]

    row = read_csv(client, "stations", station="b")[0]
    assert (row["index"], row["area"], row["tomorrow_pollutant"]) == ("us-epa-2024", "Zürich", "o3")
    assert (row["tomorrow_limit"], row["tomorrow_probability"]) == ("137.42", "1.0")


@pytest.mark.parametrize(("ahead_count", "tomorrow"), [(2, "2020-03-02"), (3, "2020-03-03")])
def test_ranking_uses_one_date_while_stations_pass_midnight(
    client, streams_bus, ahead_count, tomorrow
):
    medians_by_date = {"2020-03-01": 5, "2020-03-02": 20, "2020-03-03": 100}
    forecasts = [
        create_current_forecast(name, [20, 100] * 24, 24)
        if number < ahead_count
        else create_current_forecast(name, [5, 20] * 24, 23)
        for number, name in enumerate("abcd")
    ]
    publish_forecasts(streams_bus, client, *forecasts)
    assert {item["tomorrow"] for item in fetch_all_items(client, "stations")} == {tomorrow}
    points = client.get("map").json()
    assert set(points["concentration"]) - {0} == {medians_by_date[tomorrow]}
    assert points["level"].count(-1) == ahead_count - 2
    assert {row["tomorrow_date"] for row in read_csv(client, "stations")} - {""} == {tomorrow}


def test_overview_rates_summaries_stored_without_days(client, streams_bus, streams_settings):
    publish_forecasts(streams_bus, client, create_current_forecast("a", 40))
    expected, redis = (
        client.get("stations").json(),
        connect_redis(streams_settings.redis.get_secret_value()),
    )
    assert redis.delete(*redis.keys(f"{{{streams_settings.namespace}.latest:*}}:days")) == 1
    assert client.get("stations").json() == expected


def test_area_is_rated_by_worst_station_or_mean(client, streams_bus):
    forecasts = [create_current_forecast("a", 10), create_current_forecast("b", 50)]
    publish_forecasts(
        streams_bus, client, *forecasts, create_current_forecast("c", 300, CURRENT_HOUR - 7)
    )
    basel, zurich = fetch_all_items(client, "areas", limit=1)
    assert (basel["area"], basel["days"], basel["today"]) == ("=Basel", [], None)
    assert (zurich["method"], zurich["station_count"], zurich["rated_station_count"]) == (
        "worst",
        3,
        2,
    )
    assert zurich["days"][1]["concentration"] == pytest.approx(50, abs=0.01)
    details = client.get("areas/outlook", params={"area": "Zürich", "method": "mean"}).json()
    assert (details["stations"], details["days"][1]["concentration"]) == (["a", "b", "c"], 30)
    assert [item["area"] for item in fetch_all_items(client, "areas", search="zur")] == ["Zürich"]
    rows = read_csv(client, "areas")
    assert (rows[0]["area"], rows[1]["tomorrow_value"]) == ("'=Basel", "137")
    assert client.get("areas/outlook", params={"area": "Bern"}).status_code == 404
    assert client.get("areas/outlook", params={"area": "=Basel"}).json()["now"] is None


def test_earlier_forecast_is_rated_with_pollutants_of_its_time(client, streams_bus):
    forecasts = [
        create_current_forecast("a", median, hour, format_hour(hour), pollutant)
        for pollutant, hour, median in [("pm25", 4, 5), ("o3", 3, 150), ("o3", 5, 300)]
    ]
    archive = create_readings_archive(generate_readings(["a"], hour_count=10))
    archive_and_score_forecasts(archive, [message.value for message in forecasts])
    publish_forecasts(streams_bus, client, *forecasts)
    rated = client.get("forecasts/rated", params={"station": "a", "origin": format_hour(4)}).json()
    assert (rated["pollutants"], rated["days"][1]["concentration"]) == (["pm25", "o3"], 150)


def test_forecast_csv_has_statistics_of_each_leads_day(client, streams_bus):
    publish_forecasts(streams_bus, client, create_current_forecast("a", [7, 9] * 24, 20))
    rows = read_csv(client, "forecasts/latest", station="a")
    expected = [("2020-03-01", "7.0")] * 4 + [("2020-03-02", "9.0")] * 24 + [("", "")] * 20
    assert [(row["date"], row["day_mean_q50"]) for row in rows] == expected


def test_every_index_rates_empty_and_partial_networks(client, streams_bus):
    indices = {index["name"]: index for index in client.get("indices").json()}
    assert indices["uk-daqi"]["tables"]["o3"] == {"averaging": "max_8h", "upper": [100, 160, 240]}
    assert [band["upper"] for band in indices["who-2021"]["bands"]] == [15, None]
    for forecasts in ([], [create_current_forecast("a", 900, pollutant="co")]):
        publish_forecasts(streams_bus, client, *forecasts)
        for name in indices:
            for path in ("stations", "map", "areas"):
                assert client.get(path, params={"index": name}).status_code == 200
    assert client.get("stations", params={"index": "uk-daqi"}).json()["items"][0]["days"] == []


def test_present_is_rated_by_served_pollutants_without_stuck_ones(
    client, streams_bus, streams_settings
):
    windows = {
        "window:a": encode_window(pm25=[9, 10], o3=[120, 130], no2=[400, 500]),
        "window:b": encode_window(pm25=[19, 20], o3=[200] * 20),
    }
    store_forecaster_entries(streams_settings, windows)
    forecasts = (
        create_current_forecast(name, 9, pollutant=item) for name in "ab" for item in ("pm25", "o3")
    )
    publish_forecasts(streams_bus, client, *forecasts)
    rows = fetch_all_items(client, "stations", index="europe-2024", order="name")
    assert [(row["now"]["pollutant"], row["now"]["category"]) for row in rows] == [
        ("o3", "Poor"),
        ("pm25", "Moderate"),
    ]
    query = {"area": "Zürich", "index": "europe-2024", "method": "mean"}
    now = client.get("areas/outlook", params=query).json()["now"]
    assert [(item["pollutant"], item["concentration"]) for item in now["sub_indices"]] == [
        ("o3", 130),
        ("pm25", 15),
    ]


def test_routes_follow_renamed_and_retired_stations(client, streams_bus, streams_settings):
    publish_forecasts(streams_bus, client, *(create_current_forecast(name, 9) for name in "abc"))
    controls = {
        "a": StationControl(status="renamed", renamed_to="e"),
        "b": StationControl(status="retired"),
    }
    entries = {CONTROLS_ENTRY: encode_controls(controls), "window:e": encode_window(pm25=[5, 6])}
    store_forecaster_entries(streams_settings, entries)
    for station in "ae":
        query = {"station": station}
        assert client.get("forecasts/latest", params=query).json()["station"] == "e"
        assert client.get("window", params=query).json()["values"]["pm25"][-1] == 6
        assert [item["station"] for item in fetch_all_items(client, "stations", **query)] == ["e"]
    response = client.get("forecasts/latest", params={"station": "b"})
    assert (response.status_code, response.json()["cause"]) == (404, "retired")
    assert client.get("forecasts/origins", params={"station": "b"}).status_code == 200
    assert client.get("areas/outlook", params={"area": "Zürich"}).json()["stations"] == ["c", "e"]
    stations = fetch_all_items(client, "stations", area="Zürich")
    assert sorted(item["station"] for item in stations) == ["c", "e"]
