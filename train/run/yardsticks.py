"""Working out what the result will be judged by. That is done first, so it takes none of the time left at the end."""

import os
from typing import Any

import numpy as np

from mindling.model.record import pretrained_context
from mindling.tokenizer.turns import Chat, body_of
from mindling.train.data.rows.checking import FIT_SAMPLE_BYTES
from mindling.train.data.rows.reader import Reader
from mindling.train.objectives import Objective
from mindling.train.report.baselines import BYTES_READ, BYTES_SEARCHED, Baselines, compress, copied_share
from mindling.train.report.caveats import Caveat, unknown_lengths, unknown_script
from mindling.train.report.next_steps import PLAN_STEP
from mindling.train.report.verdict import Yardsticks
from mindling.train.run.data import RunData
from mindling.train.run.identity import base_context
from mindling.train.run.initial_model import InitialModel
from mindling.train.run.stage import Stage


def yardsticks_of(stage: Stage, initial: InitialModel, data: RunData, objective: Objective, context: int) -> Yardsticks:
    predicts_tokens = any(figure.name == "bits_per_byte" for figure in objective.declared)
    kind = "chats" if stage.try_with == "chat" else "text"
    # A resumed run of a new model has weights too, but they are its own.
    began_trained = initial.fingerprint is not None
    return Yardsticks(
        data={"dpo": "pairs", "grpo": "prompts"}.get(stage.options.stage, kind),
        baselines=_baselines(data) if predicts_tokens else Baselines(),
        exam=stage.exam(data.reader, data.held_out_hashes, data.held_out_records) if stage.exam else None,
        caveats=_caveats(initial, data.reader, context, kind == "chats" and predicts_tokens) if began_trained else [],
        began_trained=began_trained,
        plan_step=os.environ.get(PLAN_STEP),
    )


def _baselines(data: RunData) -> Baselines:
    reader = data.reader
    # The same file may be given as data and as --val_path. A compressor must not read it all the same.
    hashes = data.held_out_hashes | set(map(reader.content_hash, data.held_out_records))

    def training_rows(size_bytes: int) -> list[Any]:
        sample = reader.read(np.sort(reader.blocks.sample(size_bytes))).records  # In the order of the files.
        return [record for record in sample if not reader.is_held_out(record, hashes)]

    training, held_out = training_rows(BYTES_READ), _predicted(reader, data.held_out_records)
    if not held_out:
        return Baselines(rows=len(training))
    searched = training if reader.blocks.total_bytes <= BYTES_READ else training_rows(BYTES_SEARCHED)
    compressed = compress(_predicted(reader, training), held_out)
    return Baselines(compressed, copied_share(_predicted(reader, searched), held_out), len(training))


def _predicted(reader: Reader, records: list[Any]) -> list[str]:
    """All of a document, and the replies of a chat."""
    texts: list[str] = []
    for record in records:
        if isinstance(record, Chat):
            texts += [body_of(message) for message in record.messages if message.trained]
        else:
            texts += reader.format.texts(record)
    return texts


def _caveats(initial: InitialModel, reader: Reader, context: int, learns_chats: bool) -> list[Caveat]:
    assert initial.tokenizer is not None
    records = list(reader.sample(FIT_SAMPLE_BYTES))
    caveats = [unknown_script(initial.tokenizer, (text for each in records for text in reader.format.texts(each)))]
    known = pretrained_context(initial.stages) or base_context(initial) or context
    if learns_chats and known < context and not initial.shape.rope_scaling:
        examples = reader.format.encode(records, initial.tokenizer, context).examples
        caveats.append(unknown_lengths([len(tokens.ids) for example in examples for tokens in example], known))
    return [caveat for caveat in caveats if caveat]
