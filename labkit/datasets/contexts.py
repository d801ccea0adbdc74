"""A question's context as titled paragraphs of sentences, from any of the forms that it takes."""

import ast
import dataclasses
import html
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from labkit.datasets.records import first_field
from labkit.errors import InputError

_STRUCTURE = re.compile(r"""\s*(\[\s*(["'{\]]|\[\s*["']|\(\s*["'])|\{\s*["'])""")
# Not after an initial or a short title, as in "J. Smith" and "St. Paul".
_SENTENCE_END = re.compile(
    r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+(?![a-z])|(?<=[。！？])|\n"
)


@dataclasses.dataclass(frozen=True)
class Paragraph:
    title: str  # empty where the source has none
    sentences: tuple[str, ...]


def read_context(context: Any, title: str = "") -> tuple[Paragraph, ...]:
    """From plain text, under `title`; columns of titles and sentences; titles mapped to texts; or
    a list of texts, of [title, sentences], or of objects with a title and a text."""
    context = unpacked(context, "context")
    try:
        return tuple(_paragraphs(context, title))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            "'context' should be text, a list of texts, or a list of [title, sentences]."
        ) from None


def read_gold_titles(facts: Any, context: Any) -> frozenset[str]:
    """From the supporting facts, or else from the paragraphs that IRCoT marks as supporting."""
    facts = unpacked(facts, "supporting_facts")
    try:
        if facts:
            titles = facts["title"] if isinstance(facts, Mapping) else [t for t, _ in facts]
        else:
            entries = unpacked(context, "context")
            objects = (
                [e for e in entries if isinstance(e, Mapping)] if type(entries) is list else []
            )
            titles = [entry["title"] for entry in objects if entry.get("is_supporting")]
        return frozenset(map(_title, titles))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise InputError(
            "'supporting_facts' should be a list of [title, sentence number]."
        ) from None


def unpacked(value: Any, name: str) -> Any:
    """A list or object that a table's cell holds as JSON, or as pandas writes it."""
    if not isinstance(value, str) or not _STRUCTURE.match(value):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        return ast.literal_eval(_WithoutArrays().visit(ast.parse(value.strip(), mode="eval")))
    except (ValueError, SyntaxError, TypeError, IndexError, RecursionError, MemoryError):
        raise InputError(
            f"'{name}' starts like a list, but is cut off or broken. Spreadsheets cut a cell at "
            "32,767 characters."
        ) from None


class _WithoutArrays(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> Any:
        return self.visit(node.args[0]) if getattr(node.func, "id", "") == "array" else node


def _paragraphs(context: Any, title: str) -> Iterator[Paragraph]:
    if isinstance(context, str):
        context = [part for part in re.split(r"\n\s*\n", context) if part.strip()]
    elif isinstance(context, Mapping) and "title" not in context:
        context = list(context.items())
    elif isinstance(context, Mapping) and isinstance(context["title"], str):
        context = [context]
    elif isinstance(context, Mapping):  # Hugging Face and FlashRAG hold columns
        bodies = first_field(context, "sentences", "content")
        context = list(zip(context["title"], bodies, strict=True))
    for entry in context:
        if isinstance(entry, str):
            entry = (title, entry)
        elif isinstance(entry, Mapping) and "paragraph_text" in entry:
            # IRCoT joined the sentences, which left two spaces at each seam.
            entry = (entry["title"], entry["paragraph_text"].split("  "))
        elif isinstance(entry, Mapping):
            entry = (
                entry.get("title") or title,
                first_field(entry, "sentences", "text", "content"),
            )
        own_title, body = entry
        yield Paragraph(_title(own_title), _sentences(body))


def _title(title: str) -> str:
    return html.unescape(title.strip())  # the official files have &amp; in titles


def _sentences(body: str | list[str]) -> tuple[str, ...]:
    sentences = _SENTENCE_END.split(body) if isinstance(body, str) else body
    return tuple(stripped for sentence in sentences if (stripped := sentence.strip()))
