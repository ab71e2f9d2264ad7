"""Embeddings and reranking, against transformers."""

import json
import math
import shutil

import numpy as np
import openai
import pytest
from harness import EMBEDDERS, TINY
from harness.asking import ask, failure
from harness.engine import run

from .replay import edit_json

BERT = EMBEDDERS / "bert"
EXACT = ("--device=cpu", "--kv=f32", "--activations=f32")


def reference(name):
    return json.loads((EMBEDDERS / name / "reference.json").read_text())


def each(name, key):
    return [case[key] for case in reference(name)["cases"]]


def unit(vectors):
    return np.array(vectors) / np.linalg.norm(vectors, axis=-1, keepdims=True)


def embed(daemon, texts, **more):
    reply = daemon.post("/v1/embeddings", {"input": texts, **more})
    assert reply.status == 200, reply.text
    return np.array([item["embedding"] for item in reply.json()["data"]])


def rerank(daemon, name, **more):
    reply = daemon.post("/v1/rerank", {"query": reference(name)["query"], "documents": each(name, "text"), **more})
    assert reply.status == 200, reply.text
    return reply.json()


@pytest.mark.parametrize("form", ["{}", "{}/model.gguf", "{}:F32"])
@pytest.mark.parametrize("name", ["bert", "xlm_roberta", "qwen3"])
def test_vectors_are_those_of_transformers(serve, tmp_path, name, form):
    daemon = serve(form.format(EMBEDDERS / name), *EXACT, env={"XDG_CACHE_HOME": tmp_path})
    for text, tokens in zip(each(name, "text"), each(name, "tokens"), strict=True):
        assert daemon.post("/tokenize", {"content": text, "add_special": True}).json()["tokens"] == tokens
    for given in each(name, "text"), each(name, "tokens"):
        np.testing.assert_allclose(embed(daemon, given), unit(each(name, "vector")), atol=2e-5)
    raw = daemon.post("/api/embeddings", {"prompt": each(name, "text")[0]}).json()["embedding"]
    np.testing.assert_allclose(raw, each(name, "vector")[0], atol=2e-4)


@pytest.mark.parametrize(
    "model",
    ["bert_reranker", "bert_reranker:F32", "xlm_roberta_reranker", "xlm_roberta_reranker/model.gguf"],
)
def test_scores_are_those_of_transformers_and_the_best_come_first(serve, tmp_path, model):
    name = model.partition(":")[0].partition("/")[0]
    daemon = serve(EMBEDDERS / model, *EXACT, env={"XDG_CACHE_HOME": tmp_path})
    logits = each(name, "logit")
    answer = rerank(daemon, name)
    assert [result["index"] for result in answer["results"]] == list(np.argsort(logits)[::-1])
    for result in answer["results"]:
        assert result["relevance_score"] == pytest.approx(1 / (1 + math.exp(-logits[result["index"]])), abs=1e-5)
    assert answer["usage"]["prompt_tokens"] == sum(map(len, each(name, "tokens")))
    documents = [{"text": text} for text in each(name, "text")]
    [best] = rerank(daemon, name, documents=documents, top_n=1, return_documents=True)["results"]
    assert best == answer["results"][0] | {"document": documents[best["index"]]}


