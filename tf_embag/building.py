"""Compiles the op library against the installed TensorFlow.

setup.py runs this file without importing the package, so it uses the standard library alone.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

COMMON_FLAGS = ["-std=c++17", "-fPIC", "-DNDEBUG", "-fvisibility=hidden"]
# No contraction, so that every instruction set gives the same bits. Without errno and traps the
# compiler may vectorise square roots and selects.
CORE_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-Wno-psabi"]
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
INSTRUCTION_SETS = {
    "baseline": [],
    "avx2": _AVX2,
    "avx512": [*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"],
}


@dataclass(frozen=True)
class TensorFlow:
    folder: Path
    version: str


def build(root: Path, library: Path, objects: Path, tensorflow: TensorFlow) -> None:
    """Builds `library` from the sources under `root/cc`, reusing what is current in `objects`."""
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    if not shutil.which(compiler[0]):
        raise RuntimeError(f"No C++ compiler '{compiler[0]}': install g++, or set CXX.")
    include = ["-isystem", str(tensorflow.folder / "include")]
    op_flags = ["-O1", "-Wno-deprecated-declarations", *include, "-D_GLIBCXX_USE_CXX11_ABI=1", "-DEIGEN_MAX_ALIGN_BYTES=64"]
    units = [(source, op_flags) for source in sorted(root.glob("cc/ops/*.cc"))]
    for source in sorted(root.glob("cc/core/*.cc")):
        if source.name != "kernels.cc":
            units.append((source, CORE_FLAGS))
            continue
        for name, flags in INSTRUCTION_SETS.items():
            if name == "baseline" or platform.machine() == "x86_64":
                units.append((source, [*CORE_FLAGS, *flags, f"-DEMBAG_ISA={name}"]))
    objects.mkdir(parents=True, exist_ok=True)

    def compile_unit(unit: tuple[Path, list[str]]) -> Path:
        source, flags = unit
        command = [*compiler, *COMMON_FLAGS, *flags, f"-I{root}", "-c", str(source)]
        inputs = [*command, tensorflow.version, *_texts(root, source, set())]
        output = objects / f"{source.stem}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.o"
        if not output.exists():
            subprocess.run([*command, "-o", f"{output}.part"], check=True)
            os.replace(f"{output}.part", output)
        return output

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        compiled = [str(path) for path in pool.map(compile_unit, units)]
    link = [f"-L{tensorflow.folder}", "-l:libtensorflow_framework.so.2"]
    link += ["-fuse-ld=gold"] if shutil.which("ld.gold") else []
    subprocess.run([*compiler, "-shared", *compiled, *link, "-o", f"{library}.part"], check=True)
    os.replace(f"{library}.part", library)  # a running process keeps the old one
    library.with_suffix(".json").write_text(json.dumps({"tensorflow": tensorflow.version}))


def _texts(root: Path, source: Path, seen: set[str]) -> list[str]:
    """The source, and each of our headers that it reaches."""
    texts = [source.read_text()]
    for header in re.findall(r'#include "(cc/.+)"', texts[0]):
        if header not in seen:
            seen.add(header)
            texts += _texts(root, root / header, seen)
    return texts
