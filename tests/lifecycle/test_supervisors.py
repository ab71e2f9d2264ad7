"""Under llama-swap and under systemd."""

import contextlib
import http.client
import os
import re
import shlex
import socket
import subprocess

import pytest
from harness import MODELS, ROOT, alive, wait_for
from harness.asking import ask, error_code, generating

UNITS = ["stratad.service", "stratad-user.service"]


def healthy(daemon):
    with contextlib.suppress(OSError, http.client.HTTPException):
        return daemon.get("/health").status == 200


def test_llama_swap_swaps_two_models_in_mid_stream(launch, tmp_path):
    """It waits for /health, forwards its own alias and Host, and ends a model by signalling the group."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    engines = []
    for name in ["llama", "granitemoe", "llama"]:
        (config := tmp_path / f"{name}.json").write_text(f'{{"args": ["--native", "{MODELS / name}"]}}')
        flags = ["--engine", "strata", "--config", config, "--port", str(port)]
        daemon = launch(None, *flags, script={"hold_after": 3}, env={"XDG_RUNTIME_DIR": tmp_path})
        wait_for(lambda daemon=daemon: healthy(daemon), "/health")
        forwarded = {"model": "an alias", "headers": {"Host": "swap.example:8080"}}
        assert ask(daemon, tokens=2, **forwarded).json()["timings"]["predicted_n"] == 2
        stream = ask(daemon, tokens=100, stream=True, **forwarded)
        generating(daemon)
        daemon.signal_group()
        assert (daemon.exits(), error_code(stream)) == (0, "engine_died")
        engines += daemon.starts()
        assert not any(map(alive, engines))
    assert len(engines) == 3


@pytest.mark.parametrize("unit", UNITS)
def test_the_units_ask_for_every_device_node(tmp_path, unit):
    for minor in 0, 3:
        (card := tmp_path / f"gpus/0000:0{minor}:00.0").mkdir(parents=True)
        (card / "information").write_text(f"Model: \t\t Card\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n")
    text = (ROOT / "systemd" / unit).read_text()
    text = text.replace("/usr/bin/nvidia-modprobe", "/bin/echo").replace("/proc/driver/nvidia", str(tmp_path))
    commands = re.findall(r"^ExecStartPre=-\+(.*)", text, re.MULTILINE)
    assert "".join(subprocess.check_output(shlex.split(command), text=True) for command in commands).splitlines() == [
        "--create-nvidia-device-file=255",
        "-c 0",
        "-c 3",
        "--unified-memory --create-nvidia-device-file=0",
    ]


@pytest.mark.parametrize("unit", UNITS)
def test_the_units_do_not_restart_a_daemon_whose_first_load_failed(launch, unit):
    final = re.search(r"^RestartPreventExitStatus=(.*)", (ROOT / "systemd" / unit).read_text(), re.MULTILINE)[1]
    assert str(launch(MODELS / "llama", script={"load_error": "no"}).exits()) in final.split()


@pytest.mark.parametrize(("unit", "scope"), [("stratad.service", "--system"), ("stratad-user.service", "--user")])
def test_systemd_has_no_complaint_about_the_units(tmp_path, unit, scope):
    command = ["systemd-analyze", scope, "verify", ROOT / "systemd" / unit]
    done = subprocess.run(command, env=os.environ | {"XDG_RUNTIME_DIR": tmp_path}, capture_output=True, text=True)
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


@pytest.mark.parametrize("unit", UNITS)
def test_the_units_allow_the_render_nodes_and_a_drivers_compiler(unit):
    keys = set(re.findall(r"^(\w+)=", (ROOT / "systemd" / unit).read_text(), re.MULTILINE))
    # ProtectClock implies a list of allowed devices.
    assert not keys & {"PrivateDevices", "DevicePolicy", "DeviceAllow", "ProtectClock", "MemoryDenyWriteExecute"}
    assert "m strata render" in (ROOT / "systemd/sysusers.conf").read_text().splitlines()
