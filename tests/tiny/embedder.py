"""Tiny models that embed or rerank, with transformers' vectors and scores."""

import io
import json
import string
import tempfile
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from . import tokenizer

QUERY = "When does the Ferry leave?"
TEXTS = [
    "A kettle boils faster with its lid on.",
    "The café's ﬁrst ferry  leaves at 6,\nunless fog has closed the pier.",
    "Naïve 渡し舟!",
    "the last one",
]
WORDS = "a the kettle boil fast with its lid on cafe first ferry leave at unless fog has close pier when does"


def is_embedder(folder: Path) -> bool:
    return (folder / "modules.json").exists() or "Classification" in (folder / "config.json").read_text()


def make(folder: Path, config: Any) -> None:
    writers = {"bert": write_word_piece, "xlm-roberta": write_unigram, "qwen3": write_qwen}
    writers[config.model_type](folder, config.vocab_size)
    name = "Qwen3Model" if config.model_type == "qwen3" else config.architectures[0]
    model = getattr(transformers, name)(config).float().eval()
    for key, weights in model.named_parameters():
        mean = 1.0 if "norm.weight" in key.lower() else 0.0
        deviation = 0.2 if weights.ndim == 1 else 1.0 if "embed" in key else 1.3 / weights.shape[1] ** 0.5
        weights.data = (mean + deviation * torch.randn_like(weights)).bfloat16().float()
    tensors = {key: weights.bfloat16() for key, weights in model.state_dict().items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    with torch.no_grad():
        cases = [record(folder, model, text) for text in TEXTS]
    (folder / "reference.json").write_text(json.dumps({"query": QUERY, "cases": cases}) + "\n")


def record(folder: Path, model: Any, text: str) -> dict[str, Any]:
    reader = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if not (folder / "modules.json").exists():
        pair = reader.encode(QUERY, text)
        logits = model(torch.tensor([pair.ids]), token_type_ids=torch.tensor([pair.type_ids])).logits
        return {"text": text, "tokens": pair.ids, "logit": logits.item()}
    tokens = reader.encode(text).ids
    states = model(torch.tensor([tokens])).last_hidden_state[0]
    pooled = {"mean_tokens": states.mean(0), "cls_token": states[0], "lasttoken": states[-1]}
    [mode] = (key for key, is_on in json.loads((folder / "1_Pooling/config.json").read_text()).items() if is_on)
    vector = pooled[mode.removeprefix("pooling_mode_")]
    return {"text": text, "tokens": tokens, "vector": [round(value, 6) for value in vector.tolist()]}


def write_word_piece(folder: Path, size: int) -> None:
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,!?'[]渡", *WORDS.split()[1:]]
    pieces += [f"##{piece}" for piece in [*letters, "er", "ed", "es"]]
    pieces += [f"[unused{number}]" for number in range(size - len(pieces))]
    made = Tokenizer(models.WordPiece({piece: token for token, piece in enumerate(pieces)}, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer(lowercase=True)
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    save(made, folder, dict(zip(["pad", "unk", "cls", "sep", "mask"], pieces, strict=False)))


def write_unigram(folder: Path, size: int) -> None:
    trained = io.BytesIO()
    with tempfile.NamedTemporaryFile("w", suffix=".tsv") as rules:
        # The ligature, and a line break.
        rules.write("FB01\t66 69\nA\t20\n")
        rules.flush()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([QUERY, *TEXTS[:2], WORDS] * 3),
            model_writer=trained,
            vocab_size=size // 2,
            hard_vocab_limit=False,
            normalization_rule_tsv=rules.name,
            minloglevel=2,
        )
    proto = ModelProto.FromString(trained.getvalue())
    pieces = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece.piece, piece.score) for piece in proto.pieces[3:]]
    pieces += [(f"▁unused{number}", -30.0) for number in range(size - len(pieces))]
    made = Tokenizer(models.Unigram(pieces, 3))
    made.normalizer = normalizers.Precompiled(proto.normalizer_spec.precompiled_charsmap)
    made.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    brackets = [("<s>", 0), ("</s>", 2)]
    made.post_processor = processors.TemplateProcessing("<s> $A </s>", "<s> $A </s> </s> $B </s>", brackets)
    save(made, folder, {"bos": "<s>", "pad": "<pad>", "eos": "</s>", "sep": "</s>", "unk": "<unk>"})


def write_qwen(folder: Path, _: int) -> None:
    tokenizer.write(folder)
    made = Tokenizer.from_file(str(folder / "tokenizer.json"))
    closing = [("<|endoftext|>", tokenizer.END_OF_TEXT)]
    made.post_processor = processors.TemplateProcessing("$A <|endoftext|>", special_tokens=closing)
    made.save(str(folder / "tokenizer.json"))


def save(made: Any, folder: Path, roles: dict[str, str]) -> None:
    made.add_special_tokens(list(roles.values()))
    made.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "add_prefix_space": True}
    settings |= {f"{role}_token": token for role, token in roles.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n")
