#!/usr/bin/env python3
"""Builds the stand-in driver from the real kernel sources, and prints the folder to put in LD_LIBRARY_PATH."""

import fcntl
import hashlib
import os
import runpy
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
KERNELS, DRIVER = ROOT / "kernels/cuda", Path(__file__).resolve().parent / "driver"
FLAGS = "-std=c++20 -O2 -march=native -shared -fPIC -fvisibility=hidden -fno-strict-aliasing -fcf-protection=none"
CHECKS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error -Wall -Wextra -Werror"
QUIET = "-Wno-unknown-pragmas -Wno-unused-parameter -Wno-unused-but-set-parameter -Wno-narrowing"


def build() -> Path:
    # The twin comes first, and the kernels' headers before the modules that put their kernels in namespaces.
    text = "".join(f'#include "{KERNELS / name}.cuh"\n' for name in ("attention", "matmul", "routing"))
    text += '#include "counting.cuh"\n'
    for name, (file, variant) in runpy.run_path(str(KERNELS / "build.py"))["modules"]().items():
        text += f'#define MODULE "{name}"\n#define VARIANT {variant}\n'
        text += f'namespace module_{name} {{\n#include "{KERNELS / file}"\n}}\n#undef MODULE\n#undef VARIANT\n'
    sources = sorted([*KERNELS.glob("*.cu*"), *DRIVER.iterdir(), Path(__file__)])
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "stand-in"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "digest", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        if (folder / "digest").read_text() != digest:
            command = ["g++", *f"{FLAGS} {CHECKS} {QUIET}".split(), f"-I{DRIVER}", f"-I{KERNELS}"]
            command += map(str, DRIVER.glob("*.cpp"))
            subprocess.run([*command, "-o", folder / "libcuda.so", "-xc++", "-"], input=text.encode(), check=True)
            stamp.truncate(0)
            stamp.write(digest)
    return folder


if __name__ == "__main__":
    print(build())
