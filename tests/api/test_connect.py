"""`strata connect`: the settings that it prints work as they are."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

NAME = """it's a "model" $(exit 1)"""
SCRIPTS = {
    "openai": "import openai; print(openai.OpenAI().models.list().data[0].id)",
    "anthropic": "import anthropic; print(anthropic.Anthropic().models.list().data[0].id)",
    "claude-code": "import anthropic, os; anthropic.Anthropic().models.list(); print(os.environ['ANTHROPIC_MODEL'])",
}


@pytest.fixture
def daemon(serve, model, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model_name": NAME}))
    return serve(model, "--config", config, "--api-key", "secret", "--max-context", "1000", script={})


def settings(daemon, client):
    printed = daemon.cli("connect", client)
    assert printed.returncode == 0 and "secret" not in printed.stdout
    return printed.stdout


@pytest.mark.parametrize("client", SCRIPTS)
def test_shell_settings_point_the_sdks_at_the_daemon(daemon, client):
    command = ["sh", "-ec", settings(daemon, client) + '"$0" -c "$1"', sys.executable, SCRIPTS[client]]
    environment = {"PATH": os.environ["PATH"], "STRATA_API_KEY": "secret"}
    assert subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout == f"{NAME}\n"


def test_settings_files_parse(daemon):
    codex, base = tomllib.loads(settings(daemon, "codex")), f"{daemon.url}/v1"
    provider = codex["model_providers"][codex["model_provider"]]
    assert (codex["model"], codex["model_context_window"]) == (NAME, 1000)
    assert (provider["base_url"], provider["env_key"]) == (base, "STRATA_API_KEY")
    provider = json.loads(settings(daemon, "opencode"))["provider"]["strata"]
    assert (provider["options"]["baseURL"], provider["models"][NAME]["limit"]["context"]) == (base, 1000)
    assert all(base in settings(daemon, client) for client in ("open-webui", "cline", "aider"))
    assert daemon.cli("connect", "no-such-client").returncode == 2
