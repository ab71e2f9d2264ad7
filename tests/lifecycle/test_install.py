"""The Debian package and the shell completions."""

import os
import subprocess

import pytest
from harness import BIN, ROOT, TINY, Daemon
from harness.asking import ask


@pytest.mark.parametrize(
    ("generate", "typed", "offered"),
    [("strata completions", "re", ["reload", "requests"]), ("stratad --completions", "--vi", ["--vision"])]
    + [("stratad --completions", "--vram", ["--vram-limit", "--vram-reserve-mib"])],
)
def test_bash_completes(generate, typed, offered):
    program = generate.split()[0]
    complete = f"COMP_WORDS=({program} {typed}) COMP_CWORD=1; _{program} {program} {typed} {program}"
    script = f'source <({BIN}/{generate} bash); {complete}; echo "${{COMPREPLY[@]}}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == offered


def test_the_package_holds_programs_that_work(tmp_path):
    env = os.environ | {"STRATA_BIN": BIN, "CARGO_TARGET_DIR": tmp_path}
    package = subprocess.check_output([ROOT / "crates/stratad/debian/build"], env=env, text=True).strip()
    subprocess.run(["dpkg-deb", "--extract", package, tmp_path], check=True)
    for pattern, count in [("usr/lib/systemd/*/stratad.service", 2), ("usr/share/*/*completions*/*strata*", 6)]:
        assert len(list(tmp_path.glob(pattern))) == count
    daemon = Daemon(TINY, "--config", tmp_path / "etc/strata/config.json", wrapped=False)
    daemon.command[0] = tmp_path / "usr/bin/stratad"
    with daemon:
        assert ask(daemon.ready()).status == 200
        subprocess.run([tmp_path / "usr/bin/strata", "--socket", daemon.socket, "stop"], check=True)
