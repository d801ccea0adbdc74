"""Writing an executed notebook as report.ipynb, report.md and one HTML file that opens offline."""

import base64
import functools
import html
import json
import mimetypes
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import nbformat
from mistune import HTMLRenderer
from nbconvert.filters.ansi import strip_ansi
from nbconvert.filters.markdown_mistune import IPythonRenderer, MarkdownWithMath
from plotly.offline import get_plotlyjs

from labkit.files import safe_name
from labkit.reports.blocks import FIGURE_TYPE, Answer, safe_markdown
from labkit.reports.folder import files_of, read_card, templates, update_card
from labkit.reports.generated import index_path, write_generated
from labkit.reports.journal import write_markdown
from labkit.reports.opening import answer_block
from labkit.reports.results import Results

_PLOTLY = "application/vnd.plotly.v1+json"
_CONTENTS, _FILES = "report-contents", "report-files"  # These tag the cells that are added.
_MEDIA_SOURCE = re.compile(r"""(<(?:img|video|audio|source)\b[^>]*?\ssrc=(["']))(?!data:)(.*?)\2""")


def write_report(
    results: Results, notebook: nbformat.NotebookNode, error: str | None, home: Path = Path()
) -> None:
    """Write the files. `home` is the notebook's folder, where its text cells' pictures lie.

    nbconvert's own page is not used, because it loads scripts from the network and can't fold code.
    """
    folder, pages = results.info.folder, ["report.ipynb", "report.md"]
    card = read_card(results) | {"pages": pages, "notebook_error": error}
    answer = answer_block(card).bundle()
    index = Path(os.path.relpath(index_path(results.info.out), folder)).as_posix()
    _add_front_matter(notebook, answer, ["report.html", *files_of(card)], index)
    write_generated(folder / "report.ipynb", nbformat.writes(notebook) + "\n")
    environment = templates()
    environment.filters |= {"text_cell": functools.partial(_text_cell, home), "output": _output}
    environment.tests["answer"] = _is_answer
    page = environment.get_template("report.html").render(
        card=card,
        cells=notebook.cells,
        answer=answer["text/html"],
        index=index,
        error=error,
        plotly=get_plotlyjs(),
    )
    write_generated(folder / "report.html", page)
    # A Markdown viewer names headings in a way of its own, and most make their own contents.
    cells = [cell for cell in notebook.cells if _CONTENTS not in cell.metadata.get("tags", ())]
    write_markdown(folder, card, cells, functools.partial(_portable_text, home))
    update_card(results, rendered_digest=card["runs_digest"], notebook_error=error, pages=pages)


def _is_answer(output: nbformat.NotebookNode) -> bool:
    return output.get("data", {}).get("text/html", "").startswith(Answer.OPENING)


def _add_front_matter(
    notebook: nbformat.NotebookNode, answer: Mapping[str, Any], files: list[str], index: str
) -> None:
    """Complete the answer, fold the code above it, and follow it with the contents and files."""
    cells = [c for c in notebook.cells if not {_CONTENTS, _FILES} & {*c.metadata.get("tags", ())}]
    place = len(cells)
    for number, cell in enumerate(cells):
        if shown := next(filter(_is_answer, cell.get("outputs", [])), None):
            shown.data, place = nbformat.from_dict(answer), number + 1
            for earlier in (c for c in cells[:place] if c.cell_type == "code"):
                earlier.metadata.setdefault("jupyter", {})["source_hidden"] = True
            break
    texts = (cell.source for cell in cells[place:] if cell.cell_type == "markdown")
    prose = re.sub(r"(?ms)^```.*?^```", "", "\n".join(texts))
    contents = [
        f"[{safe_markdown(heading)}](#{quote(heading.replace(' ', '-'), safe='?,:')})"
        for heading in re.findall(r"(?m)^## +(.*\S)", prose)
    ]
    links = [*(f"[{name}]({name})" for name in files), f"[all reports]({quote(index)})"]
    added = [
        nbformat.v4.new_markdown_cell(
            f"**{title}:** {' · '.join(items)}", id=tag, metadata={"tags": [tag]}
        )
        for tag, title, items in ((_CONTENTS, "Contents", contents), (_FILES, "Files", links))
        if items
    ]
    notebook.cells = [*cells[:place], *added, *cells[place:]]


