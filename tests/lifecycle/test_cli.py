"""The `strata` commands that talk to a daemon."""

import subprocess

import pytest
from harness import BIN, TINY, wait_for
from harness.asking import ask
from harness.sandbox import Terminal, isolated

GPU = {"vram_used_bytes": 3 << 30, "vram_total_bytes": 12 << 30, "cached_experts": 5, "total_experts": 20}
GPU |= {"hits": 3, "misses": 1, "uploads": 9, "uploaded_bytes": 9 << 20}
GPU |= {"launches_per_step": 97, "syncs_per_step": 48}


def test_status_shows_the_gpu(serve):
    daemon = serve(TINY, script={"gpu": GPU | {"cards": []}})
    wait_for(lambda: daemon.status()["engine"], "a heartbeat")
    shown = daemon.admin("status")
    for text in ("3.00 GiB of 12.00 GiB", "5 of 20 in VRAM, hit rate 75.0%", "97 launches, 48 synchronizations"):
        assert text in shown


def test_load_shows_a_bar_that_ends_with_the_load(serve):
    daemon = serve(TINY, "--lazy", script={"hold_load": True})
    with Terminal([BIN / "strata", "--socket", daemon.socket, "load"]) as terminal:
        terminal.shows("512.00 MiB of 1.00 GiB")
        daemon.script()
        terminal.shows(f"\x1b[2Kloaded {TINY}")
        assert terminal.process.wait() == 0


def test_chat_streams_the_answer_to_a_prompt_from_words_or_a_pipe(serve):
    daemon = serve(TINY, script={})
    tokens = daemon.post("/tokenize", {"content": "Blue."}).json()["tokens"]
    daemon.script(tokens=tokens)
    assert daemon.admin("chat", "why", "so?") == daemon.cli("chat", stdin="why so?\n").stdout == "Blue.\n"
    assert daemon.cli("chat", "why", "-", stdin="so?").stdout == "Blue.\n"
    assert len({tuple(job["prompt"]) for job in daemon.jobs()}) == 1
    assert daemon.cli("chat").returncode == 2
    daemon.script(tokens=tokens, job_error="NotFinite")
    broken = daemon.cli("chat", "why?")
    assert (broken.returncode, broken.stdout) == (1, "Blue.\n") and "not numbers" in broken.stderr


def test_chat_puts_piped_input_after_the_prompt(serve):
    daemon = serve(TINY, script={"tokens": []})
    assert daemon.cli("chat", "Review this", stdin="+ a line\n").returncode == 0
    prompt = daemon.post("/detokenize", {"tokens": daemon.jobs()[0]["prompt"]}).json()["content"]
    assert "Review this\n\n+ a line<" in prompt


def test_requests_lists_the_newest_first(serve):
    daemon = serve(TINY, script={"cached": 2})
    assert (ask(daemon, tokens=3).status, daemon.post("/v1/messages", b"{").status) == (200, 400)
    refused, answered = daemon.requests()
    assert (answered["outcome"], answered["cached_tokens"], answered["generated_tokens"]) == ("ok", 2, 3)
    assert (refused["route"], refused["status"], refused["error"]["code"]) == ("/v1/messages", 400, "invalid_request")
    assert [line.split()[1] for line in daemon.admin("requests").splitlines()[:2]] == ["ROUTE", "/v1/messages"]


@pytest.mark.parametrize("unit", ["user", "system"])
def test_the_only_daemon_is_found_and_several_are_listed(serve, tmp_path, unit):
    def status():
        mount = f"mkdir /run/strata; mount --bind {tmp_path}/strata /run/strata" if unit == "system" else ""
        runtime = {"XDG_RUNTIME_DIR": tmp_path} if unit == "user" else {}
        return isolated([BIN / "strata", "status"], mount, runtime)

    (tmp_path / "strata").mkdir(0o700)
    assert status().returncode == 3
    first, second = (serve(TINY, "--lazy", default_socket=True, env={"XDG_RUNTIME_DIR": tmp_path}) for _ in "ab")
    both = status()
    assert both.returncode == 2 and all(f"stratad-{daemon.port}.sock" in both.stderr for daemon in (first, second))
    first.process.kill()
    first.exits()
    assert first.socket.exists() and second.url in status().stdout


def test_wrong_usage_and_no_daemon_have_their_own_exit_status(tmp_path):
    for words, code in [(["frobnicate"], 2), (["load", "--force"], 2), (["status"], 3), (["stop"], 3)]:
        done = subprocess.run([BIN / "strata", "--socket", tmp_path / "none", *words], capture_output=True)
        assert done.returncode == code and done.stderr
