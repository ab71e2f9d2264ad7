"""A full-size Flash-Next on a 12 GB card, counted."""

import subprocess
import sys

import pytest
from harness import TESTS


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("flags", [["--quick"], pytest.param([], marks=pytest.mark.full)])
def test_every_count_meets_its_goal(flags):
    done = subprocess.run([sys.executable, TESTS / "bench/gpu_counts.py", *flags], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
