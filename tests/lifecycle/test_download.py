"""From a repository's name to a running model, over a network that fails."""

import base64
import shutil
import signal
import time
from email.utils import formatdate

import numpy as np
import pytest
from harness import MODELS, wait_for
from harness.asking import ask, failure
from harness.files import rewrite, with_settings
from harness.hub import Hub

WEIGHTS = (MODELS / "granitemoe/model.safetensors").read_bytes()


def cached_weights(hub):
    return [path.read_bytes() for path in hub.home.glob("huggingface/hub/models--owner--tiny/snapshots/*/model.*s")]


def partial_bytes(hub):
    return sum(path.stat().st_size for path in hub.home.glob("huggingface/hub/*/blobs/" + "?" * 64 + ".incomplete"))


def test_the_second_start_needs_neither_the_network_nor_a_conversion(serve, hub):
    first = serve("owner/tiny:Q8_0", env=hub.env)
    assert ask(first).status == 200 and cached_weights(hub) == [WEIGHTS]
    first.logs("quantizing to Q8_0")
    [converted] = (hub.home / "strata").iterdir()
    before = hub.calls, converted.stat().st_mtime_ns
    assert ask(serve("owner/tiny:q8_0", env=hub.env)).status == 200
    assert (hub.calls, converted.stat().st_mtime_ns) == before


def test_a_quant_picks_one_file_of_a_gguf_repository(serve, launch, hub):
    hub.files = {"tiny-F16.gguf": (MODELS / "llama/model.gguf").read_bytes(), "tiny-Q4_0.gguf": b"not wanted"}
    assert ask(serve("owner/tiny:F16", env=hub.env)).status == 200 and len(hub.offsets) == 1
    wrong = launch("owner/tiny:Q5_K_M", env=hub.env)
    assert wrong.exits() == 1 and "has no Q5_K_M file; it has F16, Q4_0" in wrong.log()


@pytest.mark.parametrize(
    ("number", "ranges"), [(signal.SIGTERM, True), (signal.SIGKILL, True), (signal.SIGKILL, False)]
)
def test_an_interrupted_download_is_not_taken_for_whole_and_resumes(launch, hub, number, ranges):
    hub.stall_after = 100_000
    daemon = launch("owner/tiny", env=hub.env)
    wait_for(lambda: partial_bytes(hub) == 100_000, "a part of the weights")
    assert wait_for(lambda: daemon.status()["progress"], "progress")["stage"] == "downloading"
    assert daemon.get("/health").status == 503
    daemon.process.send_signal(number)
    assert daemon.exits() == (0 if number == signal.SIGTERM else -number)

    offline = launch("owner/tiny", "--offline", env=hub.env)
    assert offline.exits() == 1 and "is not whole" in offline.log()
    hub.stall_after, hub.ignore_ranges = None, not ranges
    assert ask(daemon.start().ready()).status == 200
    assert (hub.offsets, cached_weights(hub)) == ([0, 100_000 * ranges], [WEIGHTS])


def test_a_connection_that_keeps_breaking_still_gets_there(serve, hub):
    hub.cut_after = len(WEIGHTS) // 5 + 1
    serve("owner/tiny", env=hub.env)
    assert (hub.offsets, cached_weights(hub)) == (list(range(0, len(WEIGHTS), hub.cut_after)), [WEIGHTS])


@pytest.mark.parametrize(
    ("fault", "value", "cause"), [("corrupt", True, "does not match its checksum"), ("status", 403, "403 Forbidden")]
)
def test_what_is_not_the_file_is_never_cached(launch, hub, fault, value, cause):
    sound = getattr(hub, fault)
    setattr(hub, fault, value)
    daemon = launch("owner/tiny", env=hub.env)
    assert daemon.exits() == 1 and cause in daemon.log()
    assert (cached_weights(hub), partial_bytes(hub)) == ([], 0)
    setattr(hub, fault, sound)
    assert ask(daemon.start().ready()).status == 200


def test_two_daemons_share_one_download(launch, hub):
    hub.stall_after = 100_000
    daemons = [launch("owner/tiny:Q8_0", env=hub.env) for _ in "ab"]
    for daemon in daemons:
        daemon.logs("downloading")
    hub.released.set()
    assert [ask(daemon.ready()).status for daemon in daemons] == [200, 200] and hub.offsets == [0]


