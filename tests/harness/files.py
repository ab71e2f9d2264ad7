"""Variations of the tiny models."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf

from .daemon import MODELS


def with_settings(family: str, place: Path, **settings: Any) -> Path:
    """A copy of a tiny model with some of its text model's settings changed."""
    folder = shutil.copytree(MODELS / family, place / family)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(settings)
    (folder / "config.json").write_text(json.dumps(config))
    return Path(folder)


def rewrite(
    family: str,
    path: Path,
    change: Callable[[dict[str, Any]], object] = lambda tensors: None,
    architecture: str | None = None,
    keys: dict[str, Any] | None = None,
    **options: Any,
) -> Path:
    """Writes a fixture again with the `gguf` package, and returns the first file. A key of `None` is left out."""
    source = gguf.GGUFReader(MODELS / family / "model.gguf")
    writer = gguf.GGUFWriter(path, architecture or source.fields["general.architecture"].contents(), **options)
    for name, field in source.fields.items():
        if not name.startswith(("GGUF.", "general.")) and name not in (keys or {}):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in (keys or {}).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in source.tensors}
    change(tensors)
    for name, data in tensors.items():
        writer.add_tensor(name, data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(path.parent.glob("*.gguf"))
