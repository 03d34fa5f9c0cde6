"""What a run checks and says when the model's code has been edited."""

import numpy as np
import torch
import torch.nn.functional as F

from mindling.console import say
from mindling.errors import MindlingError
from mindling.model.config import ModelConfig
from mindling.model.function import FOLDER, edit_of, probing, refuse_edited
from mindling.train.data.batching.batches import Batch
from mindling.train.data.rows.examples import Tokens
from mindling.train.objectives.next_token import token_losses


def check_edited_code(shape: ModelConfig, will_push: bool) -> None:
    if edit_of(shape) is None:
        return
    if will_push:
        refuse_edited(shape, "use --push_to_hub")
    if not _training_computes_forward(shape):
        with_experts = " With experts, train/objectives/routing.py has its own pass through the blocks."
        raise MindlingError(
            f"Training would not use the edit in {FOLDER}, so the run would tell you nothing about it. To save memory, "
            "training does not call GPT.forward or GPT.logits: train/objectives/next_token.py applies the last norm "
            f"and the output layer itself.{with_experts if shape.num_experts else ''} Make the same edit there."
        )
    say(f"The model's code in {FOLDER} has been edited. This model can be loaded only while the code has that edit.")


def _training_computes_forward(shape: ModelConfig) -> bool:
    with probing(shape) as (model, ids):
        text = ids[0].numpy().astype(np.int32)
        every_token_but_the_first = np.arange(len(text)) > 0
        batch = Batch.of([(Tokens(text, every_token_but_the_first),)], len(text))
        expected = F.cross_entropy(model(ids)[0, :-1], ids[0, 1:], reduction="none")
        return torch.allclose(token_losses(model, batch), expected, atol=1e-3)
