"""The `mindling` command: hands its arguments to the module of the subcommand."""

import importlib
import sys
from collections.abc import Sequence

from mindling import __version__
from mindling.errors import MindlingError
from mindling.program import clear_errors

COMMANDS = {
    "run": ("mindling.commands.run", "Go from your files to a chat model, by a plan"),
    "pretrain": ("mindling.train.pretrain", "Train a new model on text"),
    "sft": ("mindling.train.sft", "Teach a model to chat"),
    "dpo": ("mindling.train.dpo", "Teach a chat model to prefer better answers"),
    "distill": ("mindling.train.distill", "Train a small model with a larger one as its teacher"),
    "grpo": ("mindling.train.grpo", "Teach a chat model to earn a reward"),
    "synthesize": ("mindling.commands.synthesize", "Have a teacher model write chats from an FAQ or from documents"),
    "tokenizer": ("mindling.commands.train_tokenizer", "Train a tokenizer"),
    "inspect": ("mindling.commands.inspect_data", "Show what training would see in a file"),
    "eval": ("mindling.commands.evaluate", "Measure a model on files of text, chats or pairs"),
    "compare": ("mindling.commands.compare", "Put models side by side"),
    "generate": ("mindling.commands.generate", "Continue a text"),
    "chat": ("mindling.commands.chat", "Talk to a model"),
    "serve": ("mindling.commands.serve", "Serve a model: a chat page, and the OpenAI API"),
    "plot": ("mindling.commands.plot", "Draw the curves of one run or several"),
    "export": ("mindling.commands.export", "Write a standalone model folder or a GGUF file"),
    "import": ("mindling.commands.import_weights", "Turn MiniMind's weights into a model folder"),
    "push": ("mindling.commands.push", "Upload a model to the Hugging Face Hub or to ModelScope"),
    "doctor": ("mindling.commands.doctor", "Show what this machine and its build of torch can do"),
    "demo": ("mindling.commands.demo", "Go from nothing to a tiny chat model, on generated data"),
}


def usage() -> str:
    lines = [f"  {name:<10} {summary}" for name, (_, summary) in COMMANDS.items()]
    return "\n".join(["usage: mindling COMMAND [flags]", "", *lines, "", "`mindling COMMAND --help` lists its flags."])


def main(args: Sequence[str] | None = None) -> None:
    name, *flags = (sys.argv[1:] if args is None else args) or ["--help"]
    with clear_errors():
        if name in ("-h", "--help"):
            print(usage())
        elif name == "--version":
            print(__version__)
        elif name in COMMANDS:
            importlib.import_module(COMMANDS[name][0]).main(flags)
        else:
            raise MindlingError(f"There is no command {name!r}.\n{usage()}")
