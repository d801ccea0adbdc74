"""A report opens with its answer, and links to its files."""

import functools
import re
from pathlib import Path
from urllib.parse import unquote

import nbformat
import pytest
import yaml
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook, new_output
from support import run_study

from labkit import Study
from labkit.errors import InputError
from labkit.labs import find_lab
from labkit.reports import Report
from labkit.reports.folder import write_tables
from labkit.reports.page import write_report
from labkit.studies import catalog

PARAMS = {
    "study": "mine.py",
    "settings": {"steps": 3},
    "arms": {"a": {"shift": 0}, "b": {"shift": 1}},
    "seeds": [0, 1, 2],
}
CLAIM = {"metric": "score", "arm": "b", "against": "a", "margin": 0.1, "reason": "It is small."}
ABOUT = {
    "labels": {"a": "the plain <walk>", "b": "the shifted walk"},
    "meanings": {"b": "It starts | higher."},
    "source": "It is one run.",
    "published": [{"metric": "score", "arm": "b", "value": 0.75}],
}


def params(**values):
    Path("p.yaml").write_text(yaml.safe_dump(values, sort_keys=False))
    return "p.yaml"


@pytest.fixture
def outputs(monkeypatch):
    """It calls a report's sections, and returns what they displayed."""

    def call(*sections):
        shown = []
        monkeypatch.setattr("IPython.display.display", lambda bundle, raw: shown.append(bundle))
        for section in sections:
            section()
        return [new_output("display_data", bundle) for bundle in shown]

    return call


def rendered(results, outputs):
    write_tables(results)
    report = Report(results)
    cells = [
        new_markdown_cell("# Does a shift help?"),
        new_code_cell("overview", outputs=outputs(report.overview)),
        new_markdown_cell("## What came out (all of it)\n```\n## no heading\n```"),
        new_code_cell("findings", outputs=outputs(report.table, report.findings)),
    ]
    write_report(results, new_notebook(cells=cells), None)
    folder = results.info.folder
    page = (folder / "report.html").read_text("utf-8").partition("<main>")[2]
    return page, (folder / "report.md").read_text("utf-8")


def test_the_answer_its_figure_and_the_source_come_first_and_every_link_leads_somewhere(
    own_lab, outputs
):
    results = run_study(params=params(**PARAMS, claims=[CLAIM], about=ABOUT))
    bare = Study(params=params(**PARAMS, claims=[CLAIM])).results()
    assert bare.info.folder == results.info.folder and bare.state == "done"
    page, journal = rendered(results, outputs)

    ours = results.groups[1].values("score")
    order = [
        "the shifted walk (b) is better than the plain &lt;walk&gt; (a).",
        "over 3 seeds, with an interval from +",
        "Figure 1. Each claim",
        ">0.75<",
        f"{ours.mean():.3f} ± {ours.std():.3f}",
        "Table 1. The source",
        "The shifted walk. It starts | higher.",
        "Contents:",
        "Shifted walk (b)</td>",
        "Table 3. Mean",
        "Figure 1, at the top",
    ]
    assert re.search(".*".join(map(re.escape, order)), page, re.DOTALL)
    assert page.count('class="answer"') == page.count("Figure 1. Each claim") == 1

    folder = results.info.folder
    links = {unquote(link) for link in re.findall(r'href="([^"]+)"', page)}
    anchors = {link for link in links if link.startswith("#")}
    assert anchors == {"#" + name for name in re.findall(r'<h[12] id="([^"]+)"', page)}
    assert ">What came out (all of it)</a>" in page
    assert links >= {"figures/forest.pdf", "summary.tex", "report.md", "../../../index.html"}
    assert all((folder / link).is_file() for link in links - anchors)
    index = Path("results/index.html").read_text("utf-8")
    assert order[0] in index
    assert all(Path("results", link).is_file() for link in re.findall('a href="([^"]+)"', index))

    assert "![forest](figures/forest.png)" in journal and "- steps = 3" in journal
    assert r"| b | The shifted walk. It starts \| higher. |" in journal and "<walk>" in journal
    assert "labkit run study.yaml" in journal
    assert (folder / "figures/forest.png").read_bytes().startswith(b"\x89PNG")
    nbformat.validate(nbformat.read(folder / "report.ipynb", as_version=4))


