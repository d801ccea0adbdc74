"""What a batch's targets stand for: each one's plan, and the notebook that reports on it."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from labkit.errors import InputError, InputWarning, suggestion
from labkit.labs import lab_names
from labkit.studies import catalog, origins
from labkit.studies.cells import file_params
from labkit.studies.out import DEFAULT_OUT
from labkit.studies.params import Params
from labkit.studies.plan import Plan, make_plan
from labkit.studies.rendering import Target
from labkit.studies.request import Request, target_params


def find_targets(names: Sequence[str], *options: Params) -> list[tuple[Plan, Target]]:
    """Studies, labs, `all`, params files, notebooks or labs' files. None means each lab's main
    study, or the study of the run that `options` start from."""
    if not names and any(key in o.settings("quick") for o in options for key in origins.KEYS):
        return [planned(Request.of(*options))]
    studies = catalog.study_names()
    found: dict[str, tuple[Plan, Target]] = {}
    for name in names or [study for study in studies if study.endswith("/main")]:
        if name == "all" or name.rstrip("/") in lab_names():
            members = [
                s for s in studies if name in ("all", s.partition("/")[0], s[: s.index("/") + 1])
            ]
            found |= dict(_those_that_fit(members, options))
        elif "/" not in name and "." not in name and not Path(name).is_file():
            hint = suggestion(name, ["all", *lab_names(), *studies], "See `labkit list`.")
            raise InputError(f"There is no study, lab or file '{name}'. {hint}")
        else:
            found[name] = _target(name, options)
    return list(found.values())


def planned(request: Request, notebook: Path | None = None) -> tuple[Plan, Target]:
    plan, path = make_plan(request), notebook or catalog.notebook_path(request.study)
    # The request already holds whatever the notebook's own cell gives, so this replaces it all.
    keys, plain = file_params(path)
    settings = request.user_settings()
    parameters = {
        **dict.fromkeys(keys.values.keys() - {"study", "scale", "out"}),
        **{name: settings.get(name) for name in plain.values["settings"]},
        **request.as_parameters(),
        "out": request.text("out") or DEFAULT_OUT,
    }
    retitle = notebook is None and request.lab.source is not None
    return plan, Target(plan.results, path, dict(sorted(parameters.items())), retitle)


def _those_that_fit(
    studies: Sequence[str], options: Sequence[Params]
) -> Iterator[tuple[str, tuple[Plan, Target]]]:
    """Options that suit a lab's main study may make no sense for an ablation, such as a reader for
    the study of readers. A lab gains studies over time, and the same command must go on working."""
    for study in studies:
        try:
            yield study, _target(study, options)
        except InputError as error:
            if study.endswith("/main"):
                raise
            warnings.warn(f"{study} is left out: {error}", InputWarning, stacklevel=1)


def _target(name: str, options: Sequence[Params]) -> tuple[Plan, Target]:
    if not name.lower().endswith(".ipynb"):
        return planned(Request.of(target_params(name, "command line"), *options))
    notebook = Path(name).expanduser()
    layers = file_params(notebook)
    if notebook.resolve() != catalog.notebook_path(str(layers[0].values.get("study"))).resolve():
        layers.insert(0, Params(name, {"name": notebook.stem}))  # not to overwrite the study's own
    return planned(Request.of(*layers, *options), notebook)
