"""A short run of the fault harness, with a stub model and short session timeouts."""

import pytest

from fault_injection.servers import Servers
from fault_injection.trial import run_trial
from smogcast.runtime.settings import Settings


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize(
    ("broker_count", "fault_count"), [(0, 17), (3, 31)], ids=["streams", "kafka"]
)
def test_each_fault_leaves_outputs_and_archive_unchanged(broker_count, fault_count, tmp_path):
    with Servers(tmp_path, Settings().cache, broker_count=broker_count, quick=True) as servers:
        result = run_trial(servers, seed=0, station_count=16)
        disk_fault_count = 2 if servers.home_disk.is_mounted else 0
    assert len(result.fault_counts) == fault_count + disk_fault_count
