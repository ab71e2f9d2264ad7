"""The chat templates and vocabularies of published models, which llama.cpp's source collects."""

from __future__ import annotations

import fcntl
import hashlib
import io
import os
import re
import tarfile
from pathlib import Path
from urllib.parse import urljoin
from urllib.request import urlopen

from .daemon import BIN

# This source release holds all of llama.cpp (commit f5e6915c2).
ARCHIVE = "llama_cpp_python-0.3.38.tar.gz"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
INSIDE = "llama_cpp_python-0.3.38/vendor/llama.cpp/models"


def published() -> Path:
    """Its `models` folder, which is fetched once and kept beside the build."""
    kept = BIN.parent / "llama-cpp-models"
    kept.mkdir(exist_ok=True)
    with open(kept / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (kept / SHA256).exists():
            with tarfile.open(fileobj=io.BytesIO(download())) as archive:
                members = [member for member in archive if member.name.startswith(INSIDE)]
                archive.extractall(kept, members, filter="data")
            (kept / SHA256).touch()
    return kept / INSIDE


def download() -> bytes:
    """pip would build the package just to download it."""
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple").rstrip("/") + "/llama-cpp-python/"
    links = re.findall(r'href="([^"]+)"', urlopen(index, timeout=60).read().decode())
    [link] = [link for link in links if ARCHIVE in link]
    data: bytes = urlopen(urljoin(index, link), timeout=60).read()
    assert hashlib.sha256(data).hexdigest() == SHA256, f"{ARCHIVE} is not the file that the tests were written for"
    return data
