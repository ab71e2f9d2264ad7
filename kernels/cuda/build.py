#!/usr/bin/env python3
"""Compiles the kernels with NVRTC, which needs no GPU: pip install -r requirements.txt

build.py               rewrites ptx/
build.py --check       fails if ptx/ is out of date
build.py --target sm_N compiles machine code and discards it, which proves the inline PTX
"""

import argparse
import ctypes
import importlib.metadata
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
# Warning 550 takes shared memory that is only read through methods for unused.
OPTIONS = ["-std=c++17", "-default-device", "-prec-div=false", "-diag-suppress=550"]
# Modules from these sources also get PTX with the instructions that Turing lacks.
AMPERE_SOURCES = ["matmul_int8.cu", "probes.cu"]


def modules() -> dict[str, tuple[str, str]]:
    """Each module's source file, and the type that it is compiled for."""
    formats = re.findall(r"^struct (\w+) : (Blocks|Floats)<", (HERE / "formats.cuh").read_text(), re.MULTILINE)
    plain = ["matvec", "matmul_exact", "rows", "recurrent", "routing", "select", "streams", "probes"]
    kv_types = ["F32", "F16", "Int8"]
    return (
        {name: (f"{name}.cu", "") for name in plain}
        | {f"Kv{name}": ("kv.cu", f"Kv{name}") for name in kv_types}
        | {f"Latent{name}": ("latent.cu", f"Kv{name}") for name in kv_types}
        | {name: ("matmul_int8.cu" if kind == "Blocks" else "matmul_float.cu", name) for name, kind in formats}
    )


def compile_module(target: str, name: str) -> str:
    package = importlib.metadata.distribution("nvidia-cuda-nvrtc-cu12")
    nvrtc = ctypes.CDLL(str(package.locate_file("nvidia/cuda_nvrtc/lib/libnvrtc.so.12")))
    file, variant = modules()[name]
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), (HERE / file).read_bytes(), file.encode(), 0, None, None)

    def result(kind: str) -> str:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, text)
        return text.value.decode()

    options = [f"-arch={target}", f"-I{HERE}", f"-DVARIANT={variant}", *OPTIONS]
    array = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    failed = nvrtc.nvrtcCompileProgram(program, len(options), array)
    if (log := result("ProgramLog").strip()) or failed:
        raise RuntimeError(f"{name} for {target}:\n{log}")
    lines = (re.sub(r"\s+", " ", line.split("//")[0]).strip() for line in result("PTX").splitlines())
    return f"// {name}: written by build.py\n" + "".join(f"{line}\n" for line in lines if line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--target")
    parser.add_argument("names", nargs="*", default=list(modules()), help="only these modules")
    arguments = parser.parse_args()
    jobs = {f"{name}.ptx": (arguments.target or "compute_75", name) for name in arguments.names}
    for name in arguments.names:
        if not arguments.target and modules()[name][0] in AMPERE_SOURCES:
            jobs[f"sm_80/{name}.ptx"] = ("compute_80", name)
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = list(pool.map(compile_module, *zip(*jobs.values(), strict=True)))
    if arguments.target:
        return
    for file, ptx in zip(jobs, compiled, strict=True):
        path = HERE / "ptx" / file
        if path.exists() and path.read_text() == ptx:
            continue
        if arguments.check:
            sys.exit(f"{path} is out of date; run {sys.argv[0]}")
        path.write_text(ptx)


if __name__ == "__main__":
    main()
