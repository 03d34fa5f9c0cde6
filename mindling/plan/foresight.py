"""Checking a step against a model that the plan has yet to make, so that it is not refused after hours of training."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mindling.exchange.gguf_file import split_name
from mindling.locate import SMALL_FILES, locate
from mindling.model.record import read_stages, was_taught_to_chat
from mindling.plan.steps import Plan, Step
from mindling.tokenizer.bpe import Tokenizer
from mindling.train import recipe
from mindling.train.data.files.inputs import open_inputs
from mindling.train.data.rows.checking import reader_of
from mindling.train.data.rows.formats import AnyText
from mindling.train.data.rows.lengths import refuse_short_length
from mindling.train.data.rows.reader import Reader
from mindling.train.options import DistillOptions, TrainOptions
from mindling.train.options.facts import MachineKind, Origin
from mindling.train.run.chat_defaults import fitted_to_chats, holds_chats
from mindling.train.run.data import RunData
from mindling.train.run.initial_model import as_chat_tokenizer
from mindling.train.run.teacher import refuse_other_tokenizer, refuse_what_the_teacher_lacks

# A stand-in learns from less text than the real tokenizer will, so it makes rows a little longer, and never shorter.
STAND_IN_BYTES = 2_000_000


class Foreseen(NamedTuple):
    tokenizer: Tokenizer
    """The model's own, or else a stand-in of the same size from the same text."""
    can_chat: bool = False
    context: int | None = None
    """Of a model that the plan pretrains from nothing, if the plan sets it."""
    is_stand_in: bool = False


@dataclass
class Foresight:
    """It is shown the steps that are to run, in their order."""

    plan: Plan
    results: dict[str, Foreseen | None] = field(default_factory=dict)
    """By the name of the step. None where nothing can be told yet."""

    def check(self, step: Step, options: Any, data: RunData | None, has_begun: bool) -> None:
        """`data` is None for the built-in sample. A stage that has begun has met its refusals."""
        if step.command == "tokenizer":
            reader = reader_of(open_inputs(options.data_path, options), AnyText(options.text_key), options)
            self.results[step.name] = _stand_in(reader, options.vocab_size)
        elif step.trains:
            self.results[step.name] = self._of(str(step.result)) if has_begun else self._after_stage(options, data)
        elif step.command == "export" and options.format == "gguf" and (model := self._of(options.model)):
            split_name(model.tokenizer)

    def pass_over(self, step: Step, options: Any) -> None:
        """A step whose data is yet to be written."""
        self.results[step.name] = self._after_stage(options, None) if step.trains else None

    def _of(self, name: str) -> Foreseen | None:
        if (maker := self.plan.made_by(name)) and maker.name in self.results:
            return self.results[maker.name]
        folder = locate(name, hub_files=SMALL_FILES)
        if (folder / "adapter_config.json").is_file() and not (folder / "tokenizer.json").is_file():
            return None
        tokenizer = Tokenizer.load(folder)
        return Foreseen(tokenizer, tokenizer.chat_template is not None and was_taught_to_chat(read_stages(folder)))

    def _after_stage(self, options: TrainOptions, data: RunData | None) -> Foreseen | None:
        teacher = self._of(options.teacher) if isinstance(options, DistillOptions) and options.teacher else None
        start = options.model or options.tokenizer
        if start:
            model = self._of(start)
        elif isinstance(options, DistillOptions):
            model = teacher
        else:
            model = _stand_in(data.reader, _vocab_size(options, data)) if data else None
        if model is None:
            return None

        if data:
            on_chats = holds_chats(data.reader)
        elif teacher:
            on_chats = teacher.can_chat
        else:
            on_chats = options.stage not in ("pretrain", "distill")
        if teacher and isinstance(options, DistillOptions):
            refuse_what_the_teacher_lacks(options, on_chats, teacher.can_chat, teacher.context)
            # Two runs on one text get one tokenizer, and so do their stand-ins. One that exists may be either's twin.
            if model.is_stand_in == teacher.is_stand_in:
                refuse_other_tokenizer(options, model.tokenizer, teacher.tokenizer)
        tokenizer = as_chat_tokenizer(model.tokenizer) if on_chats else model.tokenizer
        if data and on_chats:
            tokenizer = fitted_to_chats(tokenizer, data.reader, learns_to_think=options.stage == "sft").tokenizer
            refuse_short_length(data.reader, tokenizer, options.max_seq_len or recipe.LONGEST_CONTEXT)
        context = None if options.model else options.max_seq_len
        return Foreseen(tokenizer, on_chats, context, model.is_stand_in)


def _stand_in(reader: Reader, vocab_size: int) -> Foreseen:
    texts = [text for record in reader.sample(STAND_IN_BYTES) for text in reader.format.texts(record)]
    return Foreseen(Tokenizer.train(texts, vocab_size, quiet=True), is_stand_in=True)


def _vocab_size(options: TrainOptions, data: RunData) -> int:
    facts = data.facts(None, options.max_seq_len)
    return recipe.begin(options, facts, MachineKind(), Origin()).shape.vocab_size
