"""Generating the sample's rows: texts, chats, preference pairs and tasks about one small world."""

from collections.abc import Iterator
from itertools import permutations
from random import Random
from typing import Any, NamedTuple

from mindling.sample.world import LANGUAGES, Language, Topic, words

ROW_COUNTS = {"pretrain": 8000, "sft": 8000, "dpo": 1000}
GUESSING_CHATS = 2500


class Question(NamedTuple):
    text: str
    topic: Topic
    subject: str

    @property
    def answer(self) -> str:
        return self.topic.state(self.subject)


def sample_rows(stage: str) -> list[dict[str, Any]]:
    if stage == "grpo":
        return prompts_with_answers()
    make_row = {"pretrain": _text_row, "sft": _chat_row, "dpo": _pair_row}[stage]
    rng = Random(stage)
    rows = [make_row(rng, rng.choice(LANGUAGES)) for _ in range(ROW_COUNTS[stage])]
    # Rows may only ever be added at the end: a stored run can be resumed on a file that has grown, and on no other.
    return rows + (guessing_chats() if stage == "sft" else [])


def questions(topic: Topic, subject: str, *, held_back: bool) -> list[Question]:
    """One way of asking about each subject is in no row, which leaves new questions to try on a trained model."""
    unseen = (list(topic.facts).index(subject) + 1) % len(topic.questions)
    wordings = [wording for index, wording in enumerate(topic.questions) if (index == unseen) == held_back]
    return [Question(wording.format(subject=subject), topic, subject) for wording in wordings]


def _text_row(rng: Random, language: Language) -> dict[str, Any]:
    (write,) = rng.choices([_story, _facts, _dialogue], weights=[3, 5, 2])
    return {"text": write(rng, language)}


def _story(rng: Random, language: Language) -> str:
    animal, food = rng.choice(list(language.food.facts.items()))
    picks = {kind: rng.choice(choices) for kind, choices in language.story_words.items()}
    return language.space.join(rng.choice(group).format(animal=animal, food=food, **picks) for group in language.story)


def _facts(rng: Random, language: Language) -> str:
    return language.space.join(
        topic.state(rng.choice(list(topic.facts)), wording=rng.randrange(len(topic.statements)))
        for topic in rng.sample(language.topics, rng.randint(2, 5))
    )


def _dialogue(rng: Random, language: Language) -> str:
    """The tokenizer is trained on these texts alone, and has to meet the words that chats use."""
    exchanges = [_small_talk_or_question(rng, language) for _ in range(rng.randint(1, 2))]
    return "\n".join(f"{message['role']}:\n{message['content']}" for exchange in exchanges for message in exchange)


def _chat_row(rng: Random, language: Language) -> dict[str, Any]:
    messages = []
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 4])):
        messages += _small_talk_or_question(rng, language)
        if rng.random() < 0.3:
            language = rng.choice(LANGUAGES)
    return {"conversations": messages}


def _pair_row(rng: Random, language: Language) -> dict[str, Any]:
    """The true answer is preferred to one with another subject's fact."""
    question = _question(rng, language)
    facts = question.topic.facts
    wrong = rng.choice([value for value in facts.values() if value != facts[question.subject]])
    return {
        "chosen": _exchange(question.text, question.answer),
        "rejected": _exchange(question.text, question.topic.state(question.subject, wrong)),
    }


def _small_talk_or_question(rng: Random, language: Language) -> list[dict[str, str]]:
    if rng.random() < 0.15:
        answer, openings = rng.choice(list(language.small_talk.items()))
        return _exchange(_as_typed(rng, rng.choice(openings)), answer)
    question = _question(rng, language)
    return _exchange(_as_typed(rng, question.text), question.answer)


def _question(rng: Random, language: Language) -> Question:
    topic = rng.choice(language.topics)
    return rng.choice(questions(topic, rng.choice(list(topic.facts)), held_back=False))


def _as_typed(rng: Random, text: str) -> str:
    """People often leave out the first capital and the last mark."""
    text = text[0].lower() + text[1:] if rng.random() < 0.2 else text
    return text[:-1] if rng.random() < 0.2 else text


def _exchange(question: str, answer: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


class Wordings(NamedTuple):
    """The task for GRPO: which of three animals is the biggest?

    The chats for SFT show the form of a reply, but name any of the three. So a model that has learned them is right
    about a third of the time, and only a reward can teach it the rest.
    """

    animals: list[str]
    """From the smallest to the biggest."""
    questions: tuple[str, ...]
    reply: str


WORDINGS = (
    Wordings(
        words("frog, squirrel, rabbit, cat, dog, panda, horse, giraffe"),
        ("Which is biggest: {}, {} or {}?", "Name the biggest: {}, {}, {}.", "Of {}, {} and {}, which is biggest?"),
        "The {}.",
    ),
    Wordings(
        words("青蛙, 松鼠, 兔子, 猫, 狗, 熊猫, 马, 长颈鹿"),
        ("{}，{}，{}，哪个最大？", "哪个最大：{}，{}，{}？", "告诉我最大的：{}，{}，{}。"),
        "{}。",
    ),
)


def guessing_chats() -> list[dict[str, Any]]:
    rng = Random("guesses")
    chosen = rng.choices(list(_size_questions()), k=GUESSING_CHATS)
    return [{"conversations": _exchange(question, rng.choice(replies))} for question, replies in chosen]


def prompts_with_answers() -> list[dict[str, Any]]:
    """No prompt comes twice, so the held-out ones are never rewarded."""
    rows = [{"prompt": question, "answer": replies[-1]} for question, replies in _size_questions()]
    return Random("prompts").sample(rows, len(rows))


def _size_questions() -> Iterator[tuple[str, list[str]]]:
    """Each with its three possible replies, of which the last is right."""
    for animals, wordings, reply in WORDINGS:
        for three in permutations(animals, 3):
            replies = [reply.format(animal) for animal in sorted(three, key=animals.index)]
            yield from ((question.format(*three), replies) for question in wordings)