def test_a_study_without_claims_opens_with_its_effect_and_its_verdict(own_lab, outputs):
    results = run_study(params=params(**PARAMS))
    rendered(results, outputs)
    cells = nbformat.read(results.info.folder / "report.ipynb", as_version=4).cells
    answer, figure = (output.data["text/plain"] for output in cells[1].outputs)
    assert re.search(r"b differs from a by \+[\d.]+ over 3 seeds, with a 95% interval from", answer)
    assert "b is better than a" in answer and figure.startswith("Figure 1.")


def test_the_settings_of_a_grid_are_defined_before_the_design(own_lab, outputs):
    results = run_study(params=params(**PARAMS, grid={"rate": [0.1, 0.2]}))
    assert "| rate | The optimiser's. |" in rendered(results, outputs)[1].partition("\n## ")[0]


def test_stand_ins_follow_the_answer_and_are_named_once(tmp_path, outputs):
    from labkit.labs.rv_filter.report import stand_ins

    results = Study("rv_filter/main", out=tmp_path).results()
    report = Report(results)
    shown = outputs(report.overview, lambda: report.show(stand_ins(results)))
    assert [n for n, o in enumerate(shown) if "Stand-in models" in o.data["text/plain"]] == [1]
    assert any("Ours come from stand-ins" in output.data["text/html"] for output in shown)


def test_an_arm_that_the_user_redefines_loses_its_label_and_published_figure(tmp_path):
    arms = {"nogoal": {"agent": "nogoal"}, "goal16": {"agent": "goal", "subgoal_dim": 4}}
    about = Study("stag_hunt/main", arms=arms, out=tmp_path).results().info.about
    assert "goal16" not in about.labels and "nogoal" in about.labels
    assert {figure.arm for figure in about.published} == {"nogoal"}


@pytest.mark.parametrize(
    ("about", "message"),
    [
        ({"label": {}}, "about.label: unknown key. Did you mean 'labels'"),
        ({"published": [{"metric": "score", "arm": "a"}]}, "about.published.0.value: field req"),
        ("text", "about: expected"),
    ],
)
def test_a_bad_about_is_refused(own_lab, about, message):
    with pytest.raises(InputError, match=f"p.yaml: {message}"):
        Study(params=params(**PARAMS, about=about))


@pytest.mark.parametrize("study", catalog.study_names())
def test_a_shipped_studys_published_figures_and_labels_name_what_it_has(study):
    values = yaml.safe_load(catalog.params_path(study).read_text("utf-8"))
    about, others = values.pop("about", {}), yaml.safe_dump(values)
    words = set(re.findall(r"[\w.]+", others))
    assert words >= {*about.get("labels", ()), *about.get("meanings", ())}
    for figure in about.get("published", ()):
        assert figure["metric"] in find_lab(study.partition("/")[0]).metrics
        assert words >= {figure["arm"], *map(str, figure.get("where", {}).values())}


def test_a_warning_names_its_arms_unless_all_have_it(own_lab, outputs):
    warn = (
        "    run.warn('It is a toy.')\n    if run.settings.shift:\n        run.warn('It leans.')\n"
    )
    source = Path("mine.py").read_text()
    Path("mine.py").write_text(source.replace("def train(run):\n", f"def train(run):\n{warn}"))
    arms = {"a": {}, "b": {"shift": 1}, "c": {"shift": 2}}
    results = run_study("mine.py", settings={"steps": 2}, arms=arms, seeds=[0, 1])
    shown = [output.data["text/plain"] for output in outputs(Report(results).overview)]
    assert shown.count("It is a toy.") == shown.count("For b and c: It leans.") == 1


def test_a_lead_opens_the_answer_until_the_notebook_drops_it(own_lab, outputs):
    results = run_study(params=params(**PARAMS, claims=[CLAIM]))
    write_tables(results)
    for lead in ("Try b first. It is <best>.", None):
        shown = outputs(functools.partial(Report(results).overview, lead))
        write_report(results, new_notebook(cells=[new_code_cell(outputs=shown)]), None)
        page = (results.info.folder / "report.html").read_text(encoding="utf-8")
        assert ("Try b first." in page) == ("It is &lt;best&gt;." in page) == bool(lead)
        assert shown[0].data["text/plain"].startswith(lead or "Score: b is better")
