"""The whole job: passages become facts, facts get wordings, and the rows are shared between training and validation."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from mindling.console import warn
from mindling.synthesize.asking import ROUNDS, Asker
from mindling.synthesize.checks import language_of, plain, terms_of
from mindling.synthesize.sources import Fact, Material
from mindling.synthesize.tasks import LINES_A_REPLY, PROMPTS, OffTopic, Questioning, Rewording, Task
from mindling.text import counted
from mindling.train.answers.fixed import GREETING, OFF_TOPIC

# These hold within a third for the usual teachers, in English and in Chinese.
BYTES_A_TOKEN, TOKENS_A_REPLY = 3.6, 130
# With fewer wordings than this, a fact needs them all for training.
FEWEST_TO_HOLD_OUT = 4


@dataclass(frozen=True)
class Job:
    material: Material
    asker: Asker
    wordings: int
    greeting: str | None
    decline: str | None
    """None is the usual reply in the files' language, and an empty one leaves such rows out."""

    @property
    def language(self) -> str:
        return Counter(map(language_of, self.material.texts)).most_common(1)[0][0]

    def estimate(self) -> str:
        """Of the requests that are still to be made."""
        passages = [Questioning(each) for each in self.material.passages]
        requests = self.asker.recall(passages)
        facts = self.material.facts + [fact for task in passages for fact in task.facts]
        requests += self.asker.recall([*(Rewording(fact, self.wordings) for fact in facts), *self._off_topic_tasks()])
        # A fact that is yet to be drawn from a passage will be about as long as one of its sentences.
        for task in (task for task in passages if not task.replies):
            stand_in = Rewording(Fact(sentence := task.passage.sentences[0], sentence, ""), self.wordings)
            requests += self.asker.requests_of(stand_in)[:1] * task.wanted * math.ceil(self.wordings / LINES_A_REPLY)
        if not requests:
            return f"The replies for {self.material} are all kept from before, so no request is needed."
        read = sum(len(each.content.encode()) for request in requests for each in request.chat.messages)
        thinking = ""
        if most := self.asker.teacher.most_tokens_if_it_thinks:
            thinking = (
                f" It is asked not to think. If it does all the same, it may write up to {len(requests) * most:,} "
                "tokens."
            )
        return (
            f"{self.material} take about {counted(len(requests), 'request')}, in which the teacher reads about "
            f"{round(read / BYTES_A_TOKEN, -2):,.0f} tokens and writes about "
            f"{len(requests) * TOKENS_A_REPLY:,}.{thinking} Poor replies are asked for again, which can take up to "
            f"{ROUNDS} times as much."
        )

    def run(self) -> tuple[list[Fact], list[Fact]]:
        """The rows to train on, and those to hold out."""
        facts = self.material.facts + self._facts_in_passages()
        rewordings, strays = [Rewording(fact, self.wordings) for fact in facts], self._off_topic_tasks()
        self.asker.fulfil(rewordings, "wordings")
        self.asker.fulfil(strays, OFF_TOPIC, is_needed=False)
        _name_those_without("wording", [task.fact.source for task in rewordings if not (task.kept or task.has_a_gap)])
        if strays and not any(task.kept for task in strays):
            warn("The teacher wrote no off-topic question, so the model will not learn to decline.")

        groups = [_wordings_of(task.fact, task) for task in rewordings]
        system = Counter(fact.system for fact in facts).most_common(1)[0][0]
        declined = Fact("", self.decline or PROMPTS[self.language]["decline"], OFF_TOPIC, system)
        groups += [_wordings_of(declined, task) for task in strays]
        if self.greeting != "":
            reply = self.greeting or PROMPTS[self.language]["greeting"]
            asked = {plain(fact.question) for fact in facts}
            greetings = (each for each in PROMPTS[self.language]["greetings"] if plain(each) not in asked)
            facts = facts + [Fact(each, reply, GREETING, system) for each in greetings]
        return self._split(facts, groups)

    def _facts_in_passages(self) -> list[Fact]:
        tasks = [Questioning(each) for each in self.material.passages]
        self.asker.fulfil(tasks, "questions about the passages")
        _name_those_without("question", [task.passage.source for task in tasks if not (task.facts or task.has_a_gap)])
        return [fact for task in tasks for fact in task.facts]

    def _off_topic_tasks(self) -> list[OffTopic]:
        language, covered = self.language, terms_of(" ".join(self.material.texts))
        return [OffTopic(topic, language, covered) for topic in PROMPTS[language]["topics"] if self.decline != ""]

    def _split(self, facts: list[Fact], groups: list[list[Fact]]) -> tuple[list[Fact], list[Fact]]:
        """Every fact is trained on. Of each group of wordings, one is held out."""
        answers = defaultdict[str, set[str]](set)
        for row in (row for group in groups for row in group):
            answers[plain(row.question)].add(row.answer)
        training, held_out, seen = list(facts), list[Fact](), {plain(fact.question) for fact in facts}
        for group in groups:
            kept = []
            for row in group:
                if len(answers[key := plain(row.question)]) > 1:
                    self.asker.dropped["that fit two answers"] += 1
                elif key in seen:
                    self.asker.dropped["duplicates"] += 1
                else:
                    seen.add(key)
                    kept.append(row)
            # From the middle, since a teacher's first wording is its most obvious, and its last the most far-fetched.
            held_out += [kept.pop(len(kept) // 3)] if len(kept) >= FEWEST_TO_HOLD_OUT else []
            training += kept
        return training, held_out


def _wordings_of(fact: Fact, task: Task) -> list[Fact]:
    return [replace(fact, question=question, is_teachers=True) for question in task.kept]


def _name_those_without(what: str, sources: Iterable[str]) -> None:
    if names := list(dict.fromkeys(sources)):
        more = f" and {len(names) - 10:,} more" if names[10:] else ""
        warn(f"The teacher wrote no usable {what} for {'; '.join(names[:10])}{more}. A larger one would do better.")
