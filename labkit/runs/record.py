"""Writing run.json."""

import datetime
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from labkit.files import write_json
from labkit.runs.checkpoints import Checkpoints
from labkit.runs.lease import Lease
from labkit.runs.provenance import code_digest, cpu_name, package_versions
from labkit.runs.spec import RunSpec
from labkit.runs.stored import FORMAT_VERSION, RECORD, read_record


class Record:
    """The record of one attempt at a run, which carries on from that of the attempt before."""

    def __init__(self, spec: RunSpec, out: Path, lease: Lease, labels: Mapping[str, Any]) -> None:
        self.spec = spec
        self.lease = lease
        self._folder = spec.folder(out)
        self._clock, self._cpu_clock = time.monotonic(), time.process_time()
        earlier = read_record(self._folder)
        first = _first_record(spec, out, labels)
        self.fields = first | earlier
        # What is outside identity may have changed, such as a file's path.
        self.fields |= {key: first[key] for key in ("settings", "lab_file")}
        if not any(Checkpoints(self._folder).newest_first()):  # it starts from nothing
            self.fields |= {key: first[key] for key in ("step", "code", "needs", "warnings")}
            self.fields |= _from_origin(spec, out)
        if (code := code_digest(spec.lab.file)) not in self.fields["code"]:
            self.fields["code"].append(code)
        self.fields |= {"state": "running", "error": None, "attempts": self.fields["attempts"] + 1}
        self._earlier_seconds = self.fields["seconds"]
        self._earlier_cpu_seconds = self.fields["cpu_seconds"]

    @property
    def cpu_seconds(self) -> float:
        return self._earlier_cpu_seconds + time.process_time() - self._cpu_clock

    def write(self, **changes: Any) -> None:
        self.fields |= changes | {
            "seconds": round(self._earlier_seconds + time.monotonic() - self._clock, 3),
            "cpu_seconds": round(self.cpu_seconds, 3),
            "packages": package_versions(),
            "updated": _now(),
        }
        self.lease.check()
        write_json(self._folder / RECORD, self.fields)


def _first_record(spec: RunSpec, out: Path, labels: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "id": spec.id,
        "lab": spec.lab.name,
        "lab_file": spec.lab.source,
        "seed": spec.seed,
        "state": "running",
        "error": None,
        "step": 0,
        "total": None,
        "metrics": {},
        "labels": dict(labels),
        "settings": spec.settings.model_dump(mode="json"),
        "reads": spec.lab.reads(spec.settings),
        "data": dict(spec.digests),
        "code": [],
        "needs": _needs(spec, out),
        "token": uuid.uuid4().hex,  # differs after a rerun, which is how dependants notice one
        "attempts": 0,
        "seconds": 0.0,
        "cpu_seconds": 0.0,
        "started": _now(),
        "device": f"cpu ({cpu_name()})",
        "hub_revisions": {},
        "logs": [],
        "warnings": [],
        "messages": [],
        "details": {},
        "origin": None,
    }


def _from_origin(spec: RunSpec, out: Path) -> dict[str, Any]:
    folder = spec.origin_folder(out)
    if not (folder and spec.settings.origin and (parent := read_record(folder))):
        return {}
    run, step = spec.settings.origin
    first_seed = (parent.get("origin") or {}).get("first_seed", parent["seed"])
    origin = {"id": run, "step": step, "token": parent["token"], "seed": parent["seed"]}
    details = parent["details"] if spec.settings.continue_from else {}
    return {"origin": origin | {"first_seed": first_seed}, "details": details}


def _needs(spec: RunSpec, out: Path) -> dict[str, Any]:
    return {
        name: {"id": needed.id, "token": read_record(needed.folder(out))["token"]}
        for name, needed in spec.needs.items()
    }


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
