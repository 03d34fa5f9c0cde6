"""Mindling trains a small GPT from your files to a chat model."""

import os
import sys

__version__ = "0.2.0"

# Between operations, torch's threads spin for milliseconds. If another program needs a core, they keep each other from
# running, and two become slower than one. So they sleep instead. OpenMP reads this once, when torch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    os.environ.setdefault("GOMP_SPINCOUNT", "700")  # On Linux, some microseconds of spinning spare most wake-ups.

if sys.platform == "win32":
    # Loaded after torch, pyarrow's libraries can end the process there without a word.
    import pyarrow  # noqa: F401
