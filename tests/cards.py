"""Tests assume a CPU, so importing this hides the GPUs. A test marked `gpu` works in processes that have a card.

That is the machine's own if it has one, and otherwise the simulated one of `simulated_cuda/`.
"""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from simulated_cuda import building

HIDING = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "MINDLING_DEVICE": "cpu"}

for name, value in HIDING.items():
    # A test worker inherits the hidden state, so what the user had is kept in the environment too.
    os.environ.setdefault(f"USERS_{name}", os.environ.get(name, "unset"))
    os.environ[name] = value


def why_no_card():
    return None if has_real_card() or not building.why_not() else f"there is no CUDA card, and {building.why_not()}"


def environment_with_a_card():
    if has_real_card():
        return _users_environment()
    folders = [str(Path(building.__file__).parent), os.environ.get("PYTHONPATH")]
    environment = {name: value for name, value in os.environ.items() if name not in HIDING}
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


@cache
def has_real_card():
    if building.why_not() is None:  # A CPU build of torch.
        return False
    question = "import sys; from mindling.devices import usable_device; sys.exit(usable_device()[0] != 'cuda')"
    return subprocess.run([sys.executable, "-c", question], env=_users_environment()).returncode == 0


def _users_environment():
    environment = os.environ | {name: os.environ[f"USERS_{name}"] for name in HIDING}
    return {name: value for name, value in environment.items() if name not in HIDING or value != "unset"}
