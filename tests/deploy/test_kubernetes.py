"""The Kustomize output, with its containers' commands run as local processes."""

import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from kafka import KafkaAdminClient

from helpers.deploy import (
    DEPLOY_DIRECTORY,
    KUBECTL,
    find_or_install,
    get_command_output,
    localize_environment,
    read_image_environment,
)
from helpers.polling import wait_until
from helpers.synthetic_data import (
    compute_expected_origins,
    create_reading_messages,
    generate_readings,
)
from helpers.web import TOKEN, create_api_client, get_from_root, is_api_alive
from smogcast.application.roles import ROLES
from smogcast.streaming.servers.server_process import find_free_port

pytestmark = pytest.mark.slow


def build_overlay(overlay):
    text = get_command_output(
        find_or_install(KUBECTL), "kustomize", DEPLOY_DIRECTORY / "kubernetes" / overlay
    )
    resources = list(yaml.safe_load_all(text))
    containers = {
        resource["metadata"]["name"]: resource["spec"]["template"]["spec"]["containers"][0]
        for resource in resources
        if resource["kind"] == "Deployment"
    }
    return resources, containers


@pytest.mark.parametrize("settings", ["kafka"], indirect=True)
def test_base_pods_serve_forecasts_and_probes_detect_stale_stage(settings, bus, spawn):
    resources, containers = build_overlay("base")
    roles = [role for container in containers.values() for role in container["args"][-1].split(",")]
    assert sorted(roles) == sorted(ROLES)
    (config_map,) = (
        resource["data"] for resource in resources if "SMOGCAST_KAFKA" in resource.get("data", ())
    )
    port, probes = find_free_port(), {}
    for name, container in containers.items():
        servers = {"KAFKA": settings.kafka, "REDIS": settings.redis.get_secret_value()}
        env = os.environ | localize_environment(
            read_image_environment() | config_map, PORT=port, ALIVE=name, **servers
        )
        env |= {"SMOGCAST_TOKEN": TOKEN, "SMOGCAST_TOPIC_PREFIX": settings.topic_prefix}
        spawn(*container["args"], env=env)
        probes[name] = container, env

    def run_probe(name, probe_name):
        container, env = probes[name]
        if "httpGet" in container[probe_name]:
            return get_from_root(client, container[probe_name]["httpGet"]["path"]).is_success
        command = container[probe_name]["exec"]["command"]
        return not subprocess.run(command, env=env, capture_output=True, check=False).returncode

    with create_api_client(port) as client:
        client.headers["Authorization"] = f"Bearer {TOKEN}"
        bus.send(create_reading_messages(readings := generate_readings(hour_count=30)))
        wait_until(lambda: is_api_alive(client) and get_from_root(client, "/ready").is_success, 180)
        request = {"url": "forecasts", "params": {"station": "a"}}
        wait_until(
            lambda: (
                client.get(**request).json().get("total")
                == len(compute_expected_origins(readings)) // 2
            ),
            120,
        )
        wait_until(lambda: client.get("stations").json()["newest"])
        for name, container in containers.items():
            assert all(
                run_probe(name, probe_name)
                for probe_name in container
                if probe_name.endswith("Probe")
            )
            assert "livenessProbe" in container
    (stale_file := Path("smogcast-stages", "stale")).touch()
    os.utime(stale_file, (0, 0))
    assert not run_probe("smogcast-stages", "livenessProbe")

    (scaler,) = (resource["spec"] for resource in resources if resource["kind"] == "ScaledObject")
    trigger = scaler["triggers"][0]["metadata"]
    assert trigger["bootstrapServers"] == config_map["SMOGCAST_KAFKA"]
    group, topic = (
        trigger[name].replace("smogcast", settings.topic_prefix)
        for name in ("consumerGroup", "topic")
    )
    with closing(KafkaAdminClient(bootstrap_servers=settings.kafka)) as admin:
        assert {partition.topic for partition in admin.list_group_offsets(group)[group]} == {topic}


def test_gpu_overlay_assigns_gpu_to_forecaster_and_trainer():
    _, containers = build_overlay("gpu")
    gpu_images = {
        name: container["image"]
        for name, container in containers.items()
        if "nvidia.com/gpu" in container["resources"]["limits"]
    }
    assert gpu_images == dict.fromkeys(("smogcast-forecaster", "smogcast-trainer"), "smogcast:gpu")
    assert containers["smogcast-forecaster"]["resources"]["limits"]["memory"] == "3Gi"


def test_secured_overlay_gives_keda_and_pods_the_same_credentials():
    assert (DEPLOY_DIRECTORY / "kubernetes" / "secured").is_dir()
    resources, containers = build_overlay("secured")
    specs = {(item["kind"], item["metadata"]["name"]): item.get("spec") for item in resources}
    (trigger,) = specs["ScaledObject", "smogcast-forecaster"]["triggers"]
    assert (trigger["metadata"]["tls"], trigger["metadata"]["sasl"]) == ("enable", "scram_sha512")
    authentication = specs["TriggerAuthentication", trigger["authenticationRef"]["name"]]
    secret_keys = {
        reference.pop("parameter"): reference for reference in authentication["secretTargetRef"]
    }
    assert len(containers) == 4
    for name, container in containers.items():
        variables = {variable["name"]: variable for variable in container["env"]}
        assert variables["SMOGCAST_KAFKA_MECHANISM"]["value"] == "SCRAM-SHA-512"
        for parameter in ("username", "password"):
            source = variables[f"SMOGCAST_KAFKA_{parameter.upper()}"]["valueFrom"]
            assert source["secretKeyRef"] == secret_keys[parameter]
        ca_path = Path(variables["SMOGCAST_KAFKA_CA"]["value"])
        mounts = {Path(mount["mountPath"]): mount["name"] for mount in container["volumeMounts"]}
        pod_spec = specs["Deployment", name]["template"]["spec"]
        volumes = {volume["name"]: volume for volume in pod_spec["volumes"]}
        secret = volumes[mounts[ca_path.parent]]["secret"]
        assert secret["secretName"] == secret_keys["ca"]["name"]
        assert secret["items"] == [{"key": secret_keys["ca"]["key"], "path": ca_path.name}]
