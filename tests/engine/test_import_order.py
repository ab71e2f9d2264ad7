"""Outside its tests, a module of kernels or core uses only those that come before it."""

import re

import pytest
from harness import ROOT

# Modules in one group may not use each other.
ORDERS = {
    "kernels/src": "simd quant memory matrix ops expert slabs batch cache device routing cpu gpu gpu/cuda+gpu/vulkan gpu/api check",
    "crates/core/src": "protocol system store layers vision model hub experts backend engine+chat",
}


def code(text):
    """Without comments, strings and the module of tests at the end."""
    text = re.split(r"^#\[cfg\(test\)\]\n(?:pub\S* )?mod \w+ \{", text, flags=re.MULTILINE)[0]
    return re.sub(r"""//.*|'\\?"'|"(?:[^"\\]|\\[\s\S])*\"""", "", text)


def paths(text):
    """Every path that starts with crate or super, with the lists of `use` spread out."""
    text = re.sub(r"(?s)\buse [^;]*;", lambda use: spread(use[0]), text)
    return [path.split("::") for path in re.findall(r"(?<![\w:])(?:crate|super)(?:::\w+)+", text)]


def spread(use):
    while inner := re.search(r"([\w:]+)::\{([^{}]*)\}", use):
        members = ", ".join(f"{inner[1]}::{member.strip()}" for member in inner[2].split(",") if member.strip())
        use = use.replace(inner[0], members)
    return use


def resolve(path, module, exported):
    if path[0] == "crate":
        module, path = [], path[1:]
    while path[0] == "super":
        module, path = module[:-1], path[1:]
    whole = module + path
    return exported.get(whole[0], whole)


def violations(folder, order):
    ranks = {name: rank for rank, group in enumerate(order.split()) for name in group.split("+")}

    def unit(path):
        return "/".join(path[:2]) if "/".join(path[:2]) in ranks else path[0]

    exports = paths(code((folder / "lib.rs").read_text()).replace("pub use ", "pub use crate::"))
    exported = {path[-1]: path[1:] for path in exports}
    found = []
    for file in sorted(folder.rglob("*.rs")):
        if file.stem in ("lib", "tests"):
            continue
        module = [part for part in file.relative_to(folder).with_suffix("").parts if part != "mod"]
        for path in paths(code(file.read_text())):
            used = unit(resolve(path, module, exported))
            if used != unit(module) and ranks[used] >= ranks[unit(module)]:
                found.append(f"{file.relative_to(folder)} uses {used}")
    return found


@pytest.mark.parametrize("folder", ORDERS)
def test_each_module_uses_only_those_before_it(folder):
    assert violations(ROOT / folder, ORDERS[folder]) == []


@pytest.mark.parametrize(
    "line",
    [
        "use crate::b::B;",
        "use super::b;",
        "use crate::{a::A, b::{c::{C, D}}};",
        "use crate::B;",
        "fn f(_: crate::b::B) {}",
    ],
)
def test_each_way_to_use_a_module_is_seen(tmp_path, line):
    (tmp_path / "lib.rs").write_text("pub use b::{A, B};")
    (tmp_path / "a.rs").write_text(line)
    assert set(violations(tmp_path, "a b")) == set(violations(tmp_path, "a+b")) == {"a.rs uses b"}
    assert violations(tmp_path, "b a") == []


@pytest.mark.parametrize(("api", "names"), [("cuda", r"\bcudarc\b|\bcu[A-Z]\w+\("), ("vulkan", r"\b(ash|vk)::")])
def test_only_its_driver_calls_an_api(api, names):
    sources = [*ROOT.glob("kernels/src/**/*.rs"), *ROOT.glob("crates/*/src/**/*.rs")]
    callers = {file.parent for file in sources if re.search(names, code(file.read_text()))}
    assert callers == {ROOT / "kernels/src/gpu" / api}
