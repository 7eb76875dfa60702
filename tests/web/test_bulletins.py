"""Area alerts and bulletins from the daemon's roles to receivers, the API and the commands."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from standardwebhooks import Webhook
from typer.testing import CliRunner

from helpers.alerts import WEBHOOK_SECRET, create_webhook_receiver, run_http_receiver
from helpers.areas import AREA_RULE, POLLUTED, AreaDriver, create_hour, write_area_stations
from helpers.commands import build_cli_environment, invoke_cli, parse_json_lines
from helpers.polling import wait_until
from helpers.synthetic_data import generate_readings
from helpers.web import CURRENT_HOUR, serve_api
from smogcast.cli.main import app
from smogcast.daemon.alerter.commands import create_override_message
from smogcast.domain.alerts import Intervention
from smogcast.runtime.settings import load_settings
from smogcast.runtime.settings.alerts import Rule
from smogcast.web.alerts.bulletin_page import render_bulletin_page

AREA = "North/<b>市"
BULLETIN_PATH = "bulletins/North%2F%3Cb%3E%E5%B8%82"
AUTHORSHIP = {"author": "Duty forecaster", "note": "Rain is <i>due</i>."}
on_streams = pytest.mark.parametrize("settings", ["streams"], indirect=True)


@pytest.fixture
def serve_area(settings, bus, tmp_path, monkeypatch):
    """Return a function that runs the roles, after a polluted hour in the area."""
    for name, value in build_cli_environment(settings).items():
        monkeypatch.setenv(name, value)
    bus.send(create_hour(CURRENT_HOUR, POLLUTED))
    options = {
        "stations": write_area_stations(tmp_path / "stations.csv", AREA),
        "rules": {"city": Rule(**AREA_RULE), "local": Rule(stations=["a"])},
        "bulletin_hour": 0,
    }
    return lambda **overrides: serve_api(settings, "alerter", "delivery", **options | overrides)


def wait_for_items(client, path, count):
    return wait_until(
        lambda: len(items := client.get(path).json().get("items", [])) == count and items
    )


def list_received(server):
    events = (Webhook(WEBHOOK_SECRET).verify(body, headers) for headers, body in server.requests)
    return sorted(
        (event.get("rule", "bulletin"), event.get("sequence") or event["revision"])
        for event in events
    )


def test_area_events_reach_subscribers_and_api_and_can_be_changed(serve_area, bus, settings):
    assert not settings.kafka or len({bus.get_partition(key) for key in (b"a", b"b", b"c")}) > 1
    with run_http_receiver() as city, run_http_receiver() as station:
        receivers = {
            "city": create_webhook_receiver(city, areas=[AREA], topics=["alerts", "bulletins"]),
            "station": create_webhook_receiver(station, stations=["a"]),
        }
        with serve_area(receivers=receivers) as client:
            alerts = {alert["rule"]: alert for alert in wait_for_items(client, "alerts", 2)}
            (bulletin,) = wait_for_items(client, "bulletins", 1)
            assert client.get(BULLETIN_PATH).json() == bulletin
            assert client.get("alerts", params={"area": AREA}).json()["total"] == 2
            assert client.get("alerts", params={"station": "a"}).json()["items"] == [
                alerts["local"]
            ]

            cap = ElementTree.fromstring(client.get(f"alerts/{alerts['city']['id']}.cap").content)
            area = {
                element.tag.partition("}")[2]: element.text for element in cap.find(".//{*}area")
            }
            assert (list(area), area["areaDesc"]) == (["areaDesc", "polygon", "geocode"], AREA)
            ring = [list(map(float, pair.split(","))) for pair in area["polygon"].split()]
            assert ring == alerts["city"]["area"]["polygon"]

            request = {"area": AREA, "day": "tomorrow", "category": "Good"} | AUTHORSHIP
            revised = client.post("overrides", json=request).raise_for_status().json()
            assert [day["category"] for day in revised["days"]] == ["Unhealthy", "Good"]
            assert "Good tomorrow" in client.get(BULLETIN_PATH, params={"format": "text"}).text
            for alert in alerts.values():
                response = client.post("cancellations", json={"id": alert["id"]} | AUTHORSHIP)
                assert response.json()["cancellation"]["author"] == "Duty forecaster"
            wait_until(lambda: (len(city.requests), len(station.requests)) == (4, 2))
    assert list_received(city) == [("bulletin", 1), ("bulletin", 2), ("city", 1), ("city", 2)]
    assert list_received(station) == [("local", 1), ("local", 2)]


@on_streams
def test_commands_print_override_cancel_and_resend(serve_area, monkeypatch):
    with run_http_receiver() as server:
        server.get_status = lambda: 400
        receiver = {"webhook": server.url, "secret": WEBHOOK_SECRET, "topics": ["bulletins"]}
        monkeypatch.setenv("SMOGCAST_RECEIVERS", json.dumps({"desk": receiver}))
        with serve_area(receivers=load_settings().receivers) as client:
            alert, other = wait_for_items(client, "alerts", 2)
            assert parse_json_lines(invoke_cli("alerts", "--json")) == [alert, other]
            (bulletin,) = wait_for_items(client, "bulletins", 1)
            assert parse_json_lines(invoke_cli("bulletin", "--json")) == [bulletin]
            (letter,) = wait_until(lambda: parse_json_lines(invoke_cli("undelivered", "--json")))
            assert (letter["receiver"], letter["id"]) == ("desk.bulletins", bulletin["id"])
            server.get_status = lambda: 200
            invoke_cli("undelivered", "--resend")
            assert list_received(server) == [("bulletin", 1)] * 2

            output = invoke_cli(
                "override", AREA, "today", "moderate", "--note", "Wind.", "--author", "X"
            )
            assert "Moderate today, Unhealthy tomorrow (amended)" in output
            assert invoke_cli("bulletin", "--area", AREA, "--date", bulletin["date"]) == output
            assert "is cancelled" in invoke_cli("cancel", alert["episode"], "--note", "Wind.")
            result = CliRunner().invoke(app, ["cancel", alert["id"], "--note", "Again."])
            assert "already closed" in str(result.exception)
            _, row = invoke_cli("alerts").splitlines()
            assert row.startswith(other["id"])


@on_streams
def test_invalid_requests_are_refused_and_page_escapes_text(serve_area, page):
    override = {"area": AREA, "day": "today", "category": "Good"} | AUTHORSHIP
    with serve_area() as client:
        wait_for_items(client, "bulletins", 1)
        for change, status_code in (
            ({"area": "other"}, 404),
            ({"day": "2001-01-01"}, 422),
            ({"category": "Fine"}, 422),
            ({"note": " "}, 422),
            ({"author": "a\nb"}, 422),
        ):
            assert client.post("overrides", json=override | change).status_code == status_code
        assert client.post("cancellations", json={"id": "0"} | AUTHORSHIP).status_code == 404
        assert client.get(BULLETIN_PATH, params={"date": "2001-01-01"}).status_code == 404
        assert client.post("overrides", json=override).json()["revision"] == 2

        page.set_viewport_size({"width": 320, "height": 600})
        page.goto(f"{client.base_url}{BULLETIN_PATH}?format=html")
        assert page.inner_text("h1") == AREA
        assert page.inner_text(".note") == AUTHORSHIP["note"]
        assert page.locator(".rating strong").all_inner_texts() == ["Good", "Unhealthy"]
        assert page.locator("polyline").bounding_box()["width"] > 150
        assert page.locator("html").evaluate("element => element.scrollWidth") == 320


def test_page_of_earlier_day_has_notice():
    driver = AreaDriver({})
    (bulletin,) = driver.send_hours([8])
    (revised,) = driver.send(
        create_override_message(bulletin, bulletin.date, "Hazardous", Intervention.create("X", "Y"))
    )
    origin = revised.origin.timestamp()
    pages = [render_bulletin_page(revised, origin + hours * 3600) for hours in (15, 16)]
    assert ["issued on an earlier day" in text for text in pages] == [False, True]


def test_bulletin_from_files_rates_every_measured_pollutant(tmp_path):
    readings = generate_readings("abc", hour_count=81)[["station", "time", "pm25", "o3"]]
    readings.assign(o3=readings["o3"] + 250).to_csv("readings.csv", index=False)
    (bulletin,) = parse_json_lines(invoke_cli("bulletin", "readings.csv", "--json"))
    assert (bulletin["area"], bulletin["date"]) == ("All stations", "2020-03-04")
    forecast = bulletin["days"][0]["forecast"]
    assert (forecast["pollutants"], forecast["pollutant"]) == (["pm25", "o3"], "o3")
    stations_path = write_area_stations(tmp_path / "sites.csv", "Town")
    arguments = ["--stations", stations_path, "--until", "2020-03-03T08:00Z"]
    assert invoke_cli("bulletin", "readings.csv", *arguments).startswith(
        "Town air quality, Tue 3 Mar"
    )


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ("a,\nb,", {"default": ("station", None)}),
        ("a,Town\nb,Town", {"area": ("area", None)}),
        ("a,Town\nb,", {"area": ("area", None), "default": ("station", {"b"})}),
    ],
)
def test_init_writes_rules_that_cover_every_station(rows, expected):
    Path("sites.csv").write_text(f"station,area\n{rows}")
    invoke_cli("init", "--stations", "sites.csv")
    rules = load_settings().rules
    assert {name: (rule.scope, rule.stations) for name, rule in rules.items()} == expected
