"""HotpotQA (Yang et al., EMNLP 2018) in the official, Hugging Face, FlashRAG and IRCoT layouts, or
as a plain table of question, answer and context."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.datasets.contexts import Paragraph, read_context, read_gold_titles, unpacked
from labkit.datasets.records import first_field, read_records
from labkit.errors import InputError, InputWarning
from labkit.files import value_digest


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
_QUESTION_KEYS = ("question", "question_text", "questions", "query")
_ANSWER_KEYS = ("answer", "answers", "golden_answers", "answers_objects")
_CONTEXT_KEYS = ("context", "contexts", "passages", "passage")


def read_hotpotqa(path: str | os.PathLike[str]) -> list[Question]:
    """Every question in a file. Raises InputError, with the cause and place, for a bad one."""
    questions = list(stream_hotpotqa(Path(path).expanduser()))
    if warning := missing_gold_warning(questions):
        warnings.warn(f"{path}: {warning}", InputWarning, stacklevel=2)
    return questions


def missing_gold_warning(questions: Sequence[Question]) -> str | None:
    lacking = sum(question.lacks_gold for question in questions)
    if not lacking:
        return None
    return (
        f"{lacking} of {len(questions)} questions lack a gold paragraph or have an empty context, "
        "as in HotpotQA's fullwiki files, so scores will be low. Distractor files have them all."
    )


def stream_hotpotqa(path: Path) -> Iterator[Question]:
    for place, fields in read_records(path, (*_QUESTION_KEYS, *_ANSWER_KEYS, *_CONTEXT_KEYS)):
        if isinstance(fields.get("metadata"), Mapping):
            fields = {**fields["metadata"], **fields}
        yield _question(fields, place)


def _question(fields: Mapping[str, Any], place: str) -> Question:
    text = first_field(fields, *_QUESTION_KEYS)
    if not isinstance(text, str) or not text.strip():
        raise InputError(f"{place}: it has no 'question'. Its keys are: {', '.join(fields)}.")
    answer = _answer(fields)
    if not answer:
        raise InputError(
            f"{place}: it has no 'answer'. HotpotQA's test files have none, so they cannot be "
            "scored; use a train or dev file."
        )
    given = first_field(fields, *_CONTEXT_KEYS)
    if given is None:
        raise InputError(f"{place}: it has no 'context', so there is nothing to retrieve from.")
    try:
        context = read_context(given, str(fields.get("title") or ""))
        gold_titles = read_gold_titles(fields.get("supporting_facts"), given)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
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
    answer = first_field(fields, *_ANSWER_KEYS)
    if fields.get("answer") is None:  # the others hold lists, which a CSV cell holds as text
        with contextlib.suppress(InputError):
            answer = unpacked(answer, "answers")
    while answer and isinstance(answer, list | Mapping):
        answer = answer[0] if isinstance(answer, list) else first_field(answer, "spans", "text")
    if isinstance(answer, bool):
        return "yes" if answer else "no"
    return str(answer).strip() if isinstance(answer, str | int | float) else ""
