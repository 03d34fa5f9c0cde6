"""Building card.cpp against the installed torch, without importing torch."""

import hashlib
import importlib.metadata
import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

SOURCE = Path(__file__).resolve().with_name("card.cpp")
TORCH = Path(importlib.util.find_spec("torch").origin).parent
COMPILER = "g++"


def why_not():
    """Why this machine cannot have the simulated card, or None if it can."""
    if sys.platform != "linux":
        return "the simulated card needs Linux"
    if any((TORCH / "lib" / f"libtorch_{kind}.so").exists() for kind in ("cuda", "hip", "xpu")):
        return "the simulated card needs the CPU build of torch"
    if not shutil.which(COMPILER):
        return f"the simulated card needs the C++ compiler {COMPILER}"
    return None


def library():
    """It is built once for each version of the source and of torch."""
    if reason := why_not():
        sys.exit(reason)
    key = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {importlib.metadata.version('torch')}".encode()).hexdigest()
    target = SOURCE.parents[2] / "build" / f"simulated-card-{key[:12]}.so"
    target.parent.mkdir(exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            linking = [f"-L{TORCH / 'lib'}", f"-Wl,-rpath,{TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
            flags = ["-std=c++20", "-O0", "-shared", "-fPIC", "-isystem", TORCH / "include"]
            subprocess.run([COMPILER, *flags, SOURCE, "-o", target.with_suffix(".part"), *linking], check=True)
            target.with_suffix(".part").rename(target)
    return target
