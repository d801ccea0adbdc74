"""The commands and examples in the manual, at smoke scale.

A block that begins with a comment such as `# v29.yaml` is saved as that file. The two guides are
run as a user would run them. On other pages Python is run, and a `labkit` command goes as far as
its plan, since other tests execute every study. A block after `<!-- not run: why -->` is skipped.
"""

import importlib
import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from own_files import sb3_zip, write_events
from support import ROOT, assert_resumes_exactly, labkit, train_planned

from labkit import Study, cli, load_run
from labkit.labs import lab_names
from labkit.reports.blocks import safe_markdown
from labkit.studies.resolve import Request
from labkit.studies.schedule.training import Ending

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GUIDES = ("tutorial", "own_lab", "own_scripts")
BLOCK = re.compile(
    r"(<!-- not run: .+? -->\n+)?```(\w*)\n(.*?)```|`(labkit (?:run|plan) [^`]+)`", re.DOTALL
)
PLACEHOLDER = re.compile(r"TARGET|ADDRESS|<\w+>|--measure")


def steps(page):
    for skipped, language, text, inline in BLOCK.findall(page.read_text(encoding="utf-8")):
        if named := re.match(r"# ([\w.]+\.(?:py|yaml))\n", text):
            Path(named[1]).write_text(text, encoding="utf-8")
        elif language == "python" and not skipped:
            yield text
        elif language == "sh" and not skipped:
            lines = text.replace("\\\n", " ").splitlines()
            yield from filter(None, (shlex.split(line, comments=True) for line in lines))
        elif inline and not PLACEHOLDER.search(inline) and page.stem not in GUIDES:
            yield shlex.split(inline)


def at_smoke_scale(words):
    at = words.index("--") if "--" in words else len(words)
    return [*words[:at], "--scale", "smoke", *words[at:]] if words[0] == "run" else words


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def run_as_cell(text, names):
    """The text gets a file, because labkit reads the source of a function that it is given."""
    file = Path(f"block_{hash(text):x}.py").absolute()
    file.write_text(text, encoding="utf-8")
    with pytest.MonkeyPatch.context() as smoke:
        smoke.setattr(Request, "scale", "smoke")
        exec(compile(text, file, "exec"), names)


def follow(guide):
    names = {}
    for step in steps(ROOT / f"docs/{guide}.md"):
        if isinstance(step, str):
            run_as_cell(step, names)
        else:
            assert step[0] == "labkit"
            labkit(*at_smoke_scale(step[1:]))


def test_the_tutorial(here):
    follow("tutorial")
    v29, longer, crowd = (load_run(name) for name in ("v29", "v29-long", "v29-crowd"))
    assert v29.settings.curriculum == load_run("v28").settings.curriculum
    assert len(longer.train_log) == len(v29.train_log) + 20
    assert crowd.settings.eval_multi_fish > longer.settings.eval_multi_fish
    assert "v29-long" in (here / "paper/table.tex").read_text()
    assert (here / "paper/survival.pdf").read_bytes().startswith(b"%PDF")
    (page,) = here.glob("results/reports/fish/main-smoke-*/report.html")
    assert "def keep_off_the_wall" in page.read_text(encoding="utf-8")
    verdicts = page.with_name("verdicts.csv").read_text(encoding="utf-8")
    assert "avg_final_survival,shy,default,true,5," in verdicts


def test_the_guide_to_a_lab_of_ones_own(here):
    follow("own_lab")
    assert len((here / "cartpole.py").read_text().splitlines()) <= 60
    (page,) = here.glob("results/reports/cartpole/*/report.html")
    assert "Does a larger step size" in page.read_text(encoding="utf-8")
    run = Study("cartpole.py", scale="smoke").results().runs[0]
    assert_resumes_exactly(run.lab, run.settings, here, [0.3])


def test_the_guide_for_those_who_have_scripts(here):
    shutil.copy(ROOT / "tests/own_work/fish_v28_command.txt", "command.txt")
    shutil.copy(ROOT / "tests/own_work/hotpotqa_rl.yaml", "config.yaml")
    sb3_zip("model.zip", 18, 5, net_arch=[8])
    for seed in (1, 2):
        points = [(step, 0.5 + step / 100) for step in range(seed, 9)]
        write_events(f"my_runs/fish__{seed}__20251211_152849", "charts/survival", points)
    follow("own_scripts")
    (page,) = here.glob("results/reports/fish/compare-*/report.html")
    assert "mine (imported)" in page.read_text(encoding="utf-8")
    assert list(here.glob("results/reports/fish/evaluate-*/figures/timeline.png"))


@pytest.mark.parametrize("page", [p for p in PAGES if p.stem not in GUIDES], ids=lambda p: p.stem)
def test_a_pages_commands_and_examples(page, here, monkeypatch):
    (here / "hotpot.json").touch()
    monkeypatch.setattr(
        "labkit.studies.study.train_missing", lambda plans, _: train_planned(*plans) and Ending()
    )
    monkeypatch.setattr("labkit.studies.schedule.training.train_missing", lambda *_: Ending())
    monkeypatch.setattr("labkit.studies.plan.check_inputs", lambda _: [])
    monkeypatch.setattr(cli, "_render", lambda *_: {"done"})
    names = {}
    for step in steps(page):
        if isinstance(step, str):
            run_as_cell(step, names)
        elif step[0] == "labkit":
            assert not cli.app(step[1:], standalone_mode=False), step
        elif step[0] == "make":
            subprocess.run([*step, "--dry-run"], cwd=ROOT, check=True, capture_output=True)
        elif step[0] == "papermill":
            labkit(ROOT / step[1], *step[2:], module="papermill")
        else:  # a benchmark, which takes minutes
            source = (ROOT / step[1]).read_text(encoding="utf-8")
            assert all(f'"{word}"' in source for word in step if word.startswith("--")), step


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8").lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], name


def test_the_public_names_are_those_that_the_manual_lists():
    text = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| `(labkit[\w.]*)` \| (.+?) \|", text, re.MULTILINE)
    assert len(rows) > 5
    for module, names in rows:
        assert sorted(importlib.import_module(module).__all__) == sorted(
            re.findall(r"`(\w+)`", names)
        )


def test_the_gallery_holds_finished_reports_and_lists_their_answers():
    gallery = ROOT / "docs/reports"
    paths, page = list(gallery.glob("*/*.ipynb")), (gallery / "README.md").read_text("utf-8")
    assert {gallery / f"{lab}/main.ipynb" for lab in lab_names()} <= set(paths)
    assert sum(path.stat().st_size for path in paths) < 20e6
    for path in paths:
        text = path.read_text(encoding="utf-8")
        assert "image/png" in text and "Partial report" not in text and " stale" not in text
        notebook = json.loads(text)
        assert notebook["cells"][-1]["outputs"]
        assert all(safe_markdown(a) in page for a in notebook["metadata"]["gallery"]["answers"])
