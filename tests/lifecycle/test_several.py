"""Several models in one daemon."""

import asyncio
import json
import os
import signal
import threading

import openai
import pytest
from harness import EMBEDDERS, MODELS, TINY, alive, wait_for
from harness.asking import ROUTES, ask, error_code, failure, generating
from harness.engine import run
from prometheus_client.parser import text_string_to_metric_families

FILES = {"a": TINY, "b": MODELS / "granitemoe/model.gguf", "c": MODELS / "qwen3/model.gguf"}
THREE = {name: {"model": str(file)} for name, file in FILES.items()}


@pytest.fixture
def config(tmp_path):
    def write(models=THREE, **top):
        (tmp_path / "config.json").write_text(json.dumps({"models": models, **top}))
        return ["--config", tmp_path / "config.json"]

    return write


def states(daemon):
    return {name: status["state"] for name, status in daemon.status()["models"].items()}


def loaded(daemon):
    return "".join(name for name, state in states(daemon).items() if state == "ready")


def text(daemon, **more):
    return ask(daemon, tokens=8, temperature=0, **more).json()["choices"][0]["message"]["content"]


def test_a_name_picks_its_model_in_every_api(serve, config):
    daemon = serve(None, *config(THREE | {"c": THREE["c"] | {"aliases": ["third"]}}))
    assert daemon.get("/health").status == 200 and not daemon.starts()
    for name, file in FILES.items():
        assert text(daemon, model=name) == text(serve(file))
    assert [ask(daemon, route, model="third").json()["model"] for route in ROUTES] == ["c"] * 3
    assert loaded(daemon) == "abc" and len(daemon.starts()) == 3
    assert [model["id"] for model in daemon.get("/v1/models").json()["data"]] == ["a", "b", "c", "third"]
    assert daemon.get("/props?model=b").json()["model_alias"] == "b" == daemon.requests()[-2]["model"]
    assert daemon.post("/tokenize", {"model": "b", "content": "hi"}).status == 200

    for reply in ask(daemon, model="gpt-4"), ask(daemon, ROUTES[1]), daemon.get("/v1/models/d"):
        error = failure(reply)
        assert (reply.status, error["code"]) == (404, "model_not_found") and "has a, b, c" in error["message"]
    daemon.signal_group()
    assert daemon.exits() == 0 and not any(map(alive, daemon.starts()))


def test_the_default_model_loads_first_and_takes_unknown_names(launch, config):
    daemon = launch(None, *config(default_model="b"), script={"hold_load": True})
    wait_for(daemon.received, "the load")
    assert "READY=1" not in daemon.notes
    assert [daemon.get(f"/health{query}").status for query in ("", "?model=a", "?model=d")] == [503, 200, 404]
    daemon.script()
    assert ask(daemon.ready(), model="gpt-4").json()["model"] == ask(daemon).json()["model"] == "b"
    assert (daemon.status()["state"], loaded(daemon)) == ("ready", "b")

    broken = launch(None, *config(THREE | {"b": {"model": "/none.gguf"}}, default_model="b"))
    assert broken.exits() == 1 and "/none.gguf" in broken.log()


def test_one_entry_is_served_as_one_model_is(serve, config):
    daemon = serve(None, *config({"a": str(TINY)}))
    assert ask(daemon, model="gpt-4").json()["model"] == "a" and "models" not in daemon.status()


def test_top_level_keys_and_flags_are_defaults_for_each_model(serve, config):
    top = {"model": str(TINY), "max_tokens": 5, "system": "Top.", "stop": "e", "sampling": {"top_k": 3}}
    own = {"max_tokens": 9, "system": "Own.", "stop": [], "sampling": {"top_p": 0.5}, "kv": "f32", "no_repack": False}
    daemon = serve(None, *config({"plain": {}, "own": own}, **top), "--kv=int8", "--no-repack", script={})
    assert list(states(daemon)) == ["own", "plain"]

    def seen(**body):
        reply = daemon.post(ROUTES[0], {"messages": [{"role": "user", "content": "hi"}]} | body).json()
        job = daemon.jobs()[-1]
        prompt = daemon.post("/detokenize", {"model": "own", "tokens": job["prompt"]}).json()["content"]
        return job["max_tokens"], prompt.split("\n")[1].partition("<")[0], reply["choices"][0]["message"]["content"]

    daemon.script(tokens=daemon.post("/tokenize", {"model": "own", "content": "yes"}).json()["tokens"])
    assert seen(model="plain") == (5, "Top.", "y")
    assert seen(model="own") == (9, "Own.", "yes")
    assert (daemon.jobs()[-1]["sampling"]["top_k"], daemon.jobs()[-1]["sampling"]["top_p"]) == (3, 0.5)
    messages = [{"role": "system", "content": "Mine."}, {"role": "user", "content": "hi"}]
    assert seen(model="plain", messages=messages, max_tokens=7, stop="s") == (7, "Mine.", "ye")
    assert seen(model="plain", max_tokens=-1)[0] > 1000
    loads = [message["Load"] for message in daemon.received() if "Load" in message]
    assert [(load["kv"], load["no_repack"]) for load in loads] == [("int8", True), ("f32", False)]


