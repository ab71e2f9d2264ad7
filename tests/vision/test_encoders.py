"""The encoders against transformers, from each kind of file, and what the engine remembers of an image."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import MODELS, TINY, Daemon, alive, listening, wait_for
from harness.asking import CHAT, MESSAGES, RESPONSES, ROUTES, error_code
from harness.engine import TOLERANCE
from PIL import Image
from stand_in import driver

from .asking import distance, parity, scored, send, user
from .pictures import QWEN_CASES, SMOLVLM, SMOLVLM_CASES, mosaic, saved, sign

QWEN = MODELS / "qwen3_5_moe"
FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen4_exp"]
EXACT = ("--vision", "--kv", "f32")


@pytest.mark.parametrize("family", FAMILIES)
def test_qwen_matches_transformers_with_requests_at_the_same_time(serve, family):
    daemon = serve(MODELS / family, *EXACT, "--cache-ram", "0")
    with ThreadPoolExecutor() as pool:
        assert max(pool.map(lambda _: parity(daemon, family, QWEN_CASES), range(3))) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_qwen_matches_transformers_on_the_stand_in_driver(serve, family):
    flags = ("--device", "cuda", "--vram-reserve-mib", "0")
    daemon = serve(MODELS / family, *EXACT, *flags, env=driver())
    assert parity(daemon, family, QWEN_CASES) < TOLERANCE


def test_an_mmproj_is_found_beside_the_model_or_named_or_downloaded(serve, hub, tmp_path):
    hub.offer(QWEN, "*.gguf")
    del hub.files["model.safetensors"]
    shutil.copy(QWEN / "model.gguf", tmp_path)
    # An mmproj states no bounds, so every image gets as many tokens as the folder's processor allows at most.
    flags = ("--kv", "f32", "--image-tokens", "64")
    question = user(CHAT, saved(mosaic((700, 333))), "what?")
    expected = scored(serve(QWEN, "--vision", *flags), question)[1]
    for model, *encoder in [
        (QWEN / "model.gguf", "--vision"),
        (tmp_path / "model.gguf", "--mmproj", QWEN / "mmproj.gguf"),
        (tmp_path / "model.gguf", "--mmproj", QWEN),
        ("owner/tiny", "--vision"),
    ]:
        assert distance(scored(serve(model, *encoder, *flags, env=hub.env), question)[1], expected) < TOLERANCE


@pytest.mark.parametrize(
    ("model", "mmproj", "cause"),
    [
        (QWEN, QWEN / "absent.gguf", "absent.gguf"),
        (QWEN, QWEN / "model.gguf", "holds no vision encoder"),
        (MODELS / "granitemoe", QWEN / "mmproj.gguf", "to belong to this model"),
    ],
)
def test_a_wrong_encoder_ends_the_start(launch, model, mmproj, cause):
    daemon = launch(model, "--mmproj", mmproj)
    assert daemon.exits() == 1 and cause in daemon.log() and not daemon.starts()


@pytest.mark.parametrize(("model", "flags", "advice"), [(QWEN, [], "with --vision"), (TINY, ["--vision"], "--mmproj")])
def test_an_image_without_an_encoder_is_refused(serve, model, flags, advice):
    daemon = serve(model, *flags, script={})
    for route in ROUTES:
        reply = send(daemon, route, [user(route, saved(mosaic((9, 9))))])
        assert reply.status == 400 and advice in reply.json()["error"]["message"]
    assert daemon.received()[0]["Load"]["vision"] is None and not daemon.get("/health").json()["images"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_history_is_reused_but_never_for_another_image(serve, family):
    daemon, fresh = (serve(MODELS / family, *EXACT, "--cache-ram", size) for size in ("1GiB", "0"))
    first, other = mosaic((250, 250)), mosaic((250, 250)).rotate(90)
    later = [{"role": "assistant", "content": "so"}, user(CHAT, "and?")]
    scored(daemon, user(CHAT, saved(first), "what?"))
    for picture, is_known in [(first, True), (other, False)]:
        messages = [user(CHAT, saved(picture), "what?"), *later]
        usage, found = scored(daemon, *messages)
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        assert cached > 64 if is_known else cached < 16
        assert distance(found, scored(fresh, *messages)[1]) < TOLERANCE


@pytest.fixture(scope="module")
def smolvlm():
    """With one view for an image, which takes a fifth of the time."""
    with Daemon(f"{SMOLVLM}:Q8_0", "--vision", "--image-tokens", "64") as daemon:
        yield daemon.ready(600)


@pytest.mark.parametrize(("route", "word"), list(zip(ROUTES, ["river", "window", "garden"], strict=True)))
def test_smolvlm_reads_a_word_and_names_a_colour(smolvlm, route, word):
    colour = {CHAT: "red", MESSAGES: "blue", RESPONSES: "green"}[route]
    for picture, question, answer in [
        (sign(word.upper(), (512, 512)), "What word is written in the image?", word),
        (Image.new("RGB", (64, 64), colour), "What color is the image?", colour),
    ]:
        reply = send(smolvlm, route, [user(route, saved(picture), question)], 16)
        assert reply.status == 200, reply.text + smolvlm.log()
        body = reply.json()
        message = body["choices"][0]["message"] if route == CHAT else body.get("output", [body])[-1]
        assert answer in (message["content"] if route == CHAT else message["content"][0]["text"]).lower()


def test_smolvlm_matches_transformers_and_stops_in_mid_image(launch, pool):
    daemon = launch(SMOLVLM, *EXACT).ready(600)
    assert parity(daemon, "smolvlm", SMOLVLM_CASES) < 2e-2

    [engine] = daemon.starts()
    hundred_views = [user(CHAT, *(saved(mosaic((n, n))) for n in range(50, 56)))]

    def encoding(**more):
        idle, reply = cpu_seconds(engine), pool.submit(send, daemon, CHAT, hundred_views, **more)
        wait_for(lambda: cpu_seconds(engine) > idle + 1, "the encoder to be at work")
        return reply

    encoding(stream=True).result().close()
    wait_for(lambda: daemon.requests()[0]["outcome"] == "disconnected", "the hang-up to be noticed")
    wait_for(lambda: daemon.status()["engine"]["running"] == 0, "the engine to drop the job")
    reply = encoding()
    daemon.signal_group()
    assert error_code(reply.result()) == "engine_died"
    assert daemon.exits() == 0 and daemon.starts() == [engine] and not alive(engine) and not listening(daemon.port)


def cpu_seconds(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return int(stat.read().rpartition(")")[2].split()[11]) / os.sysconf("SC_CLK_TCK")
