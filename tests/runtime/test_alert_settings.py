"""The settings for alert rules and receivers."""

import re
from pathlib import Path

import pytest

from smogcast.domain.errors import SmogcastError
from smogcast.runtime.settings import load_settings

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs" / "guides"
WEBHOOK_TABLE = '[receivers.x]\nwebhook = "https://example.org/hunter2"\n'


def test_load_settings_with_manual_examples_succeeds():
    text = "".join((DOCS_DIRECTORY / name).read_text() for name in ("alerts.md", "delivery.md"))
    Path("smogcast.toml").write_text("\n".join(re.findall(r"```toml\n(.*?)```", text, re.DOTALL)))
    settings = load_settings()
    assert (len(settings.rules), len(settings.receivers)) == (3, 2)


def test_receiver_secret_from_environment_is_merged_with_file(monkeypatch):
    Path("smogcast.toml").write_text(f"{WEBHOOK_TABLE}stations = [1001]")
    monkeypatch.setenv("SMOGCAST_RECEIVERS", '{"x": {"secret": "sixteen letters!"}}')
    receiver = load_settings().receivers["x"]
    assert (receiver.get_signing_keys()[0], receiver.stations) == (b"sixteen letters!", {"1001"})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('index = "mars"', "us-epa-2024, china-2012"),
        ('[rules.x]\ncategory = "Bad"', "rules.x: 'Bad' is not a category.*Hazardous"),
        ('[rules.x]\ncategory = "Unhealthy"\nthreshold = 5', "not both"),
        ("[rules.x]\nprobability = 60", "probability.*less than 1"),
        ("[rules.x]\nleads = [24, 6]", "must be ascending from 1"),
        ("[rules.x]\ntreshold = 50", "treshold: unknown name"),
        ("[rules.stale]", "reserved for stale alerts"),
        ("[receivers.x]", "either webhook or apprise"),
        (WEBHOOK_TABLE, "needs a secret"),
        (f'{WEBHOOK_TABLE}secret = "whsec_hunter2xx"', "Base64"),
        (f'{WEBHOOK_TABLE}secret = "{"hunter2" * 3}"\nrules = ["smog"]', "no rule 'smog'"),
        ('[receivers.x]\nwebhook = "example.org/hunter2"', "must be a URL"),
        ('[receivers.x]\nwebhook = "https://[hunter2]/"', "must be a URL"),
    ],
)
def test_invalid_rule_or_receiver_is_rejected_without_leaking_secrets(text, expected_message):
    Path("smogcast.toml").write_text(text)
    with pytest.raises(SmogcastError, match=expected_message) as raised:
        load_settings()
    assert "hunter2" not in str(raised.value)
