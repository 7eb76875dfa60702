"""The public Python API. docs/guides/python.md has examples."""

from smogcast.application.backtest import Backtest
from smogcast.domain.errors import SmogcastError
from smogcast.forecasting.evaluation.report import Report
from smogcast.notebook.client import ApiError, Client
from smogcast.notebook.offline import (
    forecast,
    plot_forecast,
    read_readings,
    run_backtest,
    train_model,
)

__all__ = [
    "ApiError",
    "Backtest",
    "Client",
    "Report",
    "SmogcastError",
    "forecast",
    "plot_forecast",
    "read_readings",
    "run_backtest",
    "train_model",
]
