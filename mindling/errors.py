"""The failures that end a program with one message and no traceback."""


class MindlingError(Exception):
    """Bad usage or input. The message names the cause and the cure."""

    exit_code = 2


class DivergedError(MindlingError):
    """Training kept blowing up, and the guard has spent its retries."""

    exit_code = 3


class StoppedError(MindlingError):
    """A signal ended the run. The exit code is the shell's convention for that signal."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message, signal_number)
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return str(self.args[0])
