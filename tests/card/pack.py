"""One archive for a machine that has a GPU, but no network and no compiler."""

from __future__ import annotations

import argparse
import io
import lzma
import os
import subprocess
import sys
import tarfile
from pathlib import Path
from typing import Any

from harness import BIN, MODELS, ROOT, TESTS
from harness.engine import FAMILIES

PROGRAMS = ["stratad", "strata", "strata-lab"]
MAX_BYTES = 30 << 20
PAYLOAD = "payload.tar.xz"
# A dictionary this large finds what the three programs share, which gzip's cannot.
FILTERS: list[dict[str, Any]] = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": 64 << 20}]


def scripts() -> list[Path]:
    harness = [TESTS / "harness" / name for name in ("__init__.py", "daemon.py", "engine.py")]
    return [TESTS / "gpu", *(TESTS / "card").glob("*.py"), *harness]


def payload() -> bytes:
    """The programs and the models, which `gpu` unpacks when it first runs."""
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w", dereference=True) as archive:
        for name in PROGRAMS:
            archive.add(BIN / name, f"bin/{name}", filter=anonymous)
        for family in FAMILIES:
            for file in MODELS / family / "model.gguf", MODELS / family / "reference.json":
                archive.add(file, file.relative_to(TESTS), filter=anonymous)
    return lzma.compress(data.getvalue(), filters=FILTERS)


def commit() -> str:
    """Of the checkout, or of the one that this was packed from."""
    if (TESTS / "commit").exists():
        return (TESTS / "commit").read_text()
    try:
        return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def build() -> None:
    """In a checkout, unless STRATA_BIN names the programs' folder."""
    if (ROOT / "target/release").resolve() == BIN and "STRATA_BIN" not in os.environ:
        command = ["cargo", "build", "--locked", "--release", "--workspace", "--target-dir", ROOT / "target"]
        subprocess.run(list(map(str, command)), cwd=ROOT, check=True)


def anonymous(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def main(words: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="gpu pack", description=__doc__)
    parser.add_argument("file", type=Path, help="the .tar.gz to write")
    file = parser.parse_args(words).file
    try:
        build()
        made = {"commit": commit().encode(), PAYLOAD: payload()}
        with tarfile.open(file, "w:gz", compresslevel=1, dereference=True) as archive:
            for script in scripts():
                archive.add(script, script.relative_to(TESTS), filter=anonymous)
            for name, data in made.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"cannot pack {file}: {error}")
    size = file.stat().st_size
    if size >= MAX_BYTES:
        sys.exit(f"{file} takes {size >> 20} MiB, over the limit of {MAX_BYTES >> 20}; are these release builds?")
    print(f"{file}: {size / 2**20:.1f} MiB. Unpack it in an empty folder, and run ./gpu --out DIR there")
    return 0
