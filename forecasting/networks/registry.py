"""The networks, by the name that `--network` and manifests use. Imports neither Keras nor NumPy."""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Final, NamedTuple

from smogcast.domain.errors import ConfigurationError

if TYPE_CHECKING:
    from smogcast.forecasting.networks.base import Network
    from smogcast.forecasting.task import ForecastTask


class NetworkSpec(NamedTuple):
    class_path: str
    """`module:class`, relative to this package. It is imported on first use."""
    revision: int
    """Increment it when a change of features or layers invalidates stored weights."""
    default_window: int


DEFAULT_NETWORK: Final = "conv-gru-attention"
"""For training from scratch. The starter's `dense-attention` requires many regions for that."""
NETWORKS: Final = {
    "dense-attention": NetworkSpec("dense_attention.network:DenseAttention", 2, 720),
    "conv-gru-attention": NetworkSpec("conv_gru_attention.network:ConvGruAttention", 2, 720),
    "cnn-bilstm-attention": NetworkSpec("cnn_bilstm_attention:CnnBilstmAttention", 1, 720),
    "att-bilstm": NetworkSpec("att_bilstm:AttBilstm", 1, 24),
}
NETWORK_NAMES: Final = tuple(NETWORKS)


def get_network_spec(name: str) -> NetworkSpec:
    if name not in NETWORKS:
        raise ConfigurationError(f"Unknown network {name!r}. Choose from: {', '.join(NETWORKS)}.")
    return NETWORKS[name]


def create_network(name: str, task: ForecastTask) -> Network:
    """Import and instantiate a network. Raises ConfigurationError or BackendError."""
    network_class: type[Network] = resolve_name(
        f"smogcast.forecasting.networks.{get_network_spec(name).class_path}"
    )
    return network_class(task)
