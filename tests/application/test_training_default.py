import pandas as pd
import pytest

from helpers.forecasting import STARTER_ARTIFACT
from helpers.synthetic_data import generate_readings
from smogcast.application.offline import TrainingRequest, should_fine_tune_starter
from smogcast.forecasting.data.history import History
from smogcast.model_store.manifest import TrainingSpan

DEFAULT_REQUEST = TrainingRequest(None, None, None, None, None, None, None, 0, False)
READINGS = generate_readings(["roof"], hour_count=100)


@pytest.mark.parametrize(
    ("options", "span_days", "seen_count", "expected"),
    [
        ({}, 700, 40, True),
        ({"window": 720, "horizon": 48}, 700, 1, True),
        ({}, 740, 1, False),
        ({}, 700, 60, False),
        ({"network": "conv-gru-attention"}, 700, 1, False),
        ({"parent": "model"}, 700, 1, False),
        ({"domain_randomization": True}, 700, 1, False),
        ({"window": 48}, 700, 1, False),
        ({"horizon": 72}, 700, 1, False),
    ],
)
def test_starter_is_fine_tuned_only_by_default_on_a_short_new_record(
    options, span_days, seen_count, expected
):
    last_row = READINGS[:1].assign(time=READINGS["time"][0] + pd.Timedelta(days=span_days))
    history = History(pd.concat([READINGS, last_row]), "pm25")
    spans = TrainingSpan.from_history(History(READINGS[:seen_count], "pm25"))
    starter = STARTER_ARTIFACT.manifest.model_copy(update={"trained_on": spans})
    request = DEFAULT_REQUEST._replace(**options)
    assert should_fine_tune_starter(request, history, starter) is expected
