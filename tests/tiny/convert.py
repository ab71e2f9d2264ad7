"""A folder's GGUF from llama.cpp's converter, so that it checks Strata's import against another's."""

import importlib
import json
import sys
from pathlib import Path
from typing import Any


def write(folder: Path, llama_cpp: Path) -> None:
    """Every weight stays exact: MXFP4 as it is, and the rest in BF16 or F32."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    gguf = importlib.import_module("gguf")
    config = json.loads((folder / "config.json").read_text())
    family = importlib.import_module("conversion").get_model_class(config["architectures"][0])
    bf16 = gguf.LlamaFileType.MOSTLY_BF16

    class Converter(family):  # type: ignore[misc, valid-type]
        model_arch = family.model_arch

        def set_vocab(self) -> None:
            if config["model_type"] in ("bert", "xlm-roberta"):
                super().set_vocab()
            else:
                self._set_vocab_gpt2()

        def get_vocab_base_pre(self, tokenizer: Any) -> str:
            return "qwen2"

        def tensor_force_quant(self, *tensor: Any) -> Any:
            kind = super().tensor_force_quant(*tensor)
            return gguf.GGMLQuantizationType.BF16 if kind == gguf.GGMLQuantizationType.Q8_0 else kind

        def set_gguf_parameters(self) -> None:
            self.ftype = bf16
            super().set_gguf_parameters()
            # The converter drops the one, and leaves the other to be told from the real model's sizes.
            if config["model_type"] == "mistral":
                self.gguf_writer.add_sliding_window(config["sliding_window"])
            if config["model_type"] == "glm4_moe_lite":
                self.gguf_writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)

    Converter(folder, bf16, folder / "model.gguf", eager=True, model_name=folder.name).write()
