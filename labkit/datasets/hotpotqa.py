"""HotpotQA (Yang et al., EMNLP 2018) in the official, Hugging Face, FlashRAG and IRCoT layouts."""

import dataclasses
import html
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from labkit.datasets.records import first_field, read_records
from labkit.errors import InputError
from labkit.files import value_digest


@dataclasses.dataclass(frozen=True)
class Paragraph:
    title: str
    sentences: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class Question:
    id: str
    question: str
    answer: str
    context: tuple[Paragraph, ...]
    gold_titles: frozenset[str] = frozenset()
    split: str | None = None  # "train" or "dev", where the file says

    @property
    def lacks_gold(self) -> bool:
        """Whether its context is empty, or misses a paragraph that the answer rests on."""
        return not self.context or not self.gold_titles <= {p.title for p in self.context}


_SPLITS = {"train": "train", "dev": "dev", "validation": "dev", "val": "dev", "test": "dev"}


def read_hotpotqa(path: str | os.PathLike[str]) -> list[Question]:
    """Every question in a file. Raises InputError, with the cause and place, for a bad one."""
    return list(stream_hotpotqa(Path(path).expanduser()))


def stream_hotpotqa(path: Path) -> Iterator[Question]:
    for place, fields in read_records(path):
        if isinstance(fields.get("metadata"), Mapping):
            fields = {**fields["metadata"], **fields}
        yield _question(fields, place)


def _question(fields: Mapping[str, Any], place: str) -> Question:
    text = first_field(fields, "question", "question_text")
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{place}: it has no 'question'. Its keys are: {', '.join(fields)}.")
    answer = _answer(fields)
    if not answer:
        raise InputError(
            f"{place}: it has no 'answer'. HotpotQA's test files have none, so they cannot be "
            "scored; use a train or dev file."
        )
    if first_field(fields, "context", "contexts") is None:
        raise InputError(f"{place}: it has no 'context', so there is nothing to retrieve from.")
    try:
        context, gold_titles = _context(fields)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            f"{place}: 'context' should be a list of [title, sentences], "
            "and 'supporting_facts' a list of [title, sentence number]."
        ) from None
    identifier = first_field(fields, "_id", "id", "question_id")
    return Question(
        id=value_digest(text.strip())[:24] if identifier is None else str(identifier),
        question=text.strip(),
        answer=answer,
        context=context,
        gold_titles=gold_titles,
        split=_SPLITS.get(str(fields.get("split")).strip().lower()),
    )


def _answer(fields: Mapping[str, Any]) -> str:
    answer = first_field(fields, "answer", "golden_answers", "answers_objects")
    while answer and isinstance(answer, list | Mapping):
        answer = answer[0] if isinstance(answer, list) else answer.get("spans")
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    return str(answer).strip() if isinstance(answer, str | int | float) else ""


def _context(fields: Mapping[str, Any]) -> tuple[tuple[Paragraph, ...], frozenset[str]]:
    context, facts = fields.get("context"), fields.get("supporting_facts") or []
    if context is None:  # IRCoT
        context = [(entry["title"], entry["paragraph_text"]) for entry in fields["contexts"]]
        facts = [(entry["title"], 0) for entry in fields["contexts"] if entry.get("is_supporting")]
    if isinstance(context, Mapping):  # Hugging Face and FlashRAG hold columns
        context = list(zip(context["title"], context["sentences"], strict=True))
    if not all(isinstance(entry, list | tuple) for entry in context):
        raise TypeError
    gold = facts["title"] if isinstance(facts, Mapping) else [title for title, _ in facts]
    paragraphs = tuple(Paragraph(_title(title), _sentences(body)) for title, body in context)
    return paragraphs, frozenset(map(_title, gold))


def _title(title: str) -> str:
    return html.unescape(title.strip())  # the official files have &amp; in titles


def _sentences(body: str | list[str]) -> tuple[str, ...]:
    # Where a paragraph was joined from its sentences, two spaces are left at each seam.
    sentences = body.split("  ") if isinstance(body, str) else body
    return tuple(stripped for sentence in sentences if (stripped := sentence.strip()))
