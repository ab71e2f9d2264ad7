"""tests/gpu, packed and unpacked as for a machine with a card, and run on the stand-in."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from card.runner import KILL_SECONDS, SECONDS
from harness import BIN, TESTS, wait_for
from harness.lavapipe import disguised
from stand_in import driver

SANITIZER = '#!/bin/sh\necho "========= COMPUTE-SANITIZER"\nshift 8\n{}\nexec "$@"\n'


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    file = tmp_path_factory.mktemp("packed") / "gpu.tar.gz"
    subprocess.run([TESTS / "gpu", "pack", file], env=os.environ | {"STRATA_BIN": BIN}, check=True)
    return file


class Machine:
    """Has Python without its packages, and no checkout."""

    def __init__(self, archive, folder):
        self.folder = folder
        with tarfile.open(archive) as packed:
            packed.extractall(folder, filter="data")
        (folder / "scratch").mkdir()
        self.install("python3", f'#!/bin/sh\nexec {Path(sys.executable).resolve()} -S "$@"\n')

    def install(self, name, script):
        (self.folder / "path").mkdir(exist_ok=True)
        (self.folder / "path" / name).write_text(script)
        (self.folder / "path" / name).chmod(0o755)

    def start(self, *words, **settings):
        env = {"PATH": f"{self.folder}/path:/usr/bin:/bin", **disguised(), **driver(**settings)}
        env["LD_LIBRARY_PATH"] += ":" + disguised()["LD_LIBRARY_PATH"]
        command = ["./gpu", "--out", "out", "--scratch", "scratch", "--small", *words]
        return subprocess.Popen(command, cwd=self.folder, env=env)

    def report(self):
        with contextlib.suppress(FileNotFoundError):
            return json.loads((self.folder / "out/report.json").read_text())

    def run(self, *words, **settings):
        code = self.start(*words, **settings).wait()
        self.assert_clean()
        return code, self.report()

    def assert_clean(self):
        def running():
            for link in Path("/proc").glob("[0-9]*/exe"):
                with contextlib.suppress(OSError):
                    if link.readlink().is_relative_to(self.folder):
                        return True
            return False

        wait_for(lambda: not running(), "every program to end")
        assert not list((self.folder / "scratch").iterdir())
        assert sorted(file.name for file in (self.folder / "out").iterdir()) == ["log.txt", "report.json"]


@pytest.fixture
def machine(archive, tmp_path):
    return Machine(archive, tmp_path)


def statuses(report):
    return {name: stage["status"] for name, stage in report["stages"].items()}


def results(report, stage):
    return {result["name"]: result for result in report["stages"][stage]["results"]}


def test_the_archive_is_small_and_the_deadlines_end_within_eight_minutes(archive):
    assert archive.stat().st_size < 30 << 20
    assert sum(SECONDS.values()) + KILL_SECONDS < 8 * 60 - 15


def test_every_stage_passes(machine):
    machine.install("compute-sanitizer", SANITIZER.format(""))
    # Lavapipe compiles slowly.
    code, report = machine.run("--deadline=vulkan=400")
    assert (code, report["status"], statuses(report)) == (0, "passed", dict.fromkeys(SECONDS, "passed"))
    speed = results(report, "speed")
    assert (speed["capped: load"]["cached_share"], speed["uncapped: load"]["cached_share"]) == (0.11, 1)
    assert len(speed["uncapped: load"]["flags"]) == 1 and speed["uncapped: load"]["device"].startswith("CUDA")
    assert speed["capped: decode at 40"]["hit_rate"] < 1 == speed["uncapped: decode at 40"]["hit_rate"]
    assert speed["capped: prefill of 260"]["uploaded_mb_per_token"] > 0
    assert all("modelled_tokens_per_second" in result for result in speed.values() if "tokens_per_second" in result)
    assumed = [result for stage in report["stages"].values() for result in stage["results"] if "assumed" in result]
    assert len(assumed) == 7 and all(result["measured"] > 0 for result in assumed)
    assert results(report, "profile")["decode: routing route"]["launches"] == 2 * 4
    assert results(report, "sanitizer")["racecheck"]["cases"] == 2
    assert results(report, "vulkan")["decode over CUDA's"]["ratio"] > 0


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_every_stage_passes_through_vulkan_alone(machine):
    code, report = machine.run("--vulkan", *(f"--deadline={name}=900" for name in SECONDS), cards=0)
    skipped = [name for name, status in statuses(report).items() if status != "passed"]
    assert (code, skipped) == (0, ["probes", "vulkan", "sanitizer"])
    assert results(report, "speed")["uncapped: load"]["device"].startswith("Vulkan")


def test_a_hang_and_a_crash_cost_only_their_own_stage_or_case(machine):
    machine.install("compute-sanitizer", SANITIZER.format('echo "========= Invalid __global__ read of size 4 bytes"'))
    stages = ["probes", "kernels", "rates", "--deadline=probes=3", "--gpu-bypass=tensor-cores"]
    code, report = machine.run(*stages, plant="hang:probe_dot4,crash:layer_norm")
    assert (code, report["status"]) == (1, "failed")
    assert statuses(report) == {"machine": "passed", "probes": "timeout", "kernels": "failed", "rates": "passed"}
    assert list(results(report, "probes")) == ["probe_shuffle_xor"]
    failed = {name: result["error"] for name, result in results(report, "kernels").items() if "error" in result}
    assert sorted(name.split()[0] for name in failed) == ["Image"] * 3 + ["Rows"] * 2
    assert all("crashed" in error for error in failed.values())
    assert "distance" in report["stages"]["kernels"]["results"][-1]

    _, report = machine.run("sanitizer")
    assert "Invalid __global__ read" in results(report, "sanitizer")["memcheck"]["error"]


def test_a_wrong_instruction_or_kernel_is_named_with_the_feature_that_it_lies_in(machine):
    _, report = machine.run("probes", "parity", plant="part:probe_mma,part:matmul")
    assert [name for name, result in results(report, "probes").items() if result["error"]] == ["probe_mma", "probes"]
    passed = [name for name, result in results(report, "parity").items() if not result["error"]]
    assert passed == ["granitemoe against transformers, without tensor-cores"]


def test_without_a_gpu_the_report_says_so_and_no_other_stage_runs(machine):
    code, report = machine.run(cards=0)
    assert code == 1 and "there is no usable GPU" in report["error"]
    assert set(statuses(report).values()) == {"failed", "not run"}


def test_the_report_is_written_as_it_goes_and_an_interruption_leaves_nothing_running(machine):
    process = machine.start("parity", plant="hang:route")
    doing = wait_for(lambda: (report := machine.report()) and report["stages"]["parity"].get("doing"), "parity")
    assert "granitemoe" in doing and statuses(machine.report())["machine"] == "passed"
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1 and statuses(machine.report())["parity"] == "interrupted"
    machine.assert_clean()
