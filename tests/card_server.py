"""Runs work on the card. One process imports torch with the card in sight, and forks a fresh child for each call."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import runs
from support import Result


class Card:
    def __init__(self, environment):
        self.pipe, theirs = multiprocessing.Pipe()
        words = [sys.executable, __file__, str(theirs.fileno())]
        self.server = subprocess.Popen(words, env=environment, pass_fds=[theirs.fileno()])
        theirs.close()

    def call(self, function, *args):
        """Returns what the function returns. It has to be one that a module defines."""
        self.pipe.send((function, args))
        exit_code, result, error = self.pipe.recv()
        assert error is None and exit_code == 0, error
        return result

    def run(self, words, code=0, **plan):
        """A `mindling` command, with faults injected."""
        with tempfile.NamedTemporaryFile() as log:
            self.pipe.send((_command, ([str(word) for word in words], plan, log.name)))
            exit_code, _, error = self.pipe.recv()
            output = Path(log.name).read_text(errors="replace")
        assert error is None and exit_code == code, f"{output}\n{error}"
        return Result(exit_code, "", output)

    def close(self):
        self.pipe.close()
        self.server.wait()


def _command(words, plan, log):
    runs.in_child(dict(os.environ), log, runs.run_with_faults, [*words, "--device", "cuda"], plan)


def _child(pipe, environment, function, args):
    os.environ.clear()  # Importing the function's module may have hidden the cards.
    os.environ.update(environment)
    try:
        pipe.send((function(*args), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))


def _serve(pipe):
    import preloaded  # noqa: F401

    environment = dict(os.environ)
    while True:
        try:
            function, args = pipe.recv()
        except EOFError:
            return
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=_child, args=(theirs, environment, function, args))
        child.start()
        theirs.close()
        try:
            outcome = ours.recv()
        except EOFError:
            outcome = None, None
        child.join()
        pipe.send((child.exitcode, *outcome))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
