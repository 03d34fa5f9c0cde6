"""Checking that a model and a tokenizer belong together. A wrong one of the right size passes other checks."""

import math

import torch
import torch.nn.functional as F

from mindling.console import say
from mindling.errors import MindlingError
from mindling.model.generation import continue_text
from mindling.model.gpt import GPT
from mindling.model.sampling import Sampling
from mindling.tokenizer.bpe import Tokenizer

PLAIN_TEXTS = (
    "今天天气很好，我们一起去公园散步。公园里有很多人，孩子们在草地上玩。",
    "The weather is good today, so we are going for a walk in the park with the children.",
)


def show_sample(model: GPT, tokenizer: Tokenizer, prompt: str) -> None:
    say("A sample follows. If it is gibberish, the tokenizer is the wrong one.")
    print(prompt + "".join(continue_text(model, tokenizer, prompt, Sampling(max_new_tokens=48, temperature=0))))


def refuse_wrong_tokenizer(model: GPT, tokenizer: Tokenizer) -> None:
    loss, guessing = min(_loss(model, tokenizer, text) for text in PLAIN_TEXTS), math.log(tokenizer.vocab_size)
    if loss > 0.9 * guessing:
        raise MindlingError(
            f"On plain Chinese and English the model's loss is {loss:.1f}, and blind guessing scores {guessing:.1f}, "
            "so nothing was written. Give the --tokenizer that these weights were trained with. If this is the one, "
            "and the model knows neither language, pass --trust_tokenizer."
        )


@torch.no_grad()
def _loss(model: GPT, tokenizer: Tokenizer, text: str) -> float:
    ids = torch.tensor([tokenizer.start_id, *tokenizer.encode(text)], device=model.device)
    return F.cross_entropy(model(ids[None, :-1])[0], ids[1:]).item()
