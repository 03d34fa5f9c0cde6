"""`mindling synthesize`: a teacher model writes training chats from an FAQ or from documents."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from mindling.commands.running import RunningOptions
from mindling.console import printable, say, shell_command
from mindling.errors import MindlingError
from mindling.program import parse_flags
from mindling.text import counted
from mindling.train.options.bounds import Count, CountOrZero, Positive
from mindling.train.options.data import DataOptions

if TYPE_CHECKING:
    from mindling.synthesize.job import Job
    from mindling.synthesize.teachers import Teacher

ROWS_SHOWN = 5


@dataclass(frozen=True, kw_only=True)
class Options(RunningOptions, DataOptions):
    """Write chats for SFT: more wordings of your questions, and questions and answers from your documents."""

    stage = "synthesize"

    teacher: str
    """A run folder, a model folder or a Hub id. With --teacher_url, the name of a model there."""
    out_dir: Path
    """The folder for train.jsonl and validation.jsonl. If you use it again, finished requests are not repeated."""
    teacher_url: str | None = None
    """An OpenAI-style endpoint, such as http://localhost:11434/v1. Its key is read from MINDLING_TEACHER_KEY."""
    wordings: Count = 16
    """How many more ways to ask each question the teacher should write."""
    greeting: str | None = None
    """The reply to a greeting. With "", no greetings are written."""
    decline: str | None = None
    """The reply to a question that the files do not answer. With "", no such questions are written."""
    dry_run: bool = False
    """Count the requests and their tokens, and make none."""
    concurrency: Count = 8
    """Requests that are sent to --teacher_url at once."""
    timeout: Positive = 300.0
    """Try a request again after --teacher_url has answered none for this many seconds."""
    extra_body: str | None = None
    """More fields for each request to --teacher_url, as JSON: '{"top_k": 20}'. A null leaves a field out."""
    allow_gaps: bool = False
    """Write the chats even if some requests keep failing, and name what is missing."""
    max_new_tokens: Count | None = None
    """The teacher's longest reply. By default 320 at first. With --teacher_url it is 2048, or 8192 if it thinks."""
    seed: CountOrZero = 0
    """With another seed, every request is made anew."""
    replies: Path | None = None
    """The file that keeps the teacher's replies. By default it is in --out_dir."""

    def job(self) -> "Job":
        """Checks all that can be checked without a request."""
        from mindling.synthesize.asking import Asker, ReplyCache
        from mindling.synthesize.folder import REPLIES, check_folder
        from mindling.synthesize.job import Job
        from mindling.synthesize.sources import read_material

        check_folder(folder := self.out_dir.expanduser(), self.data_path)
        if any(reply and reply.isspace() for reply in (self.greeting, self.decline)):
            raise MindlingError('--greeting and --decline each take a reply, or "" to leave such rows out.')
        material, cache = read_material(self), ReplyCache((self.replies or folder / REPLIES).expanduser())
        asker = Asker(self._teacher(), cache, self.seed, self.allow_gaps)
        return Job(material, asker, self.wordings, self.greeting, self.decline)

    def _teacher(self) -> "Teacher":
        from mindling.model.folder import load_model
        from mindling.synthesize.endpoint import EndpointTeacher
        from mindling.synthesize.teachers import LocalTeacher, explained_out_of_memory

        if self.teacher_url is not None:
            return EndpointTeacher(
                self.teacher, self.teacher_url, self.max_new_tokens, self.concurrency, self.timeout, self.extra_body
            )
        if self.extra_body is not None:
            raise MindlingError("--extra_body is for a teacher on a server. Add --teacher_url, or leave it out.")
        with explained_out_of_memory(self.teacher):
            try:
                loaded = load_model(self.teacher, self.claim_device(), to_chat=True)
            except MindlingError as error:
                cause = str(error).replace("--model", "--teacher")
                raise MindlingError(f"{cause}\nIf the teacher runs on a server, add --teacher_url.") from error
            return LocalTeacher(self.teacher, loaded, self.max_new_tokens, self.cuda_graphs)


def main(args: Sequence[str]) -> None:
    options = parse_flags(Options, args, "mindling synthesize")

    from mindling.synthesize.asking import tally
    from mindling.synthesize.folder import OWN, write_rows
    from mindling.train.run.folder import held

    job, folder = options.job(), options.out_dir.expanduser()
    asker = job.asker
    say(asker.teacher.notice)
    if options.dry_run:
        print(job.estimate())
        return
    say(job.estimate())
    with held(folder):
        (folder / OWN).mkdir(exist_ok=True)
        asker.cache.path.parent.mkdir(parents=True, exist_ok=True)
        training, held_out = job.run()
        write_rows(folder, training, held_out, asker.teacher.name, {"dropped": dict(asker.dropped)})

    written = [row for row in training if row.is_teachers]
    lines = [
        f"{folder}: {counted(len(training), 'chat')} to train on, and {len(held_out):,} with other wordings held out.",
        f"Made {counted(asker.made, 'request')}. Dropped: {tally(asker.dropped)}.",
    ]
    for row in random.Random(0).sample(written, min(ROWS_SHOWN, len(written))):
        lines += [f"  > {row.question}", f"    {' '.join(row.answer.split())[:200]}  ({row.source})"]
    print(printable("\n".join(lines)))
    command = shell_command(["mindling", "sft", "--model", "MODEL", "--data_path", folder])
    say(f"A teacher makes mistakes, so read some of the chats. To train on them: {command}")
