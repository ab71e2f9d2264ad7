"""Keys fail closed, and secrets stay where they are."""

import json
from pathlib import Path

import pytest
from harness import TINY, wait_for
from harness.asking import CHAT, ask, failure


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def accepted(daemon, *keys):
    return [key for key in keys if daemon.get("/v1/models", bearer(key)).status == 200]


@pytest.fixture
def config(tmp_path):
    def write(**settings):
        (path := tmp_path / "config.json").write_text(json.dumps(settings))
        return ["--config", path]

    return write


def test_beyond_loopback_a_start_needs_a_key_or_an_order_to_go_without(launch):
    refused = launch(TINY, "--lazy", "--host", "0.0.0.0")
    assert refused.exits() == 1 and "--no-api-key" in refused.log() and "listening" not in refused.log()
    waived = launch(TINY, "--lazy", "--host", "0.0.0.0", "--no-api-key", env={"STRATA_API_KEY": "k"}).ready()
    assert waived.get("/v1/models").status == 200 and "NO API KEY" in waived.log()


def test_a_reload_that_would_open_the_server_is_refused(serve, config):
    daemon = serve(TINY, "--lazy", *config(host="0.0.0.0", api_key="right"))
    for settings in ({"host": "0.0.0.0"}, {"host": "127.0.0.1"}, {"api_key": ""}, {"apikey": "right"}):
        config(**settings)
        assert daemon.cli("reload").returncode == 1
        assert accepted(daemon, "", "right") == ["right"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"api_key": " "}, "blank"),
        ({"api_key": []}, "blank"),
        ({"api_key": ["hush", ""]}, "blank"),
        ({"api_key": {"me": "hush"}}, "must be text"),
        ({"api_key_file": ""}, "must name a file"),
        ({"api_key": "hush", "no_api_key": True}, "leave one out"),
        ({"api_keys": ["hush"]}, "api_keys"),
        ({"apiKey": "hush"}, "apiKey"),
        ({"STRATA_API_KEY": "hush"}, "STRATA_API_KEY"),
        ({"server": {"api_key": "hush"}}, "server"),
        ({"env": {"STRATA_API_KEY": "hush"}}, "guards nothing"),
        ({"env": "HF_TOKEN=hush"}, "env must be"),
        ({"args": "--api-key hush"}, "args must be"),
        ({"args": ["--api-key hush"]}, "item 1"),
        ({"args": ["--api-keys", "hush"]}, "--api-keys"),
        ({"allowed_host": "box"}, "allowed_host"),
    ],
)
def test_a_doubtful_config_stops_the_start_and_is_not_quoted(launch, config, settings, cause):
    daemon = launch(TINY, *config(**settings))
    assert daemon.exits() == 1 and cause in daemon.log() and "hush" not in daemon.log()


@pytest.mark.parametrize("flags", [["--api-key", " "], ["--api-key", "k", "--no-api-key"], ["--api-key", "k", "hush"]])
def test_a_doubtful_command_line_stops_the_start(launch, flags):
    daemon = launch(TINY, *flags)
    assert daemon.exits() != 0 and "hush" not in daemon.log()


@pytest.mark.parametrize("blank", ["", " ", ","])
def test_a_blank_variable_neither_cancels_the_files_key_nor_stands_for_none(launch, config, blank):
    env = {"STRATA_API_KEY": blank}
    assert accepted(launch(TINY, "--lazy", *config(api_key="right"), env=env).ready(), "", "right") == ["right"]
    assert launch(TINY, env=env).exits() == 1


def test_a_list_item_is_one_key_and_a_text_is_a_list(serve, config):
    assert accepted(serve(TINY, "--lazy", *config(api_key=["a,b"])), "a", "b", "a,b") == ["a,b"]
    assert accepted(serve(TINY, "--lazy", *config(api_key="a, b")), "a", "b", "a, b") == ["a", "b"]


def test_a_key_file_is_read_as_people_write_it_or_its_line_is_named(launch, tmp_path):
    (file := tmp_path / "keys").write_text('#\n# the team\none # laptop\n\n"two, #2"\n#retired\n', "utf-16")
    daemon = launch(TINY, "--lazy", "--api-key-file", file).ready()
    assert accepted(daemon, "#", "# the team", "one", "two", "two, #2", "#retired") == ["one", "two, #2"]
    for text, cause in [("one\nalice: hush\n", "line 2"), ("one,hush", "line 1"), ("# hush\n", "holds no API key")]:
        file.write_text(text)
        daemon = launch(TINY, "--api-key-file", file)
        assert daemon.exits() == 1 and cause in daemon.log() and "hush" not in daemon.log()


def test_only_key_holders_get_reasons_and_paths_and_nobody_gets_the_command(serve):
    daemon = serve(TINY, "--lazy", "--api-key", "k", "--before-load", "false --token hush")
    reason = "the before-load command failed with exit status: 1"
    assert reason in failure(ask(daemon, headers=bearer("k")))["message"]
    own, stranger = (daemon.get("/health", bearer(key)).json() for key in ("k", "wrong"))
    assert (own["error"]["message"], own["model"]) == (reason, str(TINY))
    assert (stranger["status"], stranger["model"]) == ("failed", TINY.name) and "before-load" not in str(stranger)
    assert "hush" not in daemon.log() + str(daemon.notes)


def test_children_get_no_secret_that_they_do_not_need(serve, tmp_path):
    ours = {"STRATA_API_KEY": "hush", "HF_TOKEN": "hush", "HF_ENDPOINT": "http://me:hush@127.0.0.1"}
    others = {"OTHER_API_KEY": "theirs", "https_proxy": "me:theirs@127.0.0.1:1", "TOKENIZERS": "kept"}
    (browser := tmp_path / "browser").write_text(f"#!/bin/sh\nenv > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/b")
    browser.chmod(0o755)
    flags = ["--open", "--before-load", f"env > {tmp_path}/hook"]
    daemon = serve(TINY, *flags, wrapped=False, env=ours | others | {"BROWSER": browser})
    wait_for((tmp_path / "b").exists, "the browser")
    for file in Path(f"/proc/{daemon.status()['engine_pid']}/environ"), tmp_path / "b":
        assert [word in file.read_text() for word in ("hush", "theirs", "=kept")] == [False, False, True]
    assert [word in (tmp_path / "hook").read_text() for word in ("hush", "theirs")] == [False, True]


def test_keys_and_salts_share_no_cached_prefix(serve):
    daemon = serve(TINY, "--api-key", "a,ab")

    def cached(key, salt=None):
        reply = daemon.post("/v1/completions", {"prompt": [7] * 99, "max_tokens": 1, "cache_salt": salt}, bearer(key))
        return reply.json()["timings"]["cache_n"]

    askers = [("a",), ("ab",), ("a", "b"), ("a", "c"), ("ab", "b")]
    assert [[cached(*asker) for asker in askers] for _ in range(2)] == [[0] * 5, [98] * 5]


def test_the_request_list_holds_none_of_a_clients_text(serve):
    daemon = serve(TINY, script={"tokens": [100]})
    choice = {"type": "function", "function": {"name": "private"}}
    for fields in (
        {"messages": "private"},
        {"logit_bias": {"private": 1}},
        {"tool_choice": choice},
        {"response_format": {"type": "json_object", "schema": {"$ref": "#/private"}}},
    ):
        assert "private" in ask(daemon, CHAT, **fields).text
    assert "private" in daemon.post("/load", {"force": "private"}).text
    listed = daemon.requests()
    assert len(listed) == 5 and "`messages`" in listed[-1]["error"]["message"]
    assert "private" not in str(listed) + daemon.log()
