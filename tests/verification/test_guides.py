"""Runs every command and example of the verification and Python guides."""

import re
import shlex
import uuid
from pathlib import Path

import pytest

from helpers import verification
from helpers.archives import archive_and_score_forecasts, create_readings_archive
from helpers.commands import invoke_cli
from helpers.polling import wait_until
from helpers.web import serve_api
from smogcast.notebook import ApiError, Client
from smogcast.runtime.settings import Settings

GUIDES_DIRECTORY = Path(__file__).parents[2] / "docs/guides"
READINGS = verification.generate_local_readings(day_count=45)


def list_examples(name, language):
    """Return each section's code blocks in `language`, joined, by heading."""
    sections = re.split(r"^## (.*)\n", (GUIDES_DIRECTORY / name).read_text(), flags=re.MULTILINE)
    blocks = (re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL) for text in sections[2::2])
    return {key: "".join(code) for key, code in zip(sections[1::2], blocks, strict=True) if code}


COMMANDS, PYTHON_EXAMPLES = (
    list_examples("verification.md", "sh"),
    list_examples("python.md", "python"),
)


@pytest.fixture(autouse=True)
def _write_input_files(_isolate_environment):
    READINGS.to_csv("readings.csv", index=False)
    verification.create_daily_forecasts(READINGS, 3).to_csv("daily.csv", index=False)
    verification.create_hourly_forecasts(READINGS, 5).to_parquet("cmaq.parquet")
    Path("stations.csv").write_text("station,area,timezone\nroof,City,CET\npark,City,CET\n")


def archive_published_forecasts():
    archive = create_readings_archive(READINGS)
    outputs = [
        invoke_cli("forecast", "readings.csv", "--until", f"2024-02-0{day}T09:00") for day in (1, 2)
    ]
    archive_and_score_forecasts(archive, "".join(outputs).encode().splitlines())


@pytest.mark.parametrize("heading", COMMANDS)
def test_verification_guide_commands_print_results_and_write_outputs(heading):
    if "smogcast skill" in COMMANDS[heading]:
        archive_published_forecasts()
    for line in COMMANDS[heading].splitlines():
        _, command, *arguments = shlex.split(line)
        assert ("roof" if command == "forecast" else "persistence") in invoke_cli(
            command, *arguments
        )
        if "--out" in arguments:
            assert Path(arguments[arguments.index("--out") + 1]).stat().st_size > 1000


def test_verification_guide_csv_example_is_scored():
    Path("ours.csv").write_text(*list_examples("verification.md", "csv").values())
    options = "--from", "2024-02-01", "--compare", "ours=ours.csv", "--out", "out.csv"
    assert re.search(r"\nours +1 ", invoke_cli("backtest", "readings.csv", *options))


def run_python_example(heading, url=None):
    namespace = {}
    exec(PYTHON_EXAMPLES[heading].replace("http://127.0.0.1:8725", str(url)), namespace)
    return namespace


def test_python_guide_has_no_untested_example():
    assert list(PYTHON_EXAMPLES) == ["Forecast and plot", "Backtest", "Train", "A running daemon"]


def test_python_guide_forecast_example_keeps_the_time_zone_and_plots_one_station():
    names = run_python_example("Forecast and plot")
    assert (len(names["hours"]), names["roof"]["daily"]["timezone"]) == (96, "Etc/GMT-1")
    assert [axes.get_title("left") for axes in names["figure"].axes] == ["roof"]
    assert Path("roof.png").read_bytes().startswith(b"\x89PNG")


def test_python_guide_backtest_example_scores_comparison_and_rule():
    backtest = run_python_example("Backtest")["backtest"]
    assert backtest.report.scores.set_index("method").loc["ours", "mae"] == pytest.approx(
        3, abs=1e-3
    )
    assert backtest.report.alerts.table[["rule", "threshold"]].to_numpy().tolist() == [["smog", 50]]
    assert "observed" in backtest.forecasts
    assert "By area" in Path("backtest.html").read_text()


@pytest.mark.slow
def test_python_guide_training_example_forecasts_with_the_new_model():
    event = run_python_example("Train")["hours"].attrs["forecasts"]["roof"]
    assert f'"{event["model"]}"' in Path("model/manifest.json").read_text()


def has_archived_forecast(client):
    try:
        return len(client.list_forecasts("roof")) and len(client.list_readings("roof")) == 30
    except ApiError:
        return False


def test_python_guide_client_example_reads_back_the_sent_readings(redis_url, monkeypatch):
    monkeypatch.setattr("smogcast.notebook.client.PAGE_SIZE", 7)
    monkeypatch.setattr("smogcast.notebook.client.SEND_BATCH_SIZE", 50)
    settings = Settings(redis=redis_url, topic_prefix=f"test-{uuid.uuid4().hex}", partitions=1)
    with serve_api(settings, "forecaster", "latest", "archiver") as http:
        url = f"http://127.0.0.1:{http.base_url.port}"
        with Client(url) as client:
            assert client.send_readings(READINGS[:60]) == 60
            wait_until(lambda: has_archived_forecast(client))
            expected = READINGS[:60].query("station == 'roof'")
            assert client.list_readings("roof")["pm25"].tolist() == expected["pm25"].tolist()
            with pytest.raises(ApiError, match=r"404.*'cellar'") as error:
                client.get_forecast("cellar")
            assert error.value.status_code == 404
        names = run_python_example("A running daemon", url)
    assert (names["stations"]["station"].tolist(), len(names["hours"])) == (["park", "roof"], 48)
    with Client(url) as client, pytest.raises(ApiError, match="Is `smogcast run` running"):
        client.list_stations()
