#!/usr/bin/env python3
"""lm-evaluation-harness on a small generated task, through Strata and through transformers.

Usage: evaluate.py HUGGING_FACE_FOLDER, with `lm_eval[api,hf]` installed
"""

import calendar
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import lm_eval
from compare import BIN, serve


def questions() -> list[dict[str, Any]]:
    """What comes before or after a day or a month."""
    found = []
    for kind, names in ("day", list(calendar.day_name)), ("month", list(calendar.month_name)[1:]):
        for place, name in enumerate(names):
            for word, step in ("after", 1), ("before", -1):
                found.append(
                    {"text": f"The {kind} {word} {name} is", "names": names, "right": (place + step) % len(names)}
                )
    return found


def evaluate(file: Path, backend: str, **arguments: object) -> tuple[float, list[float]]:
    """The accuracy, and the log-probability of every choice."""
    task = {"task": "calendar", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "text", "doc_to_choice": "names", "doc_to_target": "right", "test_split": "train"}
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(file), "cache_dir": str(file.parent)}}
    found = lm_eval.simple_evaluate(backend, arguments, [task | data], batch_size=8, device="cpu")
    scores = [score for sample in found["samples"]["calendar"] for score, _ in sample["filtered_resps"]]
    return found["results"]["calendar"]["acc,none"], scores


def main(model: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "calendar.json")).write_text(json.dumps(questions()))
        theirs, expected = evaluate(file, "hf", pretrained=model, dtype="float32")
        with serve([BIN / "stratad", "--model", model, "--cache-disk=0", "--socket", f"{folder}/admin"]) as server:
            url = f"http://127.0.0.1:{server.port}/v1/completions"
            ours, scores = evaluate(file, "local-completions", model=model, base_url=url)
    distance = max(abs(a - b) for a, b in zip(scores, expected, strict=True))
    print(
        f"accuracy {ours:.4f}, and {theirs:.4f} in transformers; {len(scores)} scores differ by {distance:.4f} at most"
    )


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
