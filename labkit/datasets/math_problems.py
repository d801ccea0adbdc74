"""Math problems in MetaMathQA's layout or GSM8K's, or as a table of questions and answers."""

import dataclasses
import random
import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from labkit.datasets.records import first_field, read_records
from labkit.errors import InputError

_QUESTION_KEYS = ("query", "question", "problem")
_ANSWER_KEYS = ("answer", "response")
_THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
_NUMBER = re.compile(r"[+-]?[0-9]*\.?[0-9]+(e[+-]?[0-9]{1,3})?")
_DECIMAL_COMMA = re.compile(r"-?[0-9.]+,[0-9]{1,2}")
_GOODS = ("apples", "stamps", "marbles", "pencils", "tickets", "shells", "buttons", "cards")


@dataclasses.dataclass(frozen=True, slots=True)
class MathProblem:
    question: str
    answer: str
    original: str  # the question that this one rephrases, or else itself

    def is_solved_by(self, answer: str) -> bool:
        return _comparable(answer) == _comparable(self.answer)


def stream_math_problems(path: Path) -> Iterator[MathProblem]:
    for place, record in read_records(path, (*_QUESTION_KEYS, *_ANSWER_KEYS)):
        question, solution = (first_field(record, *keys) for keys in (_QUESTION_KEYS, _ANSWER_KEYS))
        if not isinstance(question, str) or not question.strip():
            raise InputError(
                f"{place}: it has no text in 'query' or 'question'. Keys: {', '.join(record)}."
            )
        answer = _final_answer(solution, is_worked=record.get("answer") is None)
        if answer.lower() in ("", "nan", "n/a"):
            raise InputError(
                f"{place}: it has no final answer. Give a one-line 'answer', or a 'response' that "
                "ends with 'The answer is: ...' or '#### ...'."
            )
        if answer == str(solution) and _DECIMAL_COMMA.fullmatch(answer):
            raise InputError(
                f"{place}: the answer {answer} may have a decimal comma. Write a number with a "
                "point, or put a space after the comma of a list."
            )
        original = str(record.get("original_question") or question)
        yield MathProblem(question.strip(), answer, original.strip())


def generated_problem(generator: random.Random) -> MathProblem:
    boxes, each, goods = (
        generator.randint(2, 12),
        generator.randint(3, 25),
        generator.choice(_GOODS),
    )
    sold = generator.randint(1, boxes * each - 1)
    question = f"A shop has {boxes} boxes of {each} {goods} and sells {sold}. How many are left?"
    return MathProblem(question, str(boxes * each - sold), f"{boxes} x {each} - {sold}")


def _final_answer(solution: object, is_worked: bool) -> str:
    if isinstance(solution, bool) or not isinstance(solution, str | int | float):
        return ""
    text = str(solution).strip()
    for marker in ("The answer is:", "####"):
        if marker in text:
            return text.rpartition(marker)[2].strip()
    return "" if is_worked or "\n" in text else text


def _comparable(answer: str) -> str | Decimal:
    """A plain number counts by its value, however a spreadsheet has spelt it."""
    answer = answer.strip().lower()
    if _THOUSANDS.fullmatch(answer):  # GSM8K writes some labels so
        answer = answer.replace(",", "")
    answer = "".join(answer.split())
    # Only the digits' width: NFKC would also turn 2² into 22.
    digits = "".join(str(unicodedata.decimal(symbol, symbol)) for symbol in answer)
    return Decimal(digits) if _NUMBER.fullmatch(digits) else answer
