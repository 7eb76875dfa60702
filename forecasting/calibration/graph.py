"""Applies all calibrations in one graph, which runs outside the GIL and can run on a GPU.

Fitting calls the same functions with NumPy arrays.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

from smogcast.domain.quantiles import QUANTILE_LEVELS
from smogcast.forecasting.calibration.daily import apply_daily_calibration
from smogcast.forecasting.calibration.hourly import apply_hourly_calibration
from smogcast.forecasting.calibration.maxima import (
    AVERAGING_HOURS,
    HISTORY_HOURS,
    PARAMETER_COUNT,
    apply_maximum_calibration,
)


@dataclass(frozen=True)
class CalibrationGraph:
    """A `GraphDefinition` without weights: each sample's fitted parameters are inputs."""

    horizon: int
    is_point_forecast: bool
    has_maxima: bool
    name: ClassVar[str] = "calibration"

    def build(self) -> Any:
        """The outputs are named like the parameters, and have shape (samples, quantiles, steps)."""
        from smogcast.forecasting.backend import keras

        day_count, quantile_count = self.horizon // 24, len(QUANTILE_LEVELS)
        shapes = {
            "values": (self.horizon, 1 if self.is_point_forecast else quantile_count),
            "measured": (HISTORY_HOURS,),
            "midnights": (day_count + 1,),
            "hourly": (self.horizon, quantile_count),
            "daily": (day_count, quantile_count),
        }
        if self.has_maxima:
            shapes |= dict.fromkeys(AVERAGING_HOURS, (day_count, PARAMETER_COUNT))
        inputs = {name: keras.Input(shape, name=name) for name, shape in shapes.items()}
        hourly = apply_hourly_calibration(inputs["values"], inputs["hourly"])
        arguments = hourly, inputs["measured"], inputs["midnights"]
        outputs = {"hourly": hourly, "daily": apply_daily_calibration(*arguments, inputs["daily"])}
        if self.has_maxima:
            outputs |= apply_maximum_calibration(*arguments, outputs["daily"], inputs)
        transposed = {name: keras.ops.swapaxes(tensor, 1, 2) for name, tensor in outputs.items()}
        return keras.Model(inputs, transposed)
