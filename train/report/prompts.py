"""Prompts for a model that was given none, in the languages that it writes."""

import re
from collections import Counter

from mindling.model.completion import Prompter, PromptTooLongError, complete
from mindling.model.folder import LoadedModel
from mindling.model.generator import DamagedWeightsError
from mindling.model.sampling import Sampling
from mindling.tokenizer.turns import Chat, Message

GREETINGS = {"English": ["Hello!", "Who are you?"], "Chinese": ["你好！", "你是谁？"]}
BEGINNINGS = {"English": ["One day", "There is"], "Chinese": ["有一天", "我们"]}
WORDS = {"English": re.compile(r"[A-Za-z]{2,}"), "Chinese": re.compile(r"[\u4e00-\u9fff]{2}")}
# A model knows a language if at least `FEWEST_TEXTS` of the `TEXTS` that it writes unprompted are mostly in it.
TEXTS = 24
FEWEST_TEXTS = 3
UNPROMPTED = Sampling(max_new_tokens=12, temperature=1, seed=0)


def usual_prompts(loaded: LoadedModel) -> list[str]:
    """Greetings for a chat model, and beginnings for one that continues text."""
    prompts = GREETINGS if loaded.chat_format else BEGINNINGS
    return [prompt for language in languages_of(loaded) for prompt in prompts[language]]


def is_beginning(prompt: str) -> bool:
    """A question or a request is a whole sentence, and a base model would not answer it."""
    return not prompt.rstrip().endswith(tuple("?!.？！。"))


def languages_of(loaded: LoadedModel) -> list[str]:
    """The model is asked, since its tokenizer may know languages that it has never read."""
    prompter = Prompter(loaded.tokenizer, loaded.model.config.max_position_embeddings)
    nothing = Chat((Message("user", ""),)) if loaded.chat_format else ""
    try:
        written = list(complete(loaded.model, prompter.prepare(nothing, UNPROMPTED, count=TEXTS)))
    except (PromptTooLongError, DamagedWeightsError):
        written = []  # Whoever goes on to use the model is told of that.
    counts = Counter(_language_of(each.reply.reasoning + each.reply.content) for each in written)
    return [language for language in WORDS if counts[language] >= FEWEST_TEXTS] or ["English"]


def _language_of(text: str) -> str:
    return max(WORDS, key=lambda language: len(WORDS[language].findall(text)))