def test_default_template_variables_yield_to_a_request(serve, config, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[-1].content }} {{ mood }} {{ enable_thinking }}")
    variables = {"mood": "calm", "enable_thinking": False}
    daemon = serve(
        None, *config({"a": {"model": str(TINY), "chat_template_kwargs": variables}}, chat_template="t.jinja")
    )

    def rendered(**more):
        return daemon.post("/apply-template", {"messages": [{"role": "user", "content": "hi"}], **more}).json()[
            "prompt"
        ]

    assert rendered() == "hi calm False"
    assert rendered(chat_template_kwargs={"mood": "wild"}, enable_thinking=True) == "hi wild True"


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ('{"models": {"a": {}}}', "models.a: it names no model"),
        ('{"models": {"a": "x/y", "a": "x/z"}}', "a is set a second time"),
        ('{"models": ["x/y"]}', "models by name"),
        ('{"models": {"a": {"model": "x/y", "api_key": "k"}}}', "models.a: api_key holds for the whole server"),
        ('{"models": {"a": {"model": "x/y", "max_context": 1}}}', "models.a: max_context: invalid value"),
        ('{"models": {"a": "x/y", "b": {"model": "x/y", "aliases": ["a"]}}}', "two models are called a"),
        ('{"models": {"a": "x/y", "b": "x/y"}, "default_model": "c"}', "default_model is c, but the models are: a, b"),
        ('{"stop": 5}', "stop must be text"),
    ],
)
def test_a_config_that_is_unclear_stops_the_start(launch, tmp_path, contents, words):
    (tmp_path / "config.json").write_text(contents)
    daemon = launch(None, "--config", tmp_path / "config.json", "--offline")
    assert daemon.exits() == 1 and words in daemon.log()


@pytest.mark.parametrize("limit", [{"max_loaded": 2}, {"ram_limit": "220M", "max_context": 256}], ids=["count", "ram"])
def test_the_idle_model_that_was_used_longest_ago_makes_room(serve, config, limit):
    alone = 'echo $(for pid in $(cat starts); do kill -0 "$pid" 2>/dev/null && echo; done | wc -l) >> engines'
    daemon = serve(None, *config(**limit), before=alone)
    for name, expected in ("a", "a"), ("b", "ab"), ("a", "ab"), ("c", "ac"), ("b", "bc"):
        assert ask(daemon, model=name).status == 200 and loaded(daemon) == expected
    assert (daemon.folder / "engines").read_text().split() == ["1", "2", "2", "2"]


def test_a_model_that_no_room_would_help_unloads_nothing(serve, config, tmp_path):
    run("strata-lab", "generate", "qwen36", tmp_path / "big.gguf", "--layers=4", "--sparse")
    models = THREE | {"big": str(tmp_path / "big.gguf"), "embed": str(EMBEDDERS / "bert")}
    daemon = serve(None, *config(models, ram_limit="150M", max_context=256))
    ask(daemon, model="a")
    assert "is available under --ram-limit" in failure(ask(daemon, model="big"))["message"]
    assert "is for embedding" in failure(ask(daemon, model="embed"))["message"]
    assert loaded(daemon) == "a" and len(daemon.starts()) == 1


