"""A full-size Flash-Next on a 12 GB card, counted."""

import subprocess
import sys

import pytest
from harness import TESTS


@pytest.mark.timeout(1800)
def test_every_count_meets_its_goal():
    done = subprocess.run([sys.executable, TESTS / "bench/gpu_counts.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
