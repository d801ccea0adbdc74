"""`evaluate`: scoring a checkpoint under other settings. An evaluation is stored as a run."""

import os
from collections.abc import Mapping
from typing import Any

from labkit.errors import InputError
from labkit.reports.results import Results, StudyInfo
from labkit.reports.text import point_text
from labkit.runs.settings import identity_rules
from labkit.runs.spec import RunSpec, make_spec
from labkit.runs.stored import StoredRun
from labkit.studies import origins
from labkit.studies.arrivals import take_in
from labkit.studies.controls import Controls
from labkit.studies.layers import Layer, resolve
from labkit.studies.lookup import at_checkpoint, find_runs, require_checkpoint
from labkit.studies.out import out_folder
from labkit.studies.params import Params
from labkit.studies.plan import Plan, PlannedRun, report_folder
from labkit.studies.training import train_missing


def evaluate(
    run: str | os.PathLike[str],
    settings: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    name: str | None = None,
) -> Results:
    """Score RUN or RUN@STEP, each seed of it, under other evaluation settings. Trains nothing."""
    plan = plan_evaluation(
        os.fspath(run), Params.of("evaluate", {"settings": settings, "out": out, "name": name})
    )
    if train_missing([plan], Controls()).interrupted:
        raise KeyboardInterrupt
    return plan.results()


def plan_evaluation(reference: str, options: Params) -> Plan:
    out = out_folder(options.values.get("out"))
    take_in(out)
    named = find_runs(reference, out)
    lab, given = named.runs[0].lab, Layer(f"{options.source}: settings", options.settings("quick"))
    if not hasattr(lab.module, "evaluate"):
        raise InputError(f"The lab {lab.name} has no function evaluate(run, source).")
    specs = [_spec(at_checkpoint(source), given) for source in named.runs]
    for source, spec in zip(named.runs, specs, strict=True):
        origins.require_inside(source, out)
        step = (spec.settings.origin or ("", 0))[1]
        if StoredRun.of(spec, out).state != "done" and (step or source.state != "done"):
            require_checkpoint(source.path, step)
    at = f"@{named.runs[0].pinned_step}" * bool(named.runs[0].pinned_step)
    arm = f"{named.label}{at} with {point_text(given.values) or 'no change'}"
    name, study = options.values.get("name", ""), f"{lab.name}/evaluate"
    info = StudyInfo(
        study=study,
        question=f"How does {named.label} score under other settings?",
        scale="",
        name=name,
        notes=[],
        notices=[],
        parameters={"runs": [",".join(spec.id for spec in specs)]},
        arms=[arm],
        out=out,
        folder=report_folder(out, study, name, "", [spec.id for spec in specs]),
    )
    labels = {"study": study, "name": name, "based_on": named.label}
    return Plan(info, lab, [PlannedRun(arm, {}, spec) for spec in specs], labels)


def _spec(source: StoredRun, given: Layer) -> RunSpec:
    lab, before = source.lab, source.settings
    if before.evaluates:
        raise InputError(f"{source.id} is itself an evaluation, of {before.evaluates}.")
    if not source.record["labels"].get("arm") and not source.lab.metrics.keys() & source.metrics:
        raise InputError(f"{source.id} is a prerequisite run, with no policy to score.")
    settings = resolve(lab, [origins.inherited(source), given])
    settings = settings.model_copy(update={"evaluates": f"{source.id}@{source.pinned_step}"})
    read, rules = lab.reads(settings), identity_rules(lab.settings_type)
    for name in given.values:
        if (
            rules[name].counts
            and name not in read
            and getattr(settings, name) != getattr(before, name)
        ):
            allowed = ", ".join(n for n in read if n not in ("evaluates", "threads", "variant"))
            raise InputError(
                f"{given.place}.{name}: an evaluation of this run does not read it. It reads: "
                f"{allowed}. To train with it, use based_on or continue_from."
            )
    return make_spec(lab, settings, source.seed)
