"""Several models on one card. The stand-in gives each process its own memory, so `--vram-limit` plays the card."""

import json

import numpy as np
from api.test_embeddings import each, embed, unit
from harness import EMBEDDERS, MODELS
from harness.asking import ask
from stand_in import CUDA, MOE, driver


def desk(serve, tmp_path, *flags):
    models = {"dense": str(MODELS / "llama"), "moe": str(MOE)}
    (tmp_path / "config.json").write_text(json.dumps({"models": models}))
    return serve(None, "--config", tmp_path / "config.json", *CUDA[2:], *flags, env=driver())


def on_card(daemon):
    models = daemon.status()["models"]
    return [name for name, status in models.items() if (status["device"] or "").startswith("CUDA")]


def test_models_share_a_card_that_holds_both(serve, tmp_path):
    daemon = desk(serve, tmp_path, "--vram-limit=1G")
    assert [ask(daemon, model=name).status for name in ("dense", "moe", "dense")] == [200] * 3
    assert on_card(daemon) == ["dense", "moe"] and len(daemon.starts()) == 2


def test_a_model_takes_the_place_of_another_rather_than_the_cpu(serve, tmp_path):
    daemon = desk(serve, tmp_path, "--vram-limit=100M")
    for name in "dense", "moe", "dense":
        assert ask(daemon, model=name).status == 200 and on_card(daemon) == [name]
    assert "once other models have freed VRAM" in daemon.log() and "GPU is not used" not in daemon.log()


def test_a_decoder_embeds_on_the_card_and_an_encoder_says_that_it_does_not(serve):
    daemon = serve(EMBEDDERS / "qwen3", *CUDA, "--activations=f32", env=driver())
    np.testing.assert_allclose(embed(daemon, each("qwen3", "text") * 3), unit(each("qwen3", "vector") * 3), atol=2e-3)
    assert daemon.status()["device"].startswith("CUDA")
    serve(EMBEDDERS / "bert", *CUDA, env=driver()).logs("encoders run on the CPU")