@pytest.mark.parametrize("name", ["bert", "qwen3"])
def test_a_vector_does_not_depend_on_what_is_embedded_beside_it(serve, pool, tmp_path, name):
    daemon = serve(f"{EMBEDDERS / name}:Q8_0", "--device=cpu", env={"XDG_CACHE_HOME": tmp_path})
    texts = each(name, "text")
    alone = np.array([embed(daemon, text)[0] for text in texts])
    assert (alone * unit(each(name, "vector"))).sum(1).min() > 0.998
    for crowd in pool.map(lambda count: embed(daemon, texts * count), [1, 7, 60, 2, 25]):
        np.testing.assert_array_equal(crowd, np.tile(alone, (len(crowd) // len(texts), 1)))


def test_a_text_longer_than_a_pass_is_embedded_whole(serve):
    daemon = serve(EMBEDDERS / "qwen3", "--device=cpu")
    tokens = [1 + number % 300 for number in range(900)]
    first, changed, short = embed(daemon, [tokens, [7, *tokens[1:]], tokens[-100:]])
    assert abs(first - changed).max() > 0 and abs(first - short).max() > 1e-3
    np.testing.assert_array_equal(embed(daemon, tokens)[0], first)


def test_the_sdk_and_llama_servers_clients_get_their_shapes(serve):
    daemon = serve(BERT, *EXACT)
    texts, expected = each("bert", "text"), np.array(each("bert", "vector"))
    client = openai.OpenAI(base_url=daemon.url, api_key="none")
    answer = client.embeddings.create(model="any", input=texts, dimensions=8)
    np.testing.assert_allclose([item.embedding for item in answer.data], unit(expected[:, :8]), atol=1e-4)
    assert answer.usage.total_tokens == sum(map(len, each("bert", "tokens")))
    [item] = daemon.post("/embedding", {"content": texts[0]}).json()
    np.testing.assert_allclose(item["embedding"], unit(expected[:1]), atol=2e-5)


def test_a_special_tokens_spelling_stays_text(serve):
    for name, spelling, token in ("bert", "[SEP]", 3), ("xlm_roberta", "</s>", 2):
        daemon = serve(EMBEDDERS / name)
        tokens = daemon.post("/tokenize", {"content": spelling, "parse_special": False, "add_special": True})
        assert tokens.json()["tokens"].count(token) == 1
        np.testing.assert_array_equal(embed(daemon, spelling), embed(daemon, tokens.json()["tokens"]))


def test_a_long_text_is_refused_unless_it_may_be_cut(serve):
    daemon = serve(BERT)
    for text in "fog " * 95, "fog " * 3_000_000:
        error = failure(daemon.post("/v1/embeddings", {"input": ["short", text]}))
        assert error["param"] == "input[1]" and "maximum context length is 96" in error["message"]
        np.testing.assert_array_equal(embed(daemon, text, truncate=True), embed(daemon, "fog " * 94))

    daemon = serve(EMBEDDERS / "bert_reranker")
    body = {"query": "fog", "documents": ["pier " * 200, "pier " * 92]}
    assert failure(daemon.post("/v1/rerank", body))["param"] == "documents[0]"
    cut, whole = daemon.post("/v1/rerank", body | {"truncate": True}).json()["results"]
    assert cut["relevance_score"] == whole["relevance_score"]
    assert failure(daemon.post("/v1/rerank", body | {"query": "fog " * 99, "truncate": True}))["param"] == "query"


def test_bad_fields_are_refused_by_name(serve):
    daemon = serve(BERT)
    for body, words in [
        ({"input": []}, "at least one text"),
        ({"input": [[]]}, "`input[0]`"),
        ({"input": ["a", 5]}, "`input[1]`"),
        ({"input": [70_000]}, "check_embedding_ctx_length=False"),
        ({"input": ["a"] * 16_001}, "at most 16000 texts"),
        ({"dimensions": 0}, "at least 1"),
        ({"dimensions": 65}, "at most 64"),
        ({"encoding_format": "hex"}, "base64"),
    ]:
        reply = daemon.post("/v1/embeddings", {"input": "a"} | body)
        assert reply.status == 400 and words in failure(reply)["message"]


def test_a_model_does_only_what_it_is_for(serve):
    embedder, talker = serve(BERT, "--lazy"), serve(TINY)
    assert "is for embedding (/v1/embeddings) and not for generating" in failure(ask(embedder))["message"]
    assert "not for reranking" in embedder.post("/v1/rerank", {"query": "a", "documents": ["b"]}).text
    assert "not for embedding" in talker.post("/v1/embeddings", {"input": "a"}).text
    assert (
        json.loads(run("strata", "inspect", BERT, "--json"))["purpose"] == embedder.status()["purpose"] == "embedding"
    )


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("config.json", lambda config: config.update(hidden_act="relu"), "hidden_act"),
        ("config.json", lambda config: config.update(position_embedding_type="relative_key"), "position_embedding"),
        ("modules.json", lambda steps: steps.append({"type": "sentence_transformers.models.Dense"}), "Dense"),
        ("1_Pooling/config.json", lambda modes: modes.update(pooling_mode_max_tokens=True), "max_tokens"),
        ("tokenizer.json", lambda file: file["normalizer"].update(handle_chinese_chars=False), "normalizer"),
    ],
)
def test_a_setting_that_would_change_the_vectors_is_refused_by_name(launch, tmp_path, file, change, words):
    edit_json(shutil.copytree(BERT, tmp_path / "m") / file, change)
    daemon = launch(tmp_path / "m")
    assert daemon.exits() == 1 and words in daemon.log()


def test_a_reranker_that_lost_its_pooler_is_refused(launch):
    daemon = launch(EMBEDDERS / "bert_reranker/model.gguf")
    assert daemon.exits() == 1 and "lacks its pooler" in daemon.log()


def test_a_download_brings_the_way_to_pool(serve, hub):
    folder = EMBEDDERS / "xlm_roberta"
    hub.files = {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*.[js]*")}
    daemon = serve("owner/tiny", *EXACT, env=hub.env)
    np.testing.assert_allclose(
        embed(daemon, each("xlm_roberta", "text")), unit(each("xlm_roberta", "vector")), atol=2e-5
    )
