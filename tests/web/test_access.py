"""Authentication, cross-origin protection, the bind address and Redis outages."""

import socket
import subprocess
import sys
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest
from playwright.sync_api import expect
from pydantic import SecretStr
from structlog.testing import capture_logs

from helpers.commands import build_cli_environment, run_cli_process
from helpers.polling import read_topic_events, wait_until
from helpers.synthetic_data import format_hour
from helpers.web import TOKEN, create_api_client, get_from_root, is_api_alive, serve_api
from smogcast.domain.errors import ConfigurationError, SmogcastError
from smogcast.runtime.settings import Settings, load_settings
from smogcast.streaming.servers.redis_server import run_redis_server
from smogcast.streaming.servers.server_process import find_free_port
from smogcast.streaming.topics import READINGS
from smogcast.web import server

READING = {"station": "a", "time": format_hour(0), "pm25": 5}


def test_api_without_token_accepts_only_loopback_hosts(streams_settings):
    expected = {"localhost:1": 200, "[::1]:1": 200, "127.0.0.1": 200, "rebound.test": 403}
    expected |= {"127.0.0.1.rebound.test": 403, "localhost.rebound.test:1": 403}
    with serve_api(streams_settings) as client:
        actual = {
            host: client.get("indices", headers={"Host": host}).status_code for host in expected
        }
    assert actual == expected


def test_token_is_required_for_api_routes_but_not_probes(streams_settings):
    with serve_api(streams_settings, token=SecretStr(TOKEN)) as client:
        paths = get_from_root(client, "/openapi.json").json()["paths"]
        operations = [(method, path) for path in paths for method in paths[path] if "/api/" in path]
        for authorization in ("", f"Bearer {TOKEN}x", TOKEN, "Basic !", b"Bearer \xff"):
            send_request = partial(client.request, headers={"Authorization": authorization})
            responses = [
                send_request(method, client.base_url.join(path)) for method, path in operations
            ]
            assert {response.status_code for response in responses} == {401}
        headers = {"Authorization": f"bearer {TOKEN}", "Host": "air.test"}
        assert client.post("readings", json=READING, headers=headers).status_code == 202
        assert client.get("alerts.atom", auth=("anyone", TOKEN)).status_code != 401
        assert get_from_root(client, "/ready").json()["redis"]


@pytest.mark.parametrize("token", [SecretStr(TOKEN), None])
def test_read_token_permits_reads_and_no_other_method(streams_settings, streams_bus, token):
    read_token = SecretStr(f"read-{TOKEN}")
    with serve_api(streams_settings, token=token, read_token=read_token) as client:
        assert client.get("stations").status_code == 401
        client.headers["Authorization"] = f"Bearer read-{TOKEN}"
        assert client.get("stations", headers={"Host": "air.test"}).status_code == 200
        paths = [*get_from_root(client, "/openapi.json").json()["paths"], "/future-route"]
        responses = [
            client.request(method, client.base_url.join(path), json=READING)
            for method in ("POST", "PUT", "PATCH", "DELETE")
            for path in paths
        ]
        assert {response.status_code for response in responses} == {403}
        assert read_topic_events(streams_bus, READINGS) == []
        response = client.post(
            "readings", json=READING, headers={"Authorization": f"Bearer {TOKEN}"}
        )
        assert response.status_code == (202 if token else 401)


def test_read_token_equal_to_token_is_rejected():
    with pytest.raises(ConfigurationError, match="read_token must differ"):
        load_settings(token=TOKEN, read_token=TOKEN)