def test_a_gated_repository_asks_for_the_token(launch, hub):
    hub.token = "hf_test"
    refused = launch("owner/tiny", env=hub.env)
    assert refused.exits() == 1 and "set HF_TOKEN" in refused.log()
    assert ask(launch("owner/tiny", env=hub.env | {"HF_TOKEN": "hf_test"}).ready()).status == 200


@pytest.mark.parametrize("login", ["", "me:hush@"])
def test_the_token_or_login_goes_only_to_the_hub(serve, hub, tmp_path, login):
    hub.storage = Hub(tmp_path)
    hub.storage.files = hub.files
    endpoint = hub.env["HF_ENDPOINT"].replace("//", f"//{login}")
    serve("owner/tiny", env=hub.env | {"HF_TOKEN": "hush", "HF_ENDPOINT": endpoint})
    hub.storage.close()
    expected = f"Basic {base64.b64encode(b'me:hush').decode()}" if login else "Bearer hush"
    assert (hub.logins, hub.storage.logins, hub.storage.offsets) == ({expected}, {None}, [0])


def test_no_error_quotes_the_endpoints_password(launch, hub):
    hub.close()
    for endpoint in hub.env["HF_ENDPOINT"].replace("//", "//me:hush@"), "me:hush@127.0.0.1":
        daemon = launch("owner/tiny", env=hub.env | {"HF_ENDPOINT": endpoint})
        assert daemon.exits() == 1 and "hush" not in daemon.log()


def test_a_small_file_is_verified_by_its_etag(launch, hub):
    hub.damaged = {"config.json": hub.files["config.json"].replace(b"  ", b"\t\t", 1)}
    daemon = launch("owner/tiny", env=hub.env)
    assert daemon.exits() == 1 and "config.json of owner/tiny: what arrived does not match" in daemon.log()


def forget_listing(hub):
    """Leaves the cache as the hub's own tools would."""
    shutil.rmtree(hub.home / "huggingface/hub/models--owner--tiny/strata-files-v1")


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_cache_that_lacks_the_generation_config_is_completed(launch, hub, is_listed):
    hub.files["generation_config.json"] = b'{"top_k": 7}'
    launch("owner/tiny", env=hub.env).ready()
    next(hub.home.glob("huggingface/hub/*/snapshots/*/generation_config.json")).unlink()
    if is_listed:
        assert launch("owner/tiny", "--offline", env=hub.env).exits() == 1
    else:
        forget_listing(hub)
    props = launch("owner/tiny", env=hub.env).ready().get("/props").json()
    assert (props["default_generation_settings"]["params"]["top_k"], hub.offsets) == (7, [0])


def test_a_repository_without_a_generation_config_starts_without_the_hub(serve, hub):
    hub.files.pop("generation_config.json", None)
    serve("owner/tiny", env=hub.env)
    calls = hub.calls
    serve("owner/tiny", env=hub.env)
    assert hub.calls == calls
    forget_listing(hub)
    hub.close()
    assert ask(serve("owner/tiny", env=hub.env)).status == 200


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_cached_variant_does_not_stand_in_for_the_plain_quant(launch, hub, is_listed):
    hub.files = {"m-UD-Q4_K_M.gguf": (MODELS / "llama/model.gguf").read_bytes()}
    hub.files["m-Q4_K_M.gguf"] = (MODELS / "qwen3/model.gguf").read_bytes()
    launch("owner/tiny:UD-Q4_K_M", env=hub.env).ready()
    if not is_listed:
        forget_listing(hub)
    assert launch("owner/tiny:Q4_K_M", "--offline", env=hub.env).exits() == 1
    daemon = launch("owner/tiny:Q4_K_M", env=hub.env, script={}).ready()
    assert daemon.received()[0]["Load"]["model"].endswith("/m-Q4_K_M.gguf")


def test_a_wrong_name_and_a_missing_hub_are_told_apart(launch, hub):
    unknown = launch("owner/other", env=hub.env)
    assert unknown.exits() == 1 and "owner/other: the hub answered 404" in unknown.log()
    hub.close()
    cut_off = launch("owner/tiny", env=hub.env)
    assert cut_off.exits() == 1 and "cannot be reached: Connection refused" in cut_off.log()


