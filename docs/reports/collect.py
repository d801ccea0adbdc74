"""`make gallery`: copy finished reports here, and write the page of their questions and answers.

A study that has no report in ./results keeps the copy that it has, and so does one whose copy is at
a larger scale.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nbformat

from labkit import Study
from labkit.files import read_json
from labkit.reports.blocks import FIGURE_TYPE, safe_markdown
from labkit.reports.chart import figures_in, save_figure
from labkit.reports.folder import CARD
from labkit.reports.opening import answer_block
from labkit.reports.text import listed
from labkit.studies.catalog import study_names

HERE = Path(__file__).parent
SCALES = ("quick", "colab", "full")
# These labs' larger scales read data sets, whose text must not be published.
QUICK_ONLY = ("rag", "rv_filter")
TABLE_HEAD = "| Question | Answer | Scale |\n|---|---|---|\n"
INTRODUCTION = """# Questions and answers

Each question links to its study's executed notebook, and each answer is the one that the notebook
computed. `make gallery` writes this page. At the `quick` scale the RAG lab uses fictional
questions, and the filtering lab tiny random models. Their pages in the manual have results on real
ones.
"""


def finished_reports() -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield the whole, current reports of the shipped studies, or of parts of their designs."""
    for file in sorted(Path("results").glob(f"reports/*/*/{CARD}")):
        card = read_json(file)
        scales = SCALES[:1] if card["study"].startswith(QUICK_ONLY) else SCALES
        given = card["parameters"]
        is_shipped = given.keys() <= {"study", "scale", "seeds", "arms", "settings"}
        is_whole = card["state"] == "done" and card.get("rendered_digest") == card["runs_digest"]
        is_sound = not (card["stale"] or card.get("notebook_error"))
        if not (is_shipped and is_whole and is_sound and card["scale"] in scales):
            continue
        results = Study(**given).results()
        only_pins_the_grid = given.get("settings", {}).keys() <= set(results.axes)
        # A report from before the study's settings were changed lies in another folder.
        if only_pins_the_grid and results.info.folder.name == file.parent.name:
            yield file.with_name("report.ipynb"), card


def static_outputs(output: Any) -> list[Any]:
    """Keep what GitHub shows, which is a chart's picture and caption, and no film."""
    markup = output.get("data", {}).get("text/html", "")
    if FIGURE_TYPE in output.get("data", {}):
        forms = [{"image/png": output.data["image/png"]}, {"text/html": _caption(markup)}]
    elif "<video" in markup:
        forms = [{"text/html": f"{_caption(markup)}<p>The film is left out of this copy.</p>"}]
    else:
        return [output]
    return [nbformat.v4.new_output("display_data", form) for form in forms]


def _caption(markup: str) -> str:
    return "".join(re.findall(r"<figcaption.*?</figcaption>", markup, re.DOTALL))


def copy_report(source: Path, card: dict[str, Any]) -> None:
    target = HERE / f"{card['study']}.ipynb"
    if target.exists() and SCALES.index(_entry(target)["scale"]) > SCALES.index(card["scale"]):
        return
    notebook = nbformat.read(source, as_version=4)
    if card["study"] == "fish/main":
        save_figure(figures_in(notebook)["train_survival_rate"], HERE / "fish.png")
    # The links to the report's other files would lead nowhere from here.
    notebook.cells = [c for c in notebook.cells if "report-files" not in c.metadata.get("tags", ())]
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        cell.outputs = [kept for output in cell.outputs for kept in static_outputs(output)]
    answers = list(answer_block(card).sentences)
    notebook.metadata["gallery"] = {"answers": answers} | {
        n: card[n] for n in ("question", "scale")
    }
    target.parent.mkdir(exist_ok=True)
    nbformat.write(notebook, target)


def _entry(path: Path) -> Any:
    return nbformat.read(path, as_version=4).metadata["gallery"]


def write_page() -> None:
    parts = [INTRODUCTION]
    for lab, studies in itertools.groupby(study_names(), lambda study: study.partition("/")[0]):
        rows, missing = [], []
        for study in studies:
            if (path := HERE / f"{study}.ipynb").exists():
                entry = _entry(path)
                question = f"[{safe_markdown(entry['question'])}]({study}.ipynb)"
                answers = "<br><br>".join(map(safe_markdown, entry["answers"]))
                rows.append(f"| {question} | {answers} | {entry['scale']} |\n")
            else:
                missing.append(f"`{study}`")
        parts += [f"## [{lab}](../{lab}.md)\n", "".join([TABLE_HEAD, *rows])]
        parts += [f"The gallery has no report of {listed(missing)}.\n"] if missing else []
    (HERE / "README.md").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    for report in finished_reports():
        copy_report(*report)
    write_page()
