"""`GET /readings`."""

from helpers.archives import create_readings_archive
from helpers.forecaster_driver import WindowMeanModel
from helpers.pipeline import run_stages
from helpers.synthetic_data import create_reading_messages, format_hour, generate_readings
from helpers.web import fetch_all_items, serve_api
from smogcast.daemon.forecaster.processor import Forecaster
from smogcast.domain.stations import StationRegistry


def test_archived_readings_are_paginated_and_validated(streams_settings, streams_bus):
    table = generate_readings(["=a", "b"], 24 * 40, missing_fraction=0.1)
    create_readings_archive(table)
    streams_bus.send(create_reading_messages(table[-4:]))
    run_stages(streams_settings, Forecaster([WindowMeanModel()], StationRegistry()))
    period = {"station": "=a", "from": format_hour(20), "to": format_hour(50)}
    with serve_api(streams_settings) as client:
        items = fetch_all_items(client, "readings", limit=7, **period)
        assert [item["time"] for item in items] == [format_hour(hour) for hour in range(20, 51)]
        expected = table[table["station"] == "=a"]["pm25"][20:51].fillna(-1).tolist()
        assert [item["values"]["pm25"] or -1 for item in items] == expected

        csv = client.get("readings", params=period | {"format": "csv"})
        assert csv.text.splitlines()[1].startswith(f'"\'=a","{format_hour(20)}"')
        recent = fetch_all_items(client, "readings", station="b")
        assert (len(recent), recent[-1]["time"]) == (7 * 24 + 1, format_hour(24 * 40 - 1))
        assert client.get("readings", params={"station": "unknown"}).status_code == 404
        for end in (format_hour(19), format_hour(24 * 400)):
            assert client.get("readings", params=period | {"to": end}).status_code == 422
