"""One stage's process: python -m card.stages NAME SETTINGS"""

from __future__ import annotations

import json
import sys
import traceback

from . import kernels, machine, parity, speed, vulkan
from .stage import Settings, record

STAGES = {
    "machine": machine.describe,
    "probes": kernels.probes,
    "kernels": kernels.compare,
    "parity": parity.compare,
    "rates": speed.rates,
    "speed": speed.serve_and_time,
    "profile": speed.profile,
    "vulkan": vulkan.compare,
    "sanitizer": kernels.sanitize,
}

if __name__ == "__main__":
    try:
        STAGES[sys.argv[1]](Settings(**json.loads(sys.argv[2])))
    except Exception as error:  # noqa: BLE001 - whatever it is, it belongs in the report
        traceback.print_exc()
        record(sys.argv[1], error=str(error)[-2000:] or repr(error))
