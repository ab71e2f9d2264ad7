"""Token ids against Hugging Face's `tokenizers`."""

import random
import shutil

import gguf
import pytest
from harness import MODELS
from harness.files import rewrite
from harness.llama_cpp import published
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

from .dialects import CHAT, ask
from .replay import Replay, edit_json

FRAGMENTS = [
    *["the", "The", " the", "I'M", "'ll", "'S", "1", "2024", "٣", "½", "é", "e\u0301", "नमस्ते", "日本", "🦩", "\ufdd0"],
    *[" ", "  ", "\t", "\n", "\r\n", "\u00a0", "\u3000", ".", "!?", "_", "/", "\0", "<|im_end|>", "<|end_of_text|>"],
]
CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
SPACES = r"[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SLASH_SPACES = SPACES.replace("]", "/]", 1)
UPPER = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERNS = {
    "qwen2": CONTRACTIONS + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+" + SPACES,
    "qwen35": CONTRACTIONS + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+" + SPACES,
    "llama-bpe": CONTRACTIONS + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SPACES,
    "tekken": f"{UPPER}*{LOWER}+|{UPPER}+{LOWER}*" + r"|\p{N}| ?[^\s\p{L}\p{N}]+" + SLASH_SPACES,
    "gpt-4o": f"{UPPER}*{LOWER}+{ENDING}|{UPPER}+{LOWER}*{ENDING}" + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+" + SLASH_SPACES,
    # Its file has the line breaks themselves.
    "joyai-llm": "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    + r"| ?[\p{P}\p{S}]+"
    + SPACES,
}
FIRST_CUTS = {"joyai-llm": [r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+"]}


def texts(count):
    rng = random.Random(1)
    return ["".join(rng.choices(FRAGMENTS, k=rng.randrange(30))) for _ in range(count)]


def assert_same_ids(daemon, tokenizer):
    for text in texts(150):
        reply = daemon.post("/tokenize", {"content": text, "add_special": True}).json()
        assert reply["tokens"] == tokenizer.encode(text).ids, repr(text)


def trained(alphabet):
    """Merges that cross word boundaries, so that a wrong cut gives wrong ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(vocab_size=384, initial_alphabet=alphabet, special_tokens=["<|im_end|>", "<s>"])
    tokenizer.train_from_iterator(
        [text.replace("<|im_end|>", "").replace("<|end_of_text|>", "") for text in texts(500)], trainer
    )
    return tokenizer


def save(tokenizer, model):
    tokenizer.save(str(model / "tokenizer.json"))
    edit_json(model / "tokenizer_config.json", lambda config: config.update(bos_token="<s>"))


@pytest.mark.parametrize("name", PATTERNS)
def test_splitters(serve, model, name):
    tokenizer = trained(pre_tokenizers.ByteLevel.alphabet())
    splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in [*FIRST_CUTS.get(name, []), PATTERNS[name]]]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, tokenizer.pre_tokenizer])
    if name == "llama-bpe":
        tokenizer.model.ignore_merges = True
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    else:
        tokenizer.normalizer = normalizers.NFC()
    save(tokenizer, model)
    assert_same_ids(serve(model, "--lazy"), tokenizer)


@pytest.mark.parametrize("scheme", [None, "always", "first", "never"])
@pytest.mark.parametrize("variant", [False, True])
def test_sentence_piece(serve, model, scheme, variant):
    merges = [("1", "▁"), ("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "▁"), ("T", "he"), ("2", "0"), ("日", "本")]
    pieces = ["<|im_end|>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁theT201日本", *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges, byte_fallback=True))
    if scheme:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=variant)
    else:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.add_special_tokens(
        [AddedToken(piece, lstrip=variant, rstrip=variant, normalized=False) for piece in pieces[:2]]
    )
    save(tokenizer, model)
    daemon = serve(model, "--lazy")
    assert_same_ids(daemon, tokenizer)
    assert (
        daemon.post(
            "/detokenize", {"tokens": tokenizer.encode("the 🦩" if scheme != "never" else " the 🦩").ids}
        ).json()["content"]
        == " the 🦩"
    )


@pytest.mark.parametrize(
    "repository", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_published_tokenizers(serve, model, repository):
    shutil.copy(hf_hub_download(repository, "tokenizer.json"), model)
    assert_same_ids(serve(model, "--lazy"), Tokenizer.from_file(str(model / "tokenizer.json")))


def test_a_gguf_has_the_ids_of_its_folder_and_text_survives_the_round_trip(serve):
    tokenizer, daemon = (
        Tokenizer.from_file(str(MODELS / "llama/tokenizer.json")),
        serve(MODELS / "llama/model.gguf", "--lazy"),
    )
    assert_same_ids(daemon, tokenizer)
    for text in [" " * 300_000 + "a" * 300_000, "".join(map(chr, range(0x250))), "<|im_end|>"]:
        tokens = daemon.post("/tokenize", {"content": text, "parse_special": False}).json()["tokens"]
        assert max(tokens) < 377 and daemon.post("/detokenize", {"tokens": tokens}).json()["content"] == text
    pieces = daemon.post("/tokenize", {"content": "!é", "with_pieces": True}).json()["tokens"]
    assert [entry["piece"] for entry in pieces] == ["!", [195], [169]]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.update(pre_tokenizer={"type": "Whitespace"}), "pre-tokenizer"),
        (lambda file: file.update(normalizer={"type": "Lowercase"}), "Lowercase"),
        (lambda file: file["model"]["merges"].append(["<|endoftext|>", "<|endoftext|>"]), "merges"),
        (lambda file: file["model"]["vocab"].update(far=2**40), "tokenizer.json"),
        (lambda file: file.pop("model"), "tokenizer.json"),
    ],
)
def test_a_tokenizer_that_would_give_wrong_ids_is_refused(launch, model, damage, cause):
    edit_json(model / "tokenizer.json", damage)
    daemon = launch(model)
    assert daemon.exits() == 1 and cause in daemon.log()


def test_gemma_4s_vocabulary_gives_the_ids_that_llama_cpp_records(serve, tmp_path):
    file = published() / "ggml-vocab-gemma-4.gguf"
    keys = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items() if "tokenizer.ggml" in name}
    daemon = serve(rewrite("llama", tmp_path / "m.gguf", keys=keys), "--lazy")
    samples = file.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    for text, ids in zip(samples, file.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert daemon.post("/tokenize", {"content": text}).json()["tokens"] == list(map(int, ids.split())), text


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
@pytest.mark.parametrize("is_asked_for", [False, True])
def test_a_chat_prompt_has_one_bos_where_the_vocabulary_asks_for_it(serve, tmp_path, start, is_asked_for):
    keys = {
        "tokenizer.ggml.add_bos_token": is_asked_for,
        "tokenizer.chat_template": start + "{{ messages[0].content }}",
    }
    replay = Replay(serve(rewrite("llama", tmp_path / "m.gguf", keys=keys), script={"tokens": []}))
    assert replay.prompt(CHAT, ask(CHAT)) == "<|endoftext|>" * (is_asked_for or bool(start)) + "Hi."
    counted = replay.post("/v1/messages/count_tokens", ask(CHAT)).json()["input_tokens"]
    assert counted == len(replay.job()["prompt"])
