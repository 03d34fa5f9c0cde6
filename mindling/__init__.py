"""Mindling trains a small GPT from your files to a chat model."""

import sys

__version__ = "0.1.0"

if sys.platform == "win32":
    # Loaded after torch, pyarrow's libraries can end the process there without a word.
    import pyarrow  # noqa: F401
