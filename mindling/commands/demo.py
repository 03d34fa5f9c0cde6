"""`mindling demo`: the built-in plan `demo`, which trains a tiny chat model, and then a quiz of that model."""

import shutil
import sys
import time
import tomllib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path

from mindling.commands import serve
from mindling.commands.run import read_plan
from mindling.commands.running import RunningOptions
from mindling.console import say, shell_command
from mindling.devices import choose_device
from mindling.errors import MindlingError
from mindling.model.sampling import Sampling
from mindling.plan.steps import built_in_text
from mindling.program import parse_flags
from mindling.sample.rows import Question, questions
from mindling.sample.world import LANGUAGES


@dataclass(frozen=True, kw_only=True)
class Options(RunningOptions):
    """Train a tokenizer, pretrain a tiny model and teach it to chat, all on generated text. Then ask it questions."""

    out_dir: Path | None = None
    """Where the two runs go. By default, a new folder under runs/."""
    max_steps: int | None = None
    """Updates in each stage. By default, enough to learn the sample."""


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling demo")
    start = time.monotonic()

    from mindling.plan.running import run_plan
    from mindling.train.report.verdict import read_verdict

    folder = options.out_dir or new_folder()
    if folder.exists() and any(folder.iterdir()):
        raise MindlingError(f"--out_dir {folder} is not empty. Give a new folder, or leave the flag out.")
    given = {key: value for key, value in asdict(options).items() if value is not None and value is not False} | {
        "out_dir": str(folder)
    }
    plan = read_plan("demo", tomllib.loads(built_in_text("demo")) | given)
    report, chat = run_plan(plan, shell_command(["mindling", "run", "demo", "--out_dir", folder])), folder / "sft"
    say("\n== Asking it questions ==")
    quiz(chat, options.claim_device().type)
    print(f"That took {time.monotonic() - start:.0f} seconds. The model knows only the sample's small world.")
    print(f"Its curves and replies are in {report}.")
    print(f"To go on chatting:\n\n  {shell_command([*this_command(), 'chat', '--model', str(chat)])}")
    if (verdict := read_verdict(chat)) and verdict.is_poor:
        return
    install = "" if serve.is_installed() else f"  {serve.install_command(this_python())}\n"
    print(f"\nOr in a browser:\n\n{install}  {shell_command([*this_command(), 'serve', '--model', str(chat)])}")


def new_folder() -> Path:
    return next(folder for number in count(1) if not (folder := Path("runs", f"demo-{number}")).exists())


def quiz_questions(*, held_back: bool) -> list[Question]:
    """In each language, a few questions from the training set, or a few that are worded as it never words them."""
    topics, position = (slice(2, 5), 1) if held_back else (slice(0, 2), 3)
    return [
        questions(topic, list(topic.facts)[position], held_back=held_back)[0]
        for language in LANGUAGES
        for topic in language.topics[topics]
    ]


def quiz(run: Path, device: str = "auto") -> None:
    from mindling.model.conversation import Conversation
    from mindling.model.folder import load_model

    loaded = load_model(run, choose_device(device))
    conversation = Conversation(loaded.model, loaded.tokenizer, Sampling(temperature=0, max_new_tokens=40))
    marks = []
    for held_back in (False, True):
        print("\nNew questions, not in the training set:" if held_back else "\nQuestions from the training set:")
        for question in quiz_questions(held_back=held_back):
            conversation.reset()
            reply = "".join(conversation.reply(question.text))
            marks.append(reply == question.answer)
            print(f"  Q: {question.text}\n  A: {reply}  [{'right' if marks[-1] else 'wrong'}]")
    print(f"\n{sum(marks)} of {len(marks)} answers are right.")


def this_command() -> list[str]:
    """How to run `mindling` from the user's shell, where its virtual environment may not be active."""
    python = Path(this_python())
    if (found := shutil.which("mindling")) and Path(found).parent == Path(sys.executable).parent:
        return ["mindling"]
    script = python.with_name("mindling")
    return [str(script)] if script.is_file() else [str(python), "-m", "mindling"]


def this_python() -> str:
    python = Path(sys.executable)
    return str(python.relative_to(Path.cwd()) if python.is_relative_to(Path.cwd()) else python)
