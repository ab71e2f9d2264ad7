"""`strata connect`: the settings that it prints work as they are."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from harness import BIN, MODELS
from harness.sandbox import isolated

from .replay import XML_TEMPLATE

NAME = """it's a "model" $(exit 1)"""
SCRIPTS = {
    "openai": "import openai; print(openai.OpenAI().models.list().data[0].id)",
    "anthropic": "import anthropic; print(anthropic.Anthropic().models.list().data[0].id)",
    "claude-code": "import anthropic, os; anthropic.Anthropic().models.list(); print(os.environ['ANTHROPIC_MODEL'])",
}


@pytest.fixture
def daemon(serve, model, tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps({"model_name": NAME}))
    flags = ["--config", config, "--api-key", "secret", "--max-context", "1000", "--chat-template", XML_TEMPLATE]
    return serve(model, *flags, script={}, env={"XDG_DATA_HOME": tmp_path / "data"})


def settings(daemon, client, *flags):
    printed = daemon.cli("connect", client, *flags)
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


def test_codex_gets_a_catalog_with_apply_patch(daemon):
    [entry] = json.loads(Path(tomllib.loads(settings(daemon, "codex"))["model_catalog_json"]).read_text())["models"]
    assert (entry["slug"], entry["apply_patch_tool_type"], entry["context_window"]) == (NAME, "freeform", 1000)


def test_opencode_is_told_of_images_and_efforts_where_the_model_has_them(daemon, serve):
    def described(daemon):
        [model] = json.loads(settings(daemon, "opencode"))["provider"]["strata"]["models"].values()
        return model["modalities"]["input"], model.get("variants", {}).get("high")

    assert described(daemon) == (["text"], {"reasoningEffort": "high"})
    assert described(serve(MODELS / "qwen3_5_moe", "--vision")) == (["text", "image"], None)


def test_aider_is_told_the_context(daemon):
    script = settings(daemon, "aider") + 'cat "$AIDER_MODEL_METADATA_FILE"'
    facts = json.loads(subprocess.check_output(["sh", "-ec", script]))
    assert facts[f"openai/{NAME}"]["max_input_tokens"] == 1000


def test_behind_a_proxy_the_settings_name_the_proxy_even_with_no_daemon_running(daemon, tmp_path):
    flags = ["--url", "http://localhost:9292/v1/", "--model", "coder"]
    alone = isolated([BIN / "strata", "connect", "codex", *flags], "", {"HOME": tmp_path})
    for text in settings(daemon, "codex", *flags), alone.stdout:
        codex = tomllib.loads(text)
        assert (codex["model"], codex["model_providers"]["strata"]["base_url"]) == ("coder", "http://localhost:9292/v1")
    assert daemon.cli("connect", "codex", "--url", "localhost").returncode == 2
