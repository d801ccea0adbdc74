"""Writing an executed notebook as report.md, with its pictures as PNG files beside it."""

import base64
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote

import nbformat
from nbconvert.filters.ansi import strip_ansi

from labkit.files import safe_name
from labkit.reports.blocks import FIGURE_TYPE, fenced, safe_markdown
from labkit.reports.command import changed_settings, command
from labkit.reports.generated import write_generated


def write_markdown(
    folder: Path,
    card: Mapping[str, Any],
    cells: list[nbformat.NotebookNode],
    text_of: Callable[[nbformat.NotebookNode], str],
) -> None:
    """Write the text and the outputs, without the code. `text_of` gives a text cell's Markdown."""
    parts, pictures = [], set[str]()
    for cell in cells:
        if cell.cell_type == "markdown":
            parts.append(text_of(cell))
        parts += [_output(output, folder, pictures) for output in cell.get("outputs", [])]
    text = "\n\n".join(filter(None, [*parts, *_record(card)]))
    write_generated(folder / "report.md", text + "\n")


def _record(card: Mapping[str, Any]) -> Iterator[str]:
    yield "## For the journal"
    scale = f" at the {card['scale']} scale" if card["scale"] else ""
    yield safe_markdown(
        f"This is {card['study']}{scale}, with {card['done']} of {card['planned']} runs done on "
        f"{card['updated']}."
    )
    yield fenced(command(card))
    if changed := changed_settings(card["parameters"]):
        yield "These settings were changed from the study's own:"
        yield "\n".join(f"- {safe_markdown(f'{n} = {value}')}" for n, value in changed.items())
    else:
        yield "No setting was changed for all arms."


def _output(output: nbformat.NotebookNode, folder: Path, pictures: set[str]) -> str:
    data = output.get("data", {})
    if "image/png" in data:
        figure = data.get(FIGURE_TYPE)
        name = stem = safe_name(figure["layout"]["meta"]["name"]) if figure else "picture"
        if name in pictures or not figure:
            stem = f"{name}-{len(pictures) + 1}"
        pictures.add(stem)
        write_generated(folder / f"figures/{stem}.png", base64.b64decode(data["image/png"]))
        caption = safe_markdown(data["text/plain"]) if figure else ""
        return f"![{safe_markdown(name)}](figures/{quote(stem)}.png)\n\n{caption}".strip()
    if "text/markdown" in data:
        return data["text/markdown"]
    if any(re.match("image/|video/|application/vnd.plotly", kind) for kind in data):
        return "There is a figure here, which [report.html](report.html) shows."
    text = data.get("text/plain") or output.get("text") or "\n".join(output.get("traceback", []))
    return fenced(strip_ansi(text).rstrip()) if text else ""
