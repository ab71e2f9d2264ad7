"""The stages that check instructions and kernels by themselves."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .stage import Ended, Settings, emit, lines_of, record, starting

CASE_SECONDS = 40
"""Far more than the largest case takes, or the first, for which the driver compiles `matvec`."""
SAMPLE = [
    "IQ3_S,",
    "Q4_K,",
    "BF16,",
    "Experts",
    "Attention",
    "Image",
    "Recurrence",
    "Pooling",
    "Grouped",
    "Streams",
    "Convolution",
    "Rows",
    "Hyper",
    "Fused",
]
"""Every kernel, but in few weight types."""
FINDING = re.compile(r"^=+ (Invalid|Error|Barrier error|Warning: Race|Program hit|Uninitialized).*", re.MULTILINE)


def probes(settings: Settings) -> None:
    if settings.vulkan:
        return record("probes", skipped="they are for CUDA")
    starting("the probes")
    for line in lines_of(settings.lab("probes")):
        emit(line)


def compare(settings: Settings) -> None:
    sample = [f"--only={part}" for part in SAMPLE]
    sizes = [] if settings.small else ["--large"]
    run_cases(settings, "", *(sample if settings.small else sizes))
    if "tensor-cores" not in settings.bypass:
        run_cases(settings, ", without tensor cores", "--gpu-bypass=tensor-cores", *sample, *sizes)


def run_cases(settings: Settings, suffix: str, *flags: str) -> None:
    """A fault, a crash or a hang costs one case: a new process takes up the next."""
    first = 0
    while True:
        running = None
        began = first
        try:
            for line in lines_of(settings.lab("kernels", f"--first={first}", *flags), CASE_SECONDS):
                if "starting" in line:
                    running = line["starting"] + suffix
                    first = line["number"] + 1
                    starting(running)
                else:
                    running = None
                    emit(line | {"name": line["name"] + suffix})
            return
        except Ended as reason:
            if first == began:
                raise
            if running:
                record(running, error=str(reason))


def sanitize(settings: Settings) -> None:
    """Each tool gets an equal share of the time, and checks as many cases as that allows."""
    if settings.vulkan:
        return record("compute-sanitizer", skipped="it is for CUDA")
    program = shutil.which("compute-sanitizer", path=f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if not program:
        return record("compute-sanitizer", skipped="it is not installed")
    starting("compute-sanitizer on the probes")
    code, output = under(program, "memcheck", settings.lab("probes"), (settings.deadline - time.monotonic()) / 3)
    if code != 0:
        return record("compute-sanitizer", skipped=f"it does not work here: {output[-300:]}")
    command = settings.lab("kernels", *(f"--only={part}" for part in (["Rows"] if settings.small else SAMPLE)))
    tools = ["memcheck", "racecheck"]
    for done, tool in enumerate(tools):
        starting(tool)
        code, output = under(program, tool, command, (settings.deadline - time.monotonic() - 2) / (len(tools) - done))
        finding = FINDING.search(output)
        error = finding[0] if finding else f"it ended with the status {code}" if code else None
        record(tool, cases=output.count('"distance"'), complete=code is not None, error=error)


def under(program: str, tool: str, command: list[str], seconds: float) -> tuple[int | None, str]:
    """The exit status, or None if the time ran out, and the output."""
    log = Path(os.environ["TMPDIR"], "sanitizer.txt")
    flags = ["--tool", tool, "--error-exitcode", "9", "--report-api-errors", "no", "--print-limit", "20"]
    code = None
    with open(log, "w") as file, contextlib.suppress(subprocess.TimeoutExpired):
        code = subprocess.run([program, *flags, *command], stdout=file, stderr=file, timeout=seconds).returncode
    output = log.read_text(errors="replace")
    print(*(line for line in output.splitlines() if not line.startswith("{")), sep="\n", file=sys.stderr, flush=True)
    return code, output