def test_a_switch_cuts_no_answer_and_later_requests_wait_behind_it(serve, config, pool):
    daemon = serve(None, *config(max_loaded=1, drain_timeout=0.05), script={"hold_after": 2})
    running = pool.submit(ask, daemon, model="a", n=6)
    generating(daemon, 4)
    other = pool.submit(ask, daemon, model="b")
    daemon.logs("waiting for a to make room")
    later = pool.submit(ask, daemon, model="a")
    generating(daemon, 4, 2)
    assert daemon.get("/health?model=a").status == 200 and len(daemon.starts()) == 1
    daemon.script()
    assert [error_code(reply.result()) for reply in (running, other, later)] == [None] * 3
    loads = [message["Load"]["model"] for message in daemon.received() if "Load" in message]
    assert loads == [str(FILES[name]) for name in "aba"]


def test_an_idle_model_goes_before_a_busy_one(serve, config, pool):
    daemon = serve(None, *config(max_loaded=2), script={"hold_after": 2})
    running = pool.submit(ask, daemon, model="a")
    generating(daemon)
    assert [ask(daemon, tokens=1, model=name).status for name in "bc"] == [200, 200] and loaded(daemon) == "ac"
    daemon.script()
    assert error_code(running.result()) is None


def test_no_model_starves_while_another_is_never_idle(serve, config, pool):
    daemon = serve(None, *config(max_loaded=1))
    done = threading.Event()

    def keep_busy():
        while not done.is_set():
            assert error_code(ask(daemon, tokens=30, model="a")) is None

    crowd = [pool.submit(keep_busy) for _ in range(6)]
    try:
        assert [error_code(ask(daemon, model=name)) for name in "bcbc"] == [None] * 4
    finally:
        done.set()
    assert [each.result() for each in crowd] == [None] * 6


@pytest.mark.parametrize("ending", ["crash", "stop"])
def test_a_switch_that_waits_survives_a_crash_and_ends_with_a_stop(serve, config, pool, ending):
    daemon = serve(None, *config(max_loaded=1), script={"hold_after": 2})
    running = pool.submit(ask, daemon, model="a")
    generating(daemon)
    waiting = [pool.submit(ask, daemon, tokens=1, model="b")]
    daemon.logs("waiting for a to make room")
    waiting.append(pool.submit(ask, daemon, tokens=1, model="a"))
    generating(daemon, 1, 2)
    os.kill(daemon.starts()[0] if ending == "crash" else daemon.process.pid, signal.SIGTERM)
    assert error_code(running.result()) == "engine_died"
    assert [error_code(reply.result()) for reply in waiting] == [None if ending == "crash" else "stopping"] * 2
    if ending == "stop":
        assert daemon.exits() == 0 and len(daemon.starts()) == 1


def test_loads_go_one_at_a_time_while_a_loaded_model_answers(serve, config, pool):
    daemon = serve(None, *config(), script={})
    ask(daemon, model="a")
    daemon.script(hold_load=True)
    waiting = [pool.submit(ask, daemon, model=name) for name in "bc"]
    daemon.logs("waiting for another model to load")
    wait_for(lambda: len(daemon.starts()) == 2, "the first of them")
    assert ask(daemon, model="a").status == 200 and len(daemon.starts()) == 2
    daemon.script()
    assert [reply.result().status for reply in waiting] == [200, 200]


def test_a_model_that_cannot_start_fails_alone(serve, config):
    daemon = serve(None, *config(THREE | {"b": THREE["b"] | {"engine_program": "/none"}, "c": "/none.gguf"}))
    for name, cause in ("b", "cannot run /none"), ("c", "/none.gguf"):
        reply = ask(daemon, model=name, stream=True)
        assert reply.status == 503 and cause in failure(reply)["message"]
        assert cause in daemon.get(f"/health?model={name}").json()["error"]["message"]
    assert ask(daemon, model="a").status == daemon.get("/health").status == 200
    assert states(daemon) == {"a": "ready", "b": "failed", "c": "failed"}


