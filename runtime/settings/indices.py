"""The air-quality index, the user's own indices, and how an area's stations are combined."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, Field, field_validator, model_validator

from smogcast.domain.air_quality_index import INDICES, AirQualityIndex
from smogcast.domain.joint_probability import AreaMethod

IndexName = Annotated[str, Field(pattern=r"^[a-z0-9_-]{1,60}$")]


class IndexSettings(BaseModel, use_attribute_docstrings=True):
    index: Annotated[str, AfterValidator(str.lower)] = "us-epa-2024"
    """The air-quality index of the rules and of the dashboard."""
    indices: dict[IndexName, AirQualityIndex] = {}
    """Your own [indices](../guides/indices.md#your-own-index), by lower-case name."""
    area_method: AreaMethod = "worst"
    """Whether an area is rated by its worst station, or by the mean of its stations."""

    @field_validator("indices", mode="before")
    @classmethod
    def _add_names(cls, indices: Any) -> Any:
        if not isinstance(indices, dict):
            return indices
        return {
            name: fields | {"name": name} if isinstance(fields, dict) else fields
            for name, fields in indices.items()
        }

    @model_validator(mode="after")
    def _validate_index_names(self) -> Self:
        if duplicates := self.indices.keys() & INDICES.keys():
            raise ValueError(f"indices.{min(duplicates)}: this name belongs to a built-in index")
        self.get_index()
        return self

    @property
    def available_indices(self) -> dict[str, AirQualityIndex]:
        return INDICES | self.indices

    def get_index(self, name: str | None = None) -> AirQualityIndex:
        """Return the index `name`, by default the `index` setting. Raises ValueError."""
        name, indices = (name or self.index).lower(), self.available_indices
        if name not in indices:
            raise ValueError(f"index: {name[:40]!r} must be one of {', '.join(indices)}")
        return indices[name]
