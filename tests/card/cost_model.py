"""The speeds that counts imply, on an RTX 5070 beside six cores. The rates are assumed, and `tests/gpu` measures them."""

from __future__ import annotations

PCIE_GB_PER_SECOND = 25
VRAM_GB_PER_SECOND = 500
CPU_GB_PER_SECOND = 40
KERNEL_MICROSECONDS = 2
WAIT_MICROSECONDS = 30
TOKEN_MILLISECONDS = 0.4
"""The arithmetic for one token of a prompt, in all 48 layers of Flash-Next."""
DRAFTING_MILLISECONDS = 4.5
"""For three drafts."""

# A generated model cannot show these, so they are the Python server's figures for the real one.
HIT_RATE = 0.65
TOKENS_FROM_FOUR_ROWS = 3.38
MISSES_OF_FOUR_ROWS = 3.05

LAYER_KERNELS = 14


def pass_bytes(layers: int) -> float:
    """The dense weights and the state that a token of the generated Flash-Next reads and writes."""
    return 0.53e9 + layers * 66e6


def prompt_seconds(rows: int, pcie_bytes: float, cpu_bytes: float = 0, layers: int = 48) -> float:
    """Of one pass. Uploads, the CPU and the GPU's arithmetic run side by side."""
    arithmetic = rows * TOKEN_MILLISECONDS / 1e3 * layers / 48
    return max(arithmetic, pcie_bytes / PCIE_GB_PER_SECOND / 1e9, cpu_bytes / CPU_GB_PER_SECOND / 1e9)


def decode_seconds(vram_bytes: float, cpu_bytes: float, kernels: int, waits: int) -> float:
    """Of one pass. Each layer's parts wait for each other."""
    reading = vram_bytes / VRAM_GB_PER_SECOND / 1e9 + cpu_bytes / CPU_GB_PER_SECOND / 1e9
    return reading + (kernels * KERNEL_MICROSECONDS + waits * WAIT_MICROSECONDS) / 1e6
