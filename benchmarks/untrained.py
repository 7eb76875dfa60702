"""A predictor with random weights, which runs as fast as a trained one."""

import numpy as np

from smogcast.domain.quantiles import QUANTILE_NAMES
from smogcast.forecasting.data.input_batch import list_input_names
from smogcast.forecasting.inference.graph import get_weight_variables
from smogcast.forecasting.inference.predictor import Predictor
from smogcast.forecasting.networks.registry import NETWORKS, create_network
from smogcast.forecasting.task import ForecastTask


def create_untrained_predictor(name: str, task: ForecastTask | None = None) -> Predictor:
    network = create_network(name, task or ForecastTask("pm25", NETWORKS[name].default_window))
    weights = {key: array.numpy() for key, array in get_weight_variables(network.build()).items()}
    values = np.float32([0, 1000])[:, None].repeat(len(network.variables), axis=1)
    scaling = network.fit_scaling(np.zeros(2, np.int64), values, is_located=True)
    ones = np.ones((2, network.task.horizon, len(QUANTILE_NAMES)), np.float32)
    inputs = frozenset(list_input_names(network.variables))
    return Predictor(network, weights, scaling, inputs, {"hourly": ones, "daily": 0 * ones})
