"""Fills each folder from its config.json: a tokenizer, random weights, and transformers' answers."""

import argparse
import json
from pathlib import Path
from random import Random

import torch
import transformers
from safetensors.torch import save_file

from . import convert, embedder, mtp, reference, storage, tokenizer, weights


def make(folder: Path, seed: int) -> None:
    config = transformers.AutoConfig.from_pretrained(folder)
    random = Random(f"{seed} {config.model_type}")
    torch.manual_seed(random.getrandbits(63))
    if embedder.is_embedder(folder):
        return embedder.make(folder, config)
    tokenizer.write(folder)
    save_file(storage.store(config, weights.draw(config)), folder / "model.safetensors", {"format": "pt"})

    answers = {"reference.json": reference.record(folder, random)}
    if weights.has_mtp_layer(config):
        answers["mtp.json"] = mtp.record(folder, answers["reference.json"]["cases"][1]["prompt"])
    if config.model_type == "qwen3":
        answers["yarn.json"] = reference.record_yarn(folder, answers["reference.json"]["cases"][2]["prompt"])
    if config.model_type == "gemma3_text":
        answers["scalar.json"] = reference.record_scalar(folder, answers["reference.json"]["cases"][1]["prompt"])
    if config.model_type == "qwen4_exp":
        answers["long.json"] = reference.record_long(folder)
    for name, answer in answers.items():
        (folder / name).write_text(json.dumps(answer) + "\n")


parser = argparse.ArgumentParser(prog="tests/tiny/make", description=__doc__)
parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
parser.add_argument("--seed", type=int, default=1, help="the committed models have the default, 1")
parser.add_argument("--llama-cpp", type=Path, metavar="SOURCE", help="also write model.gguf, with its converter")
arguments = parser.parse_args()
# Sums then have one order, whatever the machine's cores.
torch.set_num_threads(1)
transformers.logging.disable_progress_bar()
for each in arguments.folders:
    make(each, arguments.seed)
    if arguments.llama_cpp:
        convert.write(each, arguments.llama_cpp)
