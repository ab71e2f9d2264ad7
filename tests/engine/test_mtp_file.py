"""An MTP layer that was published apart from its model is found, or else the user hears how to get it."""

import json
import shutil

import pytest
from harness import wait_for
from harness.engine import chosen, complete, random_tokens, run

ADVICE = "put its mtp-*.gguf beside it"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    for name, family, *flags in ("model", "flash-next"), ("mtp", "flash-next", "--mtp"), ("other", "qwen36", "--mtp"):
        run("strata-lab", "generate", family, folder / name, "--small", "--layers=4", *flags)
    return folder


def place(source, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copyfile(source, path)


def assert_drafts(daemon):
    """Random tokens give lookup nothing to guess."""
    answer = chosen(complete(daemon, random_tokens(20), 8))
    wait_for(lambda: (daemon.status()["engine"] or {}).get("drafted_tokens"), "drafts")
    assert daemon.status()["advice"] is None
    return answer


@pytest.mark.parametrize(
    ("model", "layer"),
    [("m-IQ3_S.gguf", "mtp-m-Q8_0.gguf"), ("m.gguf", "MTP/mtp-m-shared-Q4_K_M.gguf"), ("m.gguf", "MTP.gguf")],
)
def test_a_file_beside_the_model_is_used_unasked(serve, files, tmp_path, model, layer):
    model = place(files / "model", tmp_path / model)
    place(files / "mtp", tmp_path / layer)
    place(files / "other", tmp_path / "mtp-m-Q4_0.gguf")
    daemon = serve(model, "--device=cpu")
    daemon.logs(f"drafts come from the MTP layer in {tmp_path / layer}")
    plain = serve(model, "--device=cpu", "--speculate=off")
    assert assert_drafts(daemon) == chosen(complete(plain, random_tokens(20), 8)) and "MTP" not in plain.log()


def test_without_one_the_log_and_the_doctor_say_how_to_get_it_and_a_load_takes_it_up(serve, files, tmp_path):
    model = place(files / "model", tmp_path / "m.gguf")
    place(files / "other", tmp_path / "mtp-other.gguf")
    daemon = serve(model, "--device=cpu", env={"HF_HOME": tmp_path})
    daemon.logs(ADVICE)
    assert "mtp-other.gguf does not fit it" in daemon.log()
    findings = json.loads(daemon.cli("doctor", "--json", "--port=0").stdout)
    [finding] = [finding for finding in findings if finding["subject"] == "drafts"]
    assert finding["verdict"] == "warning" and ADVICE in finding["remedy"]
    place(files / "mtp", tmp_path / "mtp-m.gguf")
    daemon.admin("reload")
    assert_drafts(daemon)


def test_the_repositorys_smallest_is_fetched_once_and_is_never_taken_for_the_model(serve, files, hub):
    layer = (files / "mtp").read_bytes()
    hub.files = {"m-Q4_K_M.gguf": (files / "model").read_bytes(), "MTP/mtp-m-shared-Q4_K_M.gguf": layer}
    hub.files |= dict.fromkeys(["MTP/mtp-m-Q4_K_M.gguf", "MTP/mtp-m-shared-Q8_0.gguf"], b"larger")
    assert_drafts(serve("owner/tiny:Q4_K_M", "--device=cpu", env=hub.env))
    calls = hub.calls
    assert_drafts(serve("owner/tiny", "--device=cpu", env=hub.env))
    # The model's header, the model and the layer.
    assert (hub.calls, len(hub.offsets)) == (calls, 3)


def test_a_repository_without_one_is_asked_only_once_and_a_failed_download_costs_only_the_drafts(serve, files, hub):
    hub.files = {"m.gguf": (files / "model").read_bytes()}
    serve("owner/tiny", "--device=cpu", env=hub.env).logs(ADVICE)
    calls = hub.calls
    serve("owner/tiny", "--device=cpu", env=hub.env).logs(ADVICE)
    assert hub.calls == calls
    [listing] = hub.home.glob("huggingface/hub/*/strata-files-v1/*")
    listing.write_text("m.gguf\nmtp-m.gguf")
    serve("owner/tiny", "--device=cpu", env=hub.env).logs("none could be fetched")