def _portable_text(home: Path, cell: nbformat.NotebookNode) -> str:
    """Return a text cell as it is, or as HTML with its pictures inside if it has any."""
    return _text_cell(home, cell) if re.search(r"!\[|<img", cell.source) else cell.source


class _Renderer(IPythonRenderer):
    # nbconvert raises for a missing attachment and passes over one in HTML, so `_embed` does both.
    image = HTMLRenderer.image


def _markdown(text: str) -> str:
    return MarkdownWithMath(renderer=_Renderer(escape=False)).render(text)


def _text_cell(home: Path, cell: nbformat.NotebookNode) -> str:
    return _embed(_markdown(cell.source), home, cell.get("attachments", {}))


def _output(output: nbformat.NotebookNode) -> str:
    """Return a cell's output as HTML, in the richest of its forms that works offline."""
    data = output.get("data", {})
    if FIGURE_TYPE in data:
        stem = html.escape(quote(safe_name(data[FIGURE_TYPE]["layout"]["meta"]["name"])))
        links = (f'<a href="figures/{stem}.{k}">{k.upper()}</a>' for k in ("pdf", "csv"))
        return f'{data["text/html"]}<p class="meta files">{" · ".join(links)}</p>'
    if "text/html" in data:
        return _embed(data["text/html"], Path(), {})
    if _PLOTLY in data:
        figure = json.dumps(data[_PLOTLY]).replace("<", "\\u003c")
        place = "document.currentScript.previousElementSibling"
        return f"<div></div><script>Plotly.newPlot({place}, {figure})</script>"
    if "text/markdown" in data:
        return _embed(_markdown(data["text/markdown"]), Path(), {})
    if "image/svg+xml" in data:
        return data["image/svg+xml"]
    if kind := next((kind for kind in data if kind.startswith("image/")), None):
        width = output.get("metadata", {}).get(kind, {}).get("width")
        size = f' width="{html.escape(str(width))}"' if width else ""
        return f'<img alt=""{size} src="{_data_url(kind, data[kind])}">'
    if "application/pdf" in data:
        address = _data_url("application/pdf", data["application/pdf"])
        return f'<p><a download="output.pdf" href="{address}">Download the PDF.</a></p>'
    if "application/json" in data:
        text = json.dumps(data["application/json"], indent=1, ensure_ascii=False)
    else:
        traceback = "\n".join(output.get("traceback", []))
        text = data.get("text/latex") or data.get("text/plain") or output.get("text") or traceback
    return f"<pre>{html.escape(strip_ansi(text))}</pre>"


def _embed(markup: str, folder: Path, attachments: Mapping[str, Mapping[str, Any]]) -> str:
    """Put attachments and local pictures, films and sounds into the markup itself."""

    def embedded(tag: re.Match[str]) -> str:
        source = unquote(html.unescape(tag[3]))
        kind = mimetypes.guess_type(source)[0] or ""
        if source.startswith("attachment:"):
            forms = attachments.get(source.removeprefix("attachment:"), {})
        elif kind.startswith(("image/", "video/", "audio/")) and os.path.isfile(folder / source):
            forms = {kind: base64.b64encode((folder / source).read_bytes()).decode()}
        else:
            forms = {}
        return tag[1] + _data_url(*next(iter(forms.items()))) + tag[2] if forms else tag[0]

    return _MEDIA_SOURCE.sub(embedded, markup)


def _data_url(kind: str, encoded: str) -> str:
    return html.escape(f"data:{kind};base64,{''.join(encoded.split())}")
