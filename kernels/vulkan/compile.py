#!/usr/bin/env python3
"""Compiles and validates the kernels. It needs glslc and spirv-val, in the versions that tests/vulkan/install names.

compile.py           rewrites spirv/
build.py --check   fails if spirv/ is out of date
"""

import argparse
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent


def compile_kernel(source: Path) -> bytes:
    # Drivers optimize, once they know the constants. Before that, inlining would only make the files large.
    flags = ["--target-env=vulkan1.3", "-std=460", "-Werror", f"-I{HERE}"]
    code = subprocess.check_output(["glslc", *flags, source, "-o", "-"])
    code = subprocess.check_output(["spirv-opt", "--strip-debug", "--skip-validation", "-", "-o", "-"], input=code)
    subprocess.run(["spirv-val", "--target-env", "vulkan1.3", "--scalar-block-layout", "-"], input=code, check=True)
    return code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    arguments = parser.parse_args()
    for source in sorted(HERE.glob("*/*.comp")):
        path = HERE / "spirv" / f"{source.parent.name}.{source.stem}.spv"
        code = compile_kernel(source)
        if path.exists() and path.read_bytes() == code:
            continue
        if arguments.check:
            sys.exit(f"{path} is out of date; run {sys.argv[0]}")
        path.write_bytes(code)


if __name__ == "__main__":
    main()