def test_browser_cannot_write_or_read_cross_origin(streams_settings, streams_bus, page):
    Path("index.html").write_text("<title>Another site</title>")
    script = """async ([url, body]) => {
        const post = (options) => fetch(url + "readings", { method: "POST", body, ...options });
        const json = { headers: { "Content-Type": "application/json" } };
        const requests = [post({ mode: "no-cors" }), post(json), fetch(url + "stations")];
        return (await Promise.allSettled(requests)).map((result) => result.value?.ok ?? false);
    }"""
    other_origin = ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler)
    Thread(target=other_origin.serve_forever, daemon=True).start()
    with other_origin, serve_api(streams_settings) as client:
        arguments = [str(client.base_url), '{"station": "a", "time": "2020-03-01T00:00:00Z"}']
        page.goto(f"http://127.0.0.1:{other_origin.server_port}")
        assert page.evaluate(script, arguments) == [False, False, False]
        other_origin.shutdown()
        page.goto(str(client.base_url.join("/")))
        assert page.evaluate(script, arguments) == [False, False, True]
    assert read_topic_events(streams_bus, READINGS) == []


def test_dashboard_prompts_for_token_until_accepted(streams_settings, page):
    with serve_api(streams_settings, token=SecretStr(TOKEN)) as client:
        page.goto(str(client.base_url.join("/")))
        page.get_by_label("token").fill("not-the-token")
        page.keyboard.press("Enter")
        page.get_by_label("refused").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("No stations yet")
        expect(page.get_by_role("status")).to_contain_text("No forecaster is serving")
    expect(page.get_by_role("status")).to_contain_text("not answering")


@pytest.mark.parametrize("host", ["0.0.0.0", "::"])
def test_non_loopback_host_without_token_is_rejected(host):
    with pytest.raises(ConfigurationError, match="SMOGCAST_TOKEN"):
        server.create_listening_socket(Settings(host=host, port=0))


def test_short_token_is_rejected_without_being_printed():
    with pytest.raises(SmogcastError, match="16 or more") as caught:
        load_settings(token="hunter2")
    assert "hunter2" not in str(caught.value)
    assert load_settings(token=f"{TOKEN}\n").token.get_secret_value() == TOKEN


def test_occupied_port_falls_back_only_for_default_port(streams_settings, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as occupying_socket:
        port = occupying_socket.getsockname()[1]
        monkeypatch.setattr(server, "DEFAULT_PORT", port)
        with capture_logs() as logs, server.create_listening_socket(Settings()) as listener:
            assert listener.getsockname()[0] == "127.0.0.1"
            assert listener.getsockname()[1] != port
        assert [(entry["log_level"], entry["port"]) for entry in logs] == [("warning", port)]
        result = run_cli_process(
            "run", "--role", "api", env=build_cli_environment(streams_settings, port=port)
        )
    assert result.returncode == 1
    assert "SMOGCAST_PORT" in result.stderr
    assert "Traceback" not in result.stderr


def test_api_recovers_from_redis_outage_without_leaking_password(spawn, tmp_path):
    redis_port, port = find_free_port(), find_free_port()
    url = f"redis://127.0.0.1:{redis_port}"
    url_with_password = f"redis://default:a-password@127.0.0.1:{redis_port}"
    process = spawn(
        "run", "--role", "api", env=build_cli_environment(redis=url_with_password, port=port)
    )
    with create_api_client(port) as client:
        wait_until(lambda: is_api_alive(client))
        for _ in range(2):
            responses = [
                get_from_root(client, "/ready"),
                client.get("stations"),
                client.get("alerts"),
            ]
            responses += [client.post("readings", json=READING), client.get("events")]
            assert {response.status_code for response in responses} == {503}
            assert not responses[0].json()["redis"]
            assert not any("a-password" in response.text for response in responses)
            with run_redis_server(tmp_path / "redis", Settings().cache, redis_port) as actual_url:
                assert actual_url == url
                wait_until(lambda: client.get("alerts").is_success)
                assert client.get("stations").is_success
                assert client.post("readings", json=READING).status_code == 202
            wait_until(lambda: client.get("alerts").status_code == 503)
    process.terminate()
    assert process.wait(60) == 0


def test_api_role_does_not_import_keras():
    code = (
        "import sys, threading\n"
        "from smogcast.application.roles import ROLES\n"
        "from smogcast.runtime.settings import Settings\n"
        "stop = threading.Event()\n"
        "stop.set()\n"
        "for task in ROLES['api'](Settings(port=0), stop): task()\n"
        "assert 'smogcast.web.app' in sys.modules and 'keras' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