def test_the_cli_and_the_metrics_know_them_all(serve, config):
    daemon = serve(None, *config())
    assert [daemon.admin("load", name) for name in "ac"] == ["loaded a\n", "loaded c\n"]
    assert daemon.admin("chat", "--model=c", "--max-tokens=3", "hi")
    assert "ANTHROPIC_MODEL='c'" in daemon.admin("connect", "claude", "--model=c")
    for words in ["load"], ["load", "d"], ["unload", "d"], ["chat", "hi"], ["connect", "claude"]:
        refused = daemon.cli(*words)
        assert refused.returncode and "a, b, c" in refused.stderr
    assert "a: ready; 0 running, 0 waiting, on CPU" in (shown := daemon.admin("status")) and "b: unloaded" in shown
    families = text_string_to_metric_families(daemon.get("/metrics").text)
    samples = {
        (sample.name, *sorted(sample.labels.values())): sample.value for each in families for sample in each.samples
    }
    assert samples["strata_model_state", "a", "ready"] == samples["strata_model_state", "b", "unloaded"] == 1
    assert samples["strata_model_tokens_total", "c", "generated"] == samples["strata_generated_tokens_total",] == 3

    assert daemon.admin("unload", "a") == "unloaded a\n" and loaded(daemon) == "c"
    assert daemon.post("/load", {"model": "b"}).status == daemon.post("/unload", {"model": "c"}).status == 200
    assert loaded(daemon) == "b"
    assert daemon.admin("unload") == "unloaded all models\n" and not any(map(alive, daemon.starts()))


def test_names_are_only_for_those_with_the_key(serve, config):
    daemon = serve(None, *config({"first": str(TINY), "second": str(TINY)}, api_key="key"))
    assert all("second" not in daemon.get(path).text for path in ("/health", "/health?model=d", "/api/tags"))


def test_a_reload_adds_and_removes_models_or_changes_nothing(serve, config, pool):
    daemon = serve(None, *config({"a": THREE["a"], "b": THREE["b"]}), script={"hold_after": 2})
    daemon.admin("load", "a")
    config({"a": "/none.gguf", "c": THREE["c"]})
    assert "a: cannot open the model" in daemon.cli("reload").stderr
    assert states(daemon) == {"a": "ready", "b": "unloaded"}

    running = pool.submit(ask, daemon, model="a")
    generating(daemon)
    config({"b": THREE["b"], "c": THREE["c"]}, max_loaded=1)
    reload = pool.submit(daemon.admin, "reload")
    wait_for(lambda: list(states(daemon)) == ["b", "c"], "the new names")
    assert ask(daemon, model="a").status == 404 and not reload.done()
    waiting = pool.submit(ask, daemon, model="c")
    daemon.logs("waiting for a to make room")
    daemon.script()
    assert [error_code(running.result()), error_code(waiting.result())] == [None, None] and reload.result()
    assert not alive(daemon.starts()[0])

    config({"b": THREE["b"]})
    daemon.admin("reload")
    assert ask(daemon, model="any").json()["model"] == "b" and "models" not in daemon.status()


def test_cached_models_are_served_under_their_names_as_they_come_and_go(serve, hub):
    daemon = serve(None, "--serve-cached", env=hub.env)
    assert daemon.get("/v1/models").json()["data"] == [] and "strata pull" in failure(ask(daemon))["message"]
    daemon.admin("pull", "owner/tiny:Q8_0")
    calls = hub.calls
    assert ask(daemon, model="owner/tiny:q8_0").json()["model"] == "owner/tiny:Q8_0"
    assert states(daemon) == {"owner/tiny": "unloaded", "owner/tiny:Q8_0": "ready"}
    assert ask(daemon, model="owner/other").status == 404 and hub.calls == calls and len(daemon.starts()) == 1
    daemon.admin("rm", "owner/tiny:Q8_0")
    assert [model["name"] for model in daemon.get("/api/tags").json()["models"]] == ["owner/tiny"]
    assert not alive(daemon.starts()[0])


def test_five_hundred_requests_at_once_are_all_answered(serve):
    daemon = serve(TINY)
    ask(daemon)
    before = daemon.peak_mib()

    async def crowd():
        client = openai.AsyncOpenAI(base_url=f"{daemon.url}/v1", api_key="none", max_retries=0)
        asked = [[{"role": "user", "content": f"Label row {number}."}] for number in range(500)]
        options = {"model": "any", "max_tokens": 40, "extra_body": {"ignore_eos": True}}
        return await asyncio.gather(*(client.chat.completions.create(messages=each, **options) for each in asked))

    assert [answer.usage.completion_tokens for answer in asyncio.run(crowd())] == [40] * 500
    assert daemon.peak_mib() < before + 150
