"""Running the programs on lavapipe, Mesa's Vulkan driver in software."""

from __future__ import annotations

import fcntl
import functools
import subprocess
from pathlib import Path

from .daemon import TESTS


@functools.cache
def tools() -> Path:
    """Installs them, and builds the disguise."""
    source = TESTS / "vulkan/disguise.cpp"
    with open(source) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        folder = Path(subprocess.check_output([TESTS / "vulkan/install"], text=True).strip())
        disguise = folder / "disguised/libvulkan.so.1"
        if not disguise.exists() or disguise.stat().st_mtime < source.stat().st_mtime:
            disguise.parent.mkdir(exist_ok=True)
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Wl,-z,nodelete"]
            flags += [f"-idirafter{folder}/include", f'-DREAL_LOADER="{folder}/lib/libvulkan.so.1"']
            # The layers need the newer libstdc++ that came with them.
            flags += [f"-Wl,-rpath,{folder}/lib"]
            subprocess.run(["g++", *flags, source, "-o", disguise], check=True)
    return folder


def software(lanes: int = 8) -> dict[str, str]:
    """The environment for a program, which sees lavapipe as what it is."""
    folder = tools()
    return {
        "LD_LIBRARY_PATH": f"{folder}/lib",
        "VK_DRIVER_FILES": f"{folder}/share/vulkan/icd.d",
        "VK_LOADER_LAYERS_DISABLE": "~implicit~",
        "MESA_SHADER_CACHE_DIR": f"{folder}/cache",
        "LP_NATIVE_VECTOR_WIDTH": str(32 * lanes),
    }


def disguised(lanes: int = 8, **settings: object) -> dict[str, str]:
    """It sees a graphics card. `vram_mib=100` sets DISGUISE_VRAM_MIB; vulkan/disguise.cpp lists the settings."""
    # Lavapipe's compiler overruns its stack on cooperative matrices in wider subgroups.
    if lanes > 8:
        settings["lacks"] = "VK_KHR_cooperative_matrix"
    variables = {f"DISGUISE_{name.upper()}": str(value) for name, value in settings.items()}
    return software(lanes) | {"LD_LIBRARY_PATH": f"{tools()}/disguised", **variables}


def validation(log: Path) -> dict[str, str]:
    """Turns the validation layers on. They write to this file, which they first empty."""
    return {
        "VK_LAYER_PATH": f"{tools()}/share/vulkan/explicit_layer.d",
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        "VK_KHRONOS_VALIDATION_LOG_FILENAME": str(log),
        "VK_KHRONOS_VALIDATION_REPORT_FLAGS": "error,warn,perf",
        "VK_KHRONOS_VALIDATION_VALIDATE_SYNC": "true",
    }
