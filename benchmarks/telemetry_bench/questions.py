"""Questions whose answers are known, some of which a small model gets wrong."""

import random
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

SUMS = 100
# Each example is a question, a bare answer and a sentence. They set the form, and fill a page that the cache keeps.
EXAMPLES = (
    ("Which planet is closest to the Sun?", "Mercury", "The planet that is closest to the Sun is Mercury."),
    ("What is 20 + 30?", "50", "The result of this calculation is 50."),
    ("Who painted the Mona Lisa?", "Leonardo da Vinci", "The Mona Lisa was painted by Leonardo da Vinci."),
)
FORMS = ("bare", "sentence")


@dataclass(frozen=True)
class Question:
    kind: str
    text: str
    answers: tuple[str, ...]

    def chat(self, form: str) -> list[dict[str, str]]:
        turns = [turn for text, *answers in EXAMPLES for turn in (text, answers[FORMS.index(form)])]
        roles = ("user", "assistant")
        return [{"role": roles[index % 2], "content": turn} for index, turn in enumerate([*turns, self.text])]

    def is_answered_by(self, reply: str) -> bool:
        plain = unicodedata.normalize("NFKD", reply).encode("ascii", "ignore").decode().replace(",", "")
        if self.answers[0].isdigit():  # a sentence may repeat the question's own numbers
            numbers = re.findall(r"\d+", plain)
            return bool(numbers) and numbers[-1] in self.answers
        return any(re.search(rf"\b{re.escape(answer)}", plain, re.IGNORECASE) for answer in self.answers)


def halves() -> tuple[list[Question], list[Question]]:
    """One to choose a formula on and one to judge it on. Each has half of every kind."""
    chance = random.Random(0)
    questions = [*_facts(), *_sums(chance)]
    chance.shuffle(questions)
    questions.sort(key=lambda question: question.kind)
    return questions[::2], questions[1::2]


def _facts() -> Iterator[Question]:
    for kind, table in tomllib.loads(Path(__file__).with_name("facts.toml").read_text()).items():
        for fact in table["facts"].split(";"):
            subject, answers = fact.strip().split("=")
            yield Question(kind, table["question"].format(subject), tuple(answers.split("/")))


def _sums(chance: random.Random) -> list[Question]:
    questions: dict[str, Question] = {}
    while len(questions) < SUMS:
        a, b = (chance.randrange(2, 10 ** chance.randint(1, 3)) for _ in range(2))
        sign, result = chance.choice([("+", a + b), ("times", a * b)])
        text = f"What is {a} {sign} {b}?"
        questions[text] = Question("arithmetic", text, (str(result),))
    return list(questions.values())
