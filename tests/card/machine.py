"""The facts that a figure or a fault needs beside it."""

from __future__ import annotations

import os
import platform
import re
import subprocess
from pathlib import Path

from .pack import commit
from .stage import Ended, Settings, emit, lines_of, record, starting

SMI_FIELDS = "index,name,pci.bus_id,driver_version,memory.used,pcie.link.gen.max,pcie.link.width.max"


def proc_field(file: str, key: str) -> str:
    found = re.search(rf"^{key}\s*:\s*(.*)", Path("/proc", file).read_text(), re.MULTILINE)
    return found[1] if found else ""


def available_bytes() -> int:
    return int(proc_field("meminfo", "MemAvailable").split()[0]) * 1024


def describe(settings: Settings) -> None:
    record(
        "host",
        commit=commit(),
        system=platform.platform(),
        python=platform.python_version(),
        cpu=proc_field("cpuinfo", "model name"),
        threads=len(os.sched_getaffinity(0)),
        available_bytes=available_bytes(),
        api=settings.api,
        small=settings.small,
        bypass=settings.bypass,
    )
    starting("opening the GPU")
    try:
        for line in lines_of(settings.lab("cards")):
            emit(line)
    except Ended as reason:
        advice = "" if settings.vulkan else "; one from AMD or Intel takes --vulkan"
        record("driver", no_gpu=True, error=f"there is no usable GPU: {reason}{advice}")
        return
    starting("nvidia-smi")
    try:
        command = ["nvidia-smi", f"--query-gpu={SMI_FIELDS}", "--format=csv"]
        record("nvidia-smi", lines=subprocess.check_output(command, text=True, timeout=8).splitlines())
    except (OSError, subprocess.SubprocessError) as reason:
        record("nvidia-smi", skipped=str(reason))
