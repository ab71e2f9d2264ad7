"""What an agent's requests find in memory, and the context that there is memory for."""

import json
import re
import shlex

import pytest
from harness import BIN, MODELS
from harness.asking import CHAT, error_code, generating
from harness.engine import random_tokens, run

from .agent import KINDS, SLACK, TEMPLATE, TOOLS, ask, long_model, next_turn, opening, text, tool_step


def test_the_next_user_turn_goes_on_from_the_last_however_many_steps_lie_between(serve, tmp_path):
    model = long_model("qwen4_exp", tmp_path)
    # As Qwen3.5's does, this template drops the reasoning from before the user's last message.
    kept = "(message.reasoning_content if 'user' not in messages[loop.index:] | map(attribute='role') else '')"
    template = tmp_path / "template.jinja"
    template.write_text(TEMPLATE.read_text().replace("message.reasoning_content", kept))
    flags = ["--device=cpu", "--chat-template", template]
    messages = opening(300)
    first = ask(serve(model, *flags), messages, tools=TOOLS).prompt
    # The daemon meets the conversation in the middle of a turn.
    daemon = serve(model, *flags, "--cache-ram=7MiB")
    known = 0
    for step in range(12):
        messages = tool_step(messages, text(20, step))
        answer = ask(daemon, messages, tools=TOOLS)
        assert answer.cached >= known - SLACK
        known = answer.prompt
    answer = ask(daemon, next_turn(messages), tools=TOOLS)
    assert first - SLACK <= answer.cached <= first
    assert answer.scores == ask(serve(model, *flags), next_turn(messages), tools=TOOLS).scores


@pytest.mark.parametrize("family", KINDS)
def test_hundreds_of_short_requests_evict_nothing_while_there_is_room(serve, family):
    daemon = serve(MODELS / family, "--device=cpu")
    known = ask(daemon, opening(600)).prompt
    for number in range(1, 270):
        ask(daemon, opening(10, number), max_tokens=1)
    assert ask(daemon, next_turn(opening(600))).cached >= known - SLACK


def test_a_request_that_forbids_or_withdraws_its_tools_keeps_its_prefix(serve):
    daemon = serve(MODELS / "llama", "--device=cpu", "--chat-template", TEMPLATE)
    messages = tool_step(opening(300), text(100, 0))
    known = ask(daemon, messages, tools=TOOLS).prompt
    assert ask(daemon, messages, tools=TOOLS, tool_choice="none").cached == known - 1
    # Not in the middle of a turn, whose reasoning a template may drop.
    messages = next_turn(messages)
    known = ask(daemon, messages, tools=TOOLS).prompt
    summary = ask(daemon, next_turn(messages), tools=[])
    assert summary.cached >= known - SLACK and "tool_calls" not in summary.message
    # Another caller, the same turn again, and a request with no list at all get no tools.
    plain = ask(daemon, next_turn(messages)).prompt
    assert plain < summary.prompt and ask(daemon, next_turn(messages), tools=[], cache_salt="other").prompt == plain
    assert ask(daemon, messages, tools=[]).prompt == ask(daemon, messages).prompt


def test_granites_tools_stay_in_the_prompt_when_they_may_not_be_called(serve):
    daemon = serve("ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0", "--device=cpu")
    messages = [{"role": "user", "content": "Read the file notes.txt."}]
    called = ask(daemon, messages, tools=TOOLS, max_tokens=40, ignore_eos=False)
    forbidden = ask(daemon, messages, tools=TOOLS, tool_choice="none", max_tokens=40, ignore_eos=False)
    assert called.message["tool_calls"] and forbidden.cached == called.prompt - 1
    assert forbidden.message["content"] and "tool_calls" not in forbidden.message
    print(forbidden.message)


def test_a_spent_reasoning_budget_keeps_its_place_against_rivals_and_an_unload(serve, pool):
    daemon = serve(MODELS / "llama", "--chat-template", TEMPLATE, "--parallel=1", "--max-queue=0", script={})
    daemon.script(hold_after=2)
    body = {"messages": opening(10), "max_tokens": 30, "reasoning_budget_tokens": 4}
    answer = pool.submit(daemon.post, CHAT, body)
    generating(daemon, 1)
    rivals = pool.submit(lambda: {daemon.post(CHAT, body).status for _ in iter(lambda: len(daemon.jobs()), 2)})
    unload = pool.submit(daemon.admin, "unload")
    daemon.logs("waiting for running requests")
    daemon.script(hold_after=6)
    assert rivals.result() == {429}
    daemon.script()
    assert answer.result().json()["usage"]["completion_tokens"] == 30
    unload.result()
    first, second = (message["Generate"] for message in daemon.received() if "Generate" in message)
    assert second[1]["replaces"] == first[0] and len(daemon.starts()) == 1


def with_ram(mib):
    """Shell code that starts the engine on a machine with this much RAM available."""
    mount = f'mount --bind meminfo /proc/meminfo && exec {BIN}/stratad "$@"'
    meminfo = f"MemTotal: {64 << 20} kB\\nMemAvailable: {mib << 10} kB\\n"
    return f"printf '{meminfo}' > meminfo; exec unshare -rm sh -c {shlex.quote(mount)} sh \"$@\""


def test_a_context_that_ram_cannot_hold_is_lowered_to_one_that_it_can(serve, tmp_path):
    daemon = serve(long_model("llama", tmp_path), "--device=cpu", "--lazy", "--cache-ram=1GiB", before=with_ram(80))

    def complete(tokens, seed=0):
        return daemon.post("/v1/completions", {"prompt": random_tokens(tokens, seed), "max_tokens": 1})

    # This one is made before any engine has said what fits.
    refusal = complete(100_000)
    assert (refusal.status, error_code(refusal)) == (400, "context_length_exceeded")
    daemon.logs("--cache-ram is lowered")
    context = int(re.search(r"the context is (\d+) tokens and not 262144, because RAM", daemon.log())[1])
    assert (
        daemon.status()["max_context"] == daemon.get("/props").json()["default_generation_settings"]["n_ctx"] == context
    )
    assert [complete(context - 1, seed).status for seed in range(2)] == [200, 200] and complete(context).status == 400
    assert re.search(r"--cache-ram is lowered to [\d.]+ MiB", daemon.log())


def test_experts_give_up_their_ram_for_a_context_that_was_asked_for(serve, tmp_path):
    run("strata-lab", "generate", "qwen36", tmp_path / "m.gguf", "--small", "--expert-count=2000", "--layers=4")
    sizes = json.loads(run("strata", "inspect", tmp_path / "m.gguf", "--json", "--max-context=262144"))
    ram = with_ram((sizes["memory_bytes"] - sizes["kv_bytes"] // 3) >> 20)
    default, asked = (
        serve(tmp_path / "m.gguf", "--device=cpu", *flags, before=ram) for flags in ([], ["--max-context=262144"])
    )
    assert 32768 <= default.status()["max_context"] < 262144 and "read from disk" not in default.log()
    assert asked.status()["max_context"] == 262144 and "read from disk" in asked.log()