@pytest.mark.parametrize(("trap", "cause"), [("", "SIGXFSZ"), ("trap '' XFSZ", "File too large")])
def test_a_conversion_that_is_killed_or_has_no_room_leaves_nothing_that_looks_whole(serve, hub, trap, cause):
    daemon = serve("owner/tiny:Q8_0", "--lazy", env=hub.env, before=f"{trap}\nulimit -c 0; ulimit -f 100")
    assert cause in failure(ask(daemon))["message"]
    assert not list(hub.home.glob("strata/*.gguf"))
    daemon.write_program()
    daemon.admin("load")
    assert [path.suffix for path in (hub.home / "strata").iterdir()] == [".gguf"]


@pytest.mark.parametrize(
    "headers",
    [
        lambda: {"Retry-After": "2"},
        lambda: {"Retry-After": formatdate(time.time() + 4, usegmt=True)},
        lambda: {"RateLimit": '"api";r=0;t=1'},
    ],
)
def test_a_rate_limit_is_waited_out(serve, hub, headers):
    hub.limits = [headers(), {}]
    start = time.monotonic()
    daemon = serve("owner/tiny", env=hub.env)
    assert time.monotonic() - start > 2 and "for the hub's rate limit" in daemon.log()


def test_a_wait_for_the_hub_can_be_stopped_and_a_very_long_one_is_not_begun(launch, hub):
    hub.limits = [{"Retry-After": "300"}, {"Retry-After": "86400"}]
    daemon = launch("owner/tiny", env=hub.env)
    daemon.logs("waiting 300 s")
    daemon.process.terminate()
    assert daemon.exits() == 0
    assert daemon.start().exits() == 1 and "try again in 86400 s, or set HF_TOKEN" in daemon.log()


@pytest.mark.parametrize("flags", [["--offline"], []])
def test_a_cached_revision_starts_without_refs_main_or_the_hub(serve, hub, flags):
    serve("owner/tiny", env=hub.env)
    [main] = hub.home.glob("huggingface/hub/*/refs/main")
    main.rename(main.with_name("v1.0"))
    hub.token = "that nobody has"
    assert ask(serve("owner/tiny", *flags, env=hub.env)).status == 200


PADDING = bytes(64 << 20)


def offer_padded(hub, folder, *patterns):
    hub.files = {}
    hub.offer(folder, *patterns)
    hub.files |= {name: data + PADDING for name, data in hub.files.items() if name.endswith((".gguf", ".safetensors"))}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "rwkv6"}, "rwkv6"),
        ({"keys": {"tokenizer.ggml.pre": "unheard-of"}}, "unheard-of"),
        ({"keys": {"llama.attention.max_alibi_bias": 8.0}}, "max_alibi_bias"),
        ({"change": lambda all: all.update({"x.weight": np.ones(8, "f8")}), "split_max_tensors": 16}, "weight type"),
        ({"change": lambda all: all.pop("blk.2.ffn_up.weight"), "split_max_tensors": 16}, "blk.2.ffn_up"),
    ],
)
def test_a_gguf_that_cannot_run_is_refused_from_its_header(launch, hub, tmp_path, options, cause):
    offer_padded(hub, rewrite("llama", tmp_path / "m.gguf", **options).parent, "*.gguf")
    daemon = launch("owner/tiny", env=hub.env)
    assert daemon.exits() == 1 and cause in daemon.log() and "cannot run, so it was not downloaded" in daemon.log()
    assert hub.sent_bytes < len(PADDING) / 2 and partial_bytes(hub) == 0


def test_a_folder_that_cannot_run_is_refused_from_its_headers(launch, hub, tmp_path):
    offer_padded(hub, with_settings("llama", tmp_path, hidden_size=64), "*.json", "*.safetensors")
    daemon = launch("owner/tiny", env=hub.env)
    assert daemon.exits() == 1 and "has the shape" in daemon.log() and hub.sent_bytes < len(PADDING) / 2


@pytest.mark.parametrize("patterns", [["model.gguf"], ["*.json", "*.safetensors"]])
def test_a_large_model_that_can_run_passes_that_check(serve, hub, patterns):
    offer_padded(hub, MODELS / "qwen4_exp", *patterns)
    assert ask(serve("owner/tiny", env=hub.env)).status == 200
