"""Loading, validation and documentation of the settings."""

from pathlib import Path

import pytest

from smogcast.domain.errors import ConfigurationError
from smogcast.runtime.settings import Settings, load_settings

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def test_load_settings_prefers_flags_then_environment_then_file(monkeypatch):
    Path("smogcast.toml").write_text('batch = 1\npartitions = 1\ngroup = "file"')
    monkeypatch.setenv("SMOGCAST_BATCH", "2")
    monkeypatch.setenv("SMOGCAST_PARTITIONS", "2")
    settings = load_settings(batch=3, partitions=None)
    assert (settings.batch, settings.partitions, settings.group) == (3, 2, "file")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        ("kafak = 1", "kafak: unknown"),
        ('kafka = "x"', "host:port"),
        ("=", "smogcast.toml"),
        ('redis = "secret"', "URL"),
    ],
)
def test_load_settings_with_invalid_value_raises_without_quoting_it(line, expected_message):
    Path("smogcast.toml").write_text(line)
    with pytest.raises(ConfigurationError, match=expected_message) as raised:
        load_settings()
    assert "secret" not in str(raised.value)


def test_every_setting_appears_in_manual():
    manual = "".join(path.read_text() for path in DOCS_DIRECTORY.rglob("*.md"))
    assert [name for name in Settings.model_fields if f"`{name}`" not in manual] == []


def test_load_settings_with_misspelled_name_suggests_setting(monkeypatch):
    monkeypatch.setenv("SMOGCAST_SERVICE_HOST", "10.0.0.1")
    monkeypatch.setenv("SMOGCAST_REDIS_PORT_6379_TCP", "tcp://10.0.0.1:6379")
    load_settings()
    Path("smogcast.toml").write_text("partition = 3")
    with pytest.raises(ConfigurationError, match=r"Did you mean partitions\?"):
        load_settings()
    monkeypatch.setenv("SMOGCAST_KAFKA_BROKERS", "broker:9092")
    with pytest.raises(ConfigurationError, match=r"Did you mean SMOGCAST_KAFKA\?"):
        load_settings()
    monkeypatch.setenv("SMOGCAST_KAFAK", "broker:9092")
    with pytest.raises(
        ConfigurationError, match=r"KAFAK is not a setting. Did you mean SMOGCAST_KAFKA\?"
    ):
        load_settings()


@pytest.mark.parametrize(
    ("feed", "expected_name"),
    [
        (
            {"source": "openaq", "stations": ["openaq-8", 2178], "rename": {"8": "roof"}},
            "openaq-26df00cb",
        ),
        ({"source": "airnow", "stations": [60370016, "mx01"]}, "airnow-1db0901d"),
        (
            {"source": "sensor-community", "near": [48.8, 9.2], "radius_km": 3},
            "sensor-community-0952c6e9",
        ),
        (
            {
                "source": "mqtt",
                "url": "mqtt://user@broker:1883",
                "topics": "air/+",
                "station": "roof",
            },
            "mqtt-30bf6759@broker:1883",
        ),
    ],
)
def test_feed_name_matches_stored_hash(feed, expected_name):
    assert Settings(feeds=[feed]).feeds[0].name == expected_name
