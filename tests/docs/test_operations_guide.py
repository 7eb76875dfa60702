"""Runs every command of docs/guides/operations.md, in order, against a daemon."""

import re
import shlex
import uuid
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from helpers.commands import invoke_cli
from helpers.pipeline import export_settings, run_stages
from helpers.polling import wait_until
from helpers.roles import run_roles_in_thread
from helpers.synthetic_data import format_hour, generate_readings
from helpers.web import serve_api
from smogcast.application.factories import connect_bus
from smogcast.archive.archive import Archive
from smogcast.daemon.alerter.area_processor import AreaAlerter
from smogcast.daemon.alerter.processor import Alerter
from smogcast.streaming.topics import DELIVERED_TOPICS

GUIDE = (Path(__file__).parents[2] / "docs/guides/operations.md").read_text(encoding="utf-8")
ROLES = ["forecaster", "alerter", "archiver"]


def write_input_files():
    table = generate_readings(["roof"], 48)[["station", "time", "pm25"]]
    table["pm25"] = (table["pm25"].astype(float) + 150).round(1)
    table.loc[[3, 5], "pm25"] = 44.1, 47.2
    table.to_csv("provisional.csv", index=False)
    table.loc[3, "pm25"], table.loc[5, "flag"] = 12.5, "invalid"
    table.drop(7).to_csv("ratified.csv", index=False)
    Path("stations.csv").write_text("station,timezone,area\nroof,UTC,town\n")


@pytest.mark.parametrize(
    "settings", ["streams", pytest.param("kafka", marks=pytest.mark.slow)], indirect=True
)
def test_every_command_of_the_guide_works(settings, monkeypatch):
    blocks = [block.splitlines() for block in re.findall(r"```sh\n(.*?)```", GUIDE, re.S)]

    def run_next_block():
        return [invoke_cli(*shlex.split(line)[1:]) for line in blocks.pop(0)]

    write_input_files()
    settings.stations = Path("stations.csv")
    export_settings(monkeypatch, settings, stations=settings.stations)
    archive = Archive(settings.archive_directory)
    with run_roles_in_thread(ROLES, settings):
        invoke_cli("replay", "provisional.csv", "--from", format_hour(0))
        wait_until(lambda: len(archive.forecasts_table.read()) == 25)
        wait_until(lambda: len(archive.read_readings()) == 48)
        wait_until(lambda: len(archive.alerts_table.read()) and len(archive.bulletins_table.read()))

        assert run_next_block()[1] in GUIDE
        wait_until(lambda: len(archive.read_readings()) == 47)
        assert "withdrew 1 " in run_next_block()[0]
        wait_until(lambda: len(archive.read_readings()) == 46)

        assert not any("Exported 0" in output for output in run_next_block())
        assert pd.read_csv("march.csv")["pm25"][3] == 12.5
        assert len(pd.read_parquet("forecasts.parquet")) == 25 * 48
        assert pd.read_csv("verification.csv")["observed"].count() == 24 + 1
        bulletin = pd.read_csv("bulletins.csv", parse_dates=["date"]).iloc[0]
        assert archive.read_bulletins("town", bulletin["date"].date()) == [
            bulletin["event"].encode()
        ]
        assert "is intact" in run_next_block()[1]

    fields = {"home": Path("restored").absolute(), "topic_prefix": f"test-{uuid.uuid4().hex}"}
    export_settings(monkeypatch, restored := settings.model_copy(update=fields))
    run_next_block()
    with serve_api(restored) as client:  # No stage has run since the restore.
        forecast = client.get("forecasts/latest", params={"station": "roof"}).json()
        assert forecast["origin"] == format_hour(47)
        wait_until(lambda: client.get("alerts").is_success)
        assert [alert["station"] for alert in client.get("alerts").json()["items"]] == ["roof"]
    with closing(connect_bus(restored)) as bus:
        end_offsets = [bus.get_end_offsets(topic) for topic in DELIVERED_TOPICS]
        stations = restored.load_stations()
        run_stages(restored, Alerter(restored, stations), AreaAlerter(restored, stations))
        assert [bus.get_end_offsets(topic) for topic in DELIVERED_TOPICS] == end_offsets
    assert "Moved the previous data" in run_next_block()[0]
    assert re.search("Forecasts .* a day", run_next_block()[0])
    assert not blocks
