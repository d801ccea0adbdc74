"""The pieces of a report other than charts. All text given to them is shown as text."""

import base64
import dataclasses
import mimetypes
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any, ClassVar, Protocol

import pandas as pd

from labkit.reports.text import MISSING

_LONGEST_NUMBER = 28  # This many characters hold a number and its spread.
_ROOMY_COLUMNS = 6

Bundle = dict[str, Any]  # Each MIME type has its content.
#: A chart's data has a type of its own, since plotly's would make JupyterLab drop the caption.
FIGURE_TYPE = "application/vnd.labkit.figure+json"


class Block(Protocol):
    def bundle(self) -> Bundle: ...


def safe_html(value: object) -> str:
    # Jupyter would typeset the text between two dollar signs.
    return escape(str(value)).replace("$", "<span>$</span>")


def safe_markdown(value: object) -> str:
    # An underscore inside a word is no emphasis, and reads better unescaped.
    return re.sub(r"[\\`*\[\]<>|$#&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", str(value))


def fenced(text: str) -> str:
    """Return a Markdown code block that no run of backticks in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _bundle(markup: str, plain: str, markdown: str | None = None) -> Bundle:
    markdown = safe_markdown(plain) if markdown is None else markdown
    return {"text/html": markup, "text/markdown": markdown, "text/plain": plain}


@dataclasses.dataclass(frozen=True)
class Text:
    text: str

    def bundle(self) -> Bundle:
        parts = self.text.strip().split("\n\n")
        return _bundle("".join(f"<p>{safe_html(part)}</p>" for part in parts), self.text)


@dataclasses.dataclass(frozen=True)
class Alert:
    text: str

    def bundle(self) -> Bundle:
        style = "border-left:4px solid #D55E00;padding:.4em .9em;background:rgba(213,94,0,.08)"
        markup = f'<p class="alert" style="{style}">{safe_html(self.text)}</p>'
        return _bundle(markup, self.text, f"> {safe_markdown(self.text)}")


@dataclasses.dataclass(frozen=True)
class Answer:
    """The answer at the top of a report. The first sentence of each of `sentences` is bold."""

    OPENING: ClassVar[str] = '<div class="answer"'

    sentences: Sequence[str]
    details: Sequence[str] = ()
    small_print: Sequence[str] = ()

    def bundle(self) -> Bundle:
        style = "border-left:4px solid #0072B2;padding:.3em .9em;background:rgba(0,114,178,.07)"
        split = [(a + dot.strip(), b) for a, dot, b in (s.partition(". ") for s in self.sentences)]
        small = " ".join(self.small_print)
        markup = [f"<p><strong>{safe_html(a)}</strong> {safe_html(b)}</p>" for a, b in split]
        markup += [f"<p>{safe_html(detail)}</p>" for detail in self.details]
        markup += [f'<p style="font-size:.875em">{safe_html(small)}</p>'] if small else []
        markdown = [f"**{safe_markdown(a)}** {safe_markdown(b)}".strip() for a, b in split]
        rest = list(filter(None, [*self.details, small]))
        return _bundle(
            f'{self.OPENING} style="{style}">{"".join(markup)}</div>',
            "\n".join([*self.sentences, *rest]),
            "\n\n".join([*markdown, *map(safe_markdown, rest)]),
        )


@dataclasses.dataclass(frozen=True)
class Bullets:
    points: Sequence[str]

    def bundle(self) -> Bundle:
        markup = "".join(f"<li>{safe_html(point)}</li>" for point in self.points)
        return _bundle(f"<ul>{markup}</ul>", "\n".join(f"- {point}" for point in self.points))


@dataclasses.dataclass(frozen=True)
class Code:
    text: str

    def bundle(self) -> Bundle:
        return _bundle(f"<pre>{escape(self.text)}</pre>", self.text, fenced(self.text))


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Cells are shown as they are, so format numbers first, with `labkit.reports.text`."""

    frame: pd.DataFrame
    caption: str = ""
    folded: bool = False  # A folded table is hidden behind its caption.
    colours: Sequence[str | None] = ()  # Each row may start with a swatch.

    def bundle(self) -> Bundle:
        frame = self.frame.astype(object).where(self.frame.notna(), MISSING)
        kinds = [_kind(frame.iloc[:, index]) for index in range(frame.shape[1])]
        head = _row("th", map(safe_html, frame.columns), kinds)
        rows = [[_breakable(value) for value in row] for row in frame.itertuples(index=False)]
        for row, colour in zip(rows, self.colours, strict=False):
            row[0] = f'<span style="color:{colour or "transparent"}">●</span>&nbsp;{row[0]}'
        body = "".join(_row("td", row, kinds) for row in rows)
        width = " wide" if frame.shape[1] > _ROOMY_COLUMNS else ""
        table = f"<table><thead>{head}</thead><tbody>{body}</tbody></table>"
        table = f'<div class="table{width}">{table}</div>'
        caption = safe_html(self.caption)
        if self.folded:
            markup = f"<details><summary>{caption}</summary>{table}</details>"
        else:
            markup = f'{table}<p class="caption">{caption}</p>' if caption else table
        lines = [
            "| " + " | ".join(" ".join(safe_markdown(cell).split()) for cell in row) + " |"
            for row in (frame.columns, ["---"] * frame.shape[1], *frame.itertuples(index=False))
        ]
        return _bundle(
            markup,
            frame.to_string(index=False, max_rows=40, max_colwidth=40),
            "\n".join([*lines, "", safe_markdown(self.caption)]).strip(),
        )


def _breakable(value: object) -> str:
    """Let a long list without spaces wrap, or it would push other columns out of view."""
    markup = safe_html(value)
    return markup.replace(",", ",<wbr>") if len(str(value)) > _LONGEST_NUMBER else markup


def _kind(column: "pd.Series[Any]") -> str:
    numeric = all(
        len(text) <= _LONGEST_NUMBER and set(text) <= set("0123456789.,+-−–±%[]()/ ofe")
        for text in map(str, column)
    )
    return "text-align:right;white-space:nowrap" if numeric else "text-align:left"


def _row(tag: str, cells: Any, styles: Sequence[str]) -> str:
    if tag == "th":
        styles = [style.partition(";")[0] for style in styles]
    pairs = zip(cells, styles, strict=True)
    return (
        "<tr>"
        + "".join(f'<{tag} style="{style}">{cell}</{tag}>' for cell, style in pairs)
        + "</tr>"
    )


@dataclasses.dataclass(frozen=True)
class Media:
    """A picture or clip that a run wrote, embedded so that the report can travel."""

    path: Path
    caption: str
    width: int = 420

    def bundle(self) -> Bundle:
        if not self.path.is_file():
            return Text(f"{self.path.name} is missing from the run's folder.").bundle()
        kind = mimetypes.guess_type(self.path)[0] or ""
        source = f"data:{kind};base64,{base64.b64encode(self.path.read_bytes()).decode()}"
        attributes = f'src="{source}" style="width:{self.width}px;max-width:100%"'
        if kind.startswith("video"):
            element = f"<video {attributes} controls loop muted playsinline></video>"
        else:
            element = f'<img {attributes} alt="{escape(self.caption)}">'
        caption = f'<figcaption class="caption">{safe_html(self.caption)}</figcaption>'
        markdown = f"{safe_markdown(self.caption)} It is in [report.html](report.html)."
        return _bundle(f'<figure class="media">{element}{caption}</figure>', self.caption, markdown)
