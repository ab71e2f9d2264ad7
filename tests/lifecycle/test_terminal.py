"""The terminal as a newcomer uses it: a conversation, `strata run`, and names and words from elsewhere."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
from harness import BIN, MODELS, TINY, wait_for
from harness.asking import ask
from harness.sandbox import Terminal

# A line editor turns bracketed pasting on each time that it waits for a line.
PROMPT = "\x1b[?2004h"


@contextmanager
def talking(daemon, home):
    """Gives a function that types once the editor waits, and the terminal."""
    command = ["setsid", "--ctty", BIN / "strata", "--socket", daemon.socket, "chat"]
    with Terminal(command, {"XDG_STATE_HOME": home}) as terminal:
        lines = []

        def enter(keys):
            lines.append(keys)
            terminal.shows(PROMPT, len(lines))
            terminal.type(keys)

        yield enter, terminal


def prompts(daemon):
    return [daemon.post("/detokenize", {"tokens": job["prompt"]}).json()["content"] for job in daemon.jobs()]


def test_a_conversation_has_editing_pasting_commands_and_a_history(serve, tmp_path):
    daemon = serve(TINY, script={"tokens": [70, 71]})
    with talking(daemon, tmp_path) as (enter, terminal):
        for keys in "oe\x1b[Dn", "\x1b[200~a\nb\nc\x1b[201~", "/help", "/oops", "/clear", "/etc/hosts is what?", "/bye":
            enter(keys + "\r")
        assert terminal.process.wait() == 0
        terminal.shows("/model [NAME]")
        terminal.shows("There is no /oops")
    first, second, _ = (job["prompt"] for job in daemon.jobs())
    assert second[: len(first) + 2] == [*first, 70, 71]
    assert "one" in prompts(daemon)[0] and "a\nb\nc" in prompts(daemon)[1] and "one" not in prompts(daemon)[2]

    with talking(daemon, tmp_path) as (enter, terminal):
        enter("\x1b[A\x1b[A\r")
        enter("\x04")
        assert terminal.process.wait() == 0
    assert prompts(daemon)[3] == prompts(daemon)[2] and (tmp_path / "strata/history").stat().st_mode & 0o077 == 0


def test_ctrl_c_stops_each_answer_and_not_the_conversation(serve, tmp_path):
    daemon = serve(TINY, script={"tokens": [70, 71, 72], "hold_after": 2})
    with talking(daemon, tmp_path) as (enter, terminal):
        for turn in 1, 2:
            enter("go\r")
            wait_for(lambda n=turn: daemon.status()["totals"]["generated_tokens"] == 2 * n, "a part of the answer")
            terminal.type("\x03")
            wait_for(lambda n=turn: sum("Cancel" in message for message in daemon.received()) == n, "the cancel")
        enter(f"/model {MODELS / 'qwen3'}\r")
        enter("\x04")
        assert terminal.process.wait() == 0
    assert daemon.status()["model"] == str(MODELS / "qwen3")


@pytest.fixture
def strata(hub, tmp_path):
    """The command, for a user with a home of their own. A daemon that it has started is stopped afterwards."""
    (tmp_path / "strata").mkdir(0o700)
    (tmp_path / "strata/config.json").write_text('{"port": 0, "cache_disk": 0, "max_tokens": 3}')
    folders = dict.fromkeys(["XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR"], tmp_path)
    socket = tmp_path.parent / f"{os.getpid()}.sock"
    env = {**os.environ, **hub.env, **folders, "STRATA_SOCKET": socket}

    def run(*words):
        command = [BIN / "strata", *words]
        return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)

    yield run
    run("stop")


def test_run_starts_a_daemon_only_if_there_is_none_and_leaves_none_that_failed(strata):
    failed = strata("run", "absent.gguf", "Hi")
    assert failed.returncode == 1 and "absent.gguf" in failed.stderr and strata("ps").returncode == 3
    first = strata("run", "hf.co/owner/tiny", "Hi")
    assert first.returncode == 0 and first.stdout and "Started stratad" in first.stderr
    again = strata("run", "tiny", "Hi")
    assert again.returncode == 0 and "Started" not in again.stderr
    status = json.loads(strata("ps", "--json").stdout)
    assert (status["model"], status["starts"]) == ("owner/tiny", 1)
    assert strata("run", TINY, "Hi").returncode == 0 and str(TINY) in strata("ps").stdout


def test_a_part_of_a_name_or_an_address_will_do_and_a_typo_is_soon_forgotten(strata, serve, hub):
    strata("pull", "https://huggingface.co/owner/tiny/tree/main")
    strata("pull", "owner/tiny:Q8_0")
    daemon = serve(TINY, env=hub.env)
    for typed, name in [
        ("TIN", "owner/tiny:Q8_0"),
        ("hf.co/owner/tiny", "owner/tiny"),
        ("tiny:Q4_0", "owner/tiny:Q4_0"),
    ]:
        assert daemon.admin("load", typed) == f"loaded {name}\n"
    assert "did you mean owner/tiny or owner/tiny:Q4_0 or" in daemon.cli("load", "tiny").stderr
    assert "did you mean owner/tiny" in daemon.cli("load", "tniy").stderr
    assert "tniy" in daemon.status()["last_error"]
    daemon.admin("load", "owner/tiny:Q4_0")
    assert daemon.status()["last_error"] is None
    assert "granitemoe" in strata("show", "tiny:Q8_0", "-c", "1k").stdout


@pytest.mark.parametrize(("answer", "left"), [("", 2), ("o", 1), ("y", 0)])
def test_rm_says_what_will_go_and_asks(strata, serve, hub, answer, left):
    strata("pull", "owner/tiny:Q8_0")
    with Terminal([BIN / "strata", "rm", "owner/tiny"], hub.env) as terminal:
        terminal.shows("owner/tiny:Q8_0")
        terminal.shows("only the originals")
        terminal.type(answer + "\n")
        assert terminal.process.wait() == (not answer)
    assert len(json.loads(strata("list", "--json").stdout)) == left


def test_a_conversion_outlives_its_originals(strata, serve, hub):
    strata("pull", "owner/tiny:Q8_0")
    expected = ask(serve("owner/tiny:Q8_0", env=hub.env), temperature=0).json()["choices"]
    sent = hub.sent_bytes
    assert strata("rm", "owner/tiny", "--originals").returncode == 0
    assert ask(serve("owner/tiny:Q8_0", env=hub.env), temperature=0).json()["choices"] == expected
    assert hub.sent_bytes == sent


def test_the_words_of_other_servers_work_or_lead_to_ours(launch, serve, strata):
    daemon = serve(None, "-m", TINY, "-c", "1k", "-np", "3", "-t", "1")
    status = json.loads(daemon.admin("ps", "--json"))
    assert (status["max_context"], status["parallel"]) == (1024, 3) and "1 threads" in status["device"]
    assert serve(None, "-hf", TINY, "--ctx-size", "512").status()["max_context"] == 512
    with Terminal([BIN / "strata", "--socket", daemon.socket, "top"]) as terminal:
        terminal.shows("ready")
        terminal.process.send_signal(signal.SIGINT)
    refused = launch(TINY, "-ngl", "99")
    assert refused.exits() == 2 and "the GPU gets every layer" in refused.log()
    assert "the server is `stratad`" in strata("serve", "--port", "1").stderr


def test_the_users_config_is_found_and_may_be_written_loosely(launch, serve, tmp_path):
    (tmp_path / ".config/strata").mkdir(parents=True)
    (tmp_path / "key").write_text("secret")
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "m.gguf").symlink_to(TINY)
    config = tmp_path / ".config/strata/config.json"
    config.write_text("""{ // Mine.
        "model": "~/m.gguf", "api_key_file": "~/key", /* and
        so on */ "chat_template": "~/t.jinja", "cache_dir": "~/prompts", "aliases": ["http://a//b", "#c",],
        "max_context": "1k", "temperature": 0, "ctx_size": 9, "keep_alive": "5m",
    }""")
    home = {"HOME": tmp_path, "XDG_CONFIG_HOME": ""}
    daemon = serve(None, env=home)
    status = daemon.status()
    assert (status["aliases"], status["max_context"], status["api_key"]) == (["http://a//b", "#c"], 1024, True)
    assert all(f"did you mean {key}?" in daemon.log() for key in ("sampling.temperature", "max_context", "idle_unload"))
    assert not serve(TINY, "--config", "/dev/null", env=home).status()["api_key"]
    config.write_text('{ /* one\ntwo */\n"port" 1 }')
    broken = launch(None, env=home)
    assert broken.exits() == 1 and "line 3" in broken.log()


@pytest.mark.parametrize("flags", [[], ["--verbose"]])
def test_the_log_gives_reasons_and_only_when_asked_prompts(serve, flags):
    daemon = serve(TINY, *flags, script={})
    assert ask(daemon, temperature="private").status == ask(daemon, messages=[{"role": "private"}]).status == 400
    assert ask(daemon, messages=[{"role": "user", "content": "my\nquestion"}]).status == 200
    daemon.logs(" 200 ok")
    assert "`temperature` must be" in daemon.log() and 'a part of `messages` must be "system"' in daemon.log()
    assert "private" not in daemon.log() and ("my\\nquestion" in daemon.log()) == bool(flags)
