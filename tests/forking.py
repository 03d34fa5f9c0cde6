"""Real processes that start in a moment. Importing torch takes seconds, so they are forked from one that has it."""

import gc
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

from mindling.tokenizer import rendering

FORK = multiprocessing.get_context("forkserver")
FORK.set_forkserver_preload(["preloaded"])
PATCHES = pytest.MonkeyPatch()  # What a process has changed for itself. The programs that it starts do not get it.


def start_server():
    """The server gets no `sys.path` from us, and would pass over a module that it cannot find."""
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(filter(None, folders))):
        multiprocessing.forkserver.ensure_running()


def fork_python_programs():
    """From now on, `Popen` forks a Python program. It is still a child, with its own streams, signals and exit code."""
    start = subprocess.Popen.__init__

    def start_or_fork(self, args, **settings):
        # A template is rendered within a limit on memory, which our imports alone would pass.
        if args[0] == sys.executable and rendering.__file__ not in args:
            settings["preexec_fn"] = partial(_instead_of_exec, list(args[1:]), settings.get("env") or dict(os.environ))
        start(self, args, **settings)

    PATCHES.setattr(subprocess.Popen, "__init__", start_or_fork)


def run_python(words):
    """As `python WORDS` does, where they name a script, or a module after -m."""
    words = words[words[0] in ("-P", "-u") :]
    if words[0] == "-m":
        if words[1] == "accelerate.commands.launch":
            fork_python_programs()
        sys.argv = words[1:]
        sys.modules.pop(words[1], None)
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = words
        sys.path.insert(0, str(Path(words[0]).parent))
        runpy.run_path(words[0], run_name="__main__")


def _instead_of_exec(words, environment):
    gc.freeze()  # Or an object of the parent's might be collected, and close a descriptor that has a new use by then.
    gc.enable()
    os.closerange(3, 4096)  # Among these is the pipe on which `Popen` waits for the exec.
    PATCHES.undo()
    sys.stdout, sys.stderr = (os.fdopen(number, "w", buffering=1, closefd=False) for number in (1, 2))
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    code = 1
    try:
        run_python(words)
        code = 0
    except SystemExit as stop:
        code = stop.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
