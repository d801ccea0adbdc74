"""What is retrieved: the pooled contexts of the questions, or passages of the user's own."""

import dataclasses
from collections.abc import Iterable

from labkit.datasets.contexts import Paragraph
from labkit.datasets.hotpotqa import Question


@dataclasses.dataclass(frozen=True)
class Passage:
    title: str
    body: str

    @property
    def text(self) -> str:
        return f"{self.title}: {self.body}" if self.title else self.body


def pool_passages(questions: Iterable[Question], unit: str) -> list[Passage]:
    return as_passages((p for question in questions for p in question.context), unit)


def as_passages(paragraphs: Iterable[Paragraph], unit: str) -> list[Passage]:
    """The distinct sentences or paragraphs."""
    passages: dict[Passage, None] = {}
    for paragraph in paragraphs:
        whole = [" ".join(paragraph.sentences)]
        for body in paragraph.sentences if unit == "sentences" else filter(None, whole):
            passages[Passage(paragraph.title, body)] = None
    return list(passages)
