import re
import runpy
from pathlib import Path

import pytest

from smogcast.domain.air_quality_index import AirQualityIndex
from smogcast.domain.index_tables import Band, Table, Term
from smogcast.runtime.settings import Settings

INDEX_DEFINITIONS = (AirQualityIndex, Band, Table, Term)

GENERATOR_PATH = Path(__file__).parents[2] / "docs/generate_reference.py"


@pytest.fixture(scope="module")
def pages():
    return runpy.run_path(str(GENERATOR_PATH))["render_pages"]()


def test_reference_pages_match_generator_output(pages):
    for path, expected in pages.items():
        assert path.read_text(encoding="utf-8") == expected, "Run docs/generate_reference.py."


def test_indices_guide_describes_every_field_of_a_table():
    guide = (Path(__file__).parents[2] / "docs/guides/indices.md").read_text(encoding="utf-8")
    names = {*AirQualityIndex.model_fields, *Band.model_fields, *Table.model_fields}
    assert [name for name in names if not re.search(rf"`{name}`|\b{name} = ", guide)] == []


def test_settings_reference_describes_every_setting(pages):
    (page,) = (text for path, text in pages.items() if path.name == "settings.md")
    schema = Settings.model_json_schema()
    for model in (schema, *schema["$defs"].values()):
        if model.get("title") in [definition.__name__ for definition in INDEX_DEFINITIONS]:
            continue
        for name, field in model.get("properties", {}).items():
            assert field.get("description"), name
            assert f"| `{name}` |" in page
