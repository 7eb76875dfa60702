"""The projection of the archive's growth in `smogcast doctor`."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from smogcast.application import diagnostics
from smogcast.archive.archive import Archive
from smogcast.archive.growth import Growth
from smogcast.runtime.settings import Settings

MB = 10**6


def check_archive(monkeypatch, free_bytes):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    return next(result[1:] for result in diagnostics.run_checks() if result[0] == "archive")


@pytest.mark.parametrize(("day_count", "status"), [(400, "ok"), (100, "note"), (10, "FAULT")])
def test_doctor_projects_full_disk_from_complete_days(monkeypatch, day_count, status):
    archive = Archive(Settings().archive_directory)
    archive.forecasts_table.directory.mkdir(parents=True)
    # The first and the last day are incomplete, and one in the future is misdated.
    for day, size in {100: 1, 101: 200, 102: 200, 103: 3, 10**5: 900}.items():
        with archive.forecasts_table.get_part_path(day, 0).open("wb") as file:
            file.truncate(size * MB)
    result, text = check_archive(monkeypatch, day_count * 200 * MB)
    assert result == status
    assert f"add 200.0 MB a day, without a limit. The disk will be full in {day_count} days" in text


def test_doctor_without_archive_estimates_from_stations_and_pollutants(monkeypatch):
    Path("stations.csv").write_text("station\n" + "\n".join(f"s{index}" for index in range(500)))
    monkeypatch.setenv("SMOGCAST_STATIONS", "stations.csv")
    monkeypatch.setenv("SMOGCAST_POLLUTANTS", "pm25,o3")
    result, text = check_archive(monkeypatch, 2760 * MB)
    assert result == "note"
    assert "will add about 27.6 MB a day" in text
    assert "full in 100 days" in text


@pytest.mark.parametrize(
    ("retention_days", "expected"), [(None, 100), (500, 100), (60, 600), (10, 1100)]
)
def test_retention_stops_only_the_growth_of_forecasts(retention_days, expected):
    growth = Growth(10, 1, stored_forecast_bytes=100, is_measured=True)
    assert growth.compute_days_until_full(1100, retention_days) == expected
