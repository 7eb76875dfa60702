"""Paired comparison of two models by pinball loss, with a block bootstrap over days."""

from dataclasses import astuple, dataclass
from typing import Self

import numpy as np

from smogcast.domain.quantiles import compute_pinball_loss
from smogcast.domain.stations import StationRegistry
from smogcast.domain.weather import WeatherArchive
from smogcast.forecasting.data.history import History
from smogcast.forecasting.evaluation.backtest import Origins, run_backtest
from smogcast.forecasting.evaluation.bootstrap import compute_ratio_interval, sum_by_day
from smogcast.forecasting.inference.predictor import Predictor


@dataclass(frozen=True)
class ModelComparison:
    """For each day of origins: three sums of the pinball loss, and the number of scored hours."""

    challenger: np.ndarray
    champion: np.ndarray
    persistence: np.ndarray
    hour_counts: np.ndarray

    @classmethod
    def from_backtests(
        cls,
        challenger: Predictor,
        champion: Predictor,
        history: History,
        weather: WeatherArchive,
        stations: StationRegistry,
        origins: Origins,
    ) -> Self:
        """Backtest both models from `origins`, and score the leads that both forecast."""
        predictors = challenger, champion
        results = [run_backtest(model, history, weather, stations, origins) for model in predictors]
        horizon = min(model.task.horizon for model in predictors)
        observed, persistence = results[0].observed[:, :horizon], results[0].persistence[..., None]
        forecasts = [*(result.hourly[:, :horizon] for result in results), persistence]
        losses = [compute_pinball_loss(quantiles, observed) for quantiles in forecasts]
        terms = *losses, np.isfinite(observed)
        return cls(*(sum_by_day(origins.times, term) for term in terms))

    def append_days(self, later: Self) -> Self:
        """Join two periods, weighting their days equally however many origins were sampled."""
        scale = later.hour_counts.mean() / self.hour_counts.mean()
        pairs = zip(astuple(self), astuple(later), strict=True)
        return type(self)(*(np.concatenate([scale * first, second]) for first, second in pairs))

    @property
    def gain(self) -> float:
        """The challenger's reduction in loss, as a fraction of the champion's loss."""
        return float(1 - self.challenger.sum() / self.champion.sum())

    def compute_gain_interval(self) -> tuple[float, float]:
        """Return a lower and an upper bound on `gain`, each one-sided at 97.5%."""
        return compute_ratio_interval(self.champion - self.challenger, self.champion)

    def compute_scores(self) -> dict[str, float]:
        """Return the mean losses and the day count, with the keys of `Manifest.scores`."""
        hour_count = self.hour_counts.sum()
        return {
            "pinball": round(float(self.challenger.sum() / hour_count), 3),
            "champion_pinball": round(float(self.champion.sum() / hour_count), 3),
            "persistence_pinball": round(float(self.persistence.sum() / hour_count), 3),
            "days": len(self.hour_counts),
        }

    def __str__(self) -> str:
        challenger, champion, persistence, day_count = self.compute_scores().values()
        lower, upper = self.compute_gain_interval()
        return (
            f"pinball loss {challenger:.2f} against {champion:.2f} over {day_count} days, a gain "
            f"of {self.gain:.1%} ({lower:.1%} to {upper:.1%}); persistence has {persistence:.2f}"
        )
