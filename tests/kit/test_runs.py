import json
import socket
import time
import types

import psutil
import pytest
import torch
from support import assert_resumes_exactly, pause_at, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy_lab import Settings

from labkit import InputError
from labkit.runs import StoredRun, setting
from labkit.runs.active import Control
from labkit.runs.lab import Lab
from labkit.runs.lease import Lease, LeaseError, is_held
from labkit.runs.spec import make_spec

EVERY_STEP = Settings(checkpoint_seconds=0, keep_checkpoints=3, tensorboard=False)


def logs(run):
    return [(run.path / name).read_bytes() for name in ("train_log.csv", "eval_log.csv")]


def test_identity_follows_what_can_change_the_numbers(toy):
    def identity(seed=0, **settings):
        return make_spec(toy, Settings(**settings), seed).id

    assert identity() == identity(shift=0, device="cpu", checkpoint_seconds=1, tensorboard=False)
    others = [identity(1), identity(shift=1), identity(threads=2), identity(variant="b")]
    assert len({identity(), *others}) == 5


def test_identity_takes_a_files_content_and_not_its_path(toy, tmp_path):
    ids = []
    for name, content in (("a", "same"), ("b", "same"), ("a", "different")):
        (tmp_path / name).write_text(content)
        ids.append(make_spec(toy, Settings(data=str(tmp_path / name)), 0).id)
    assert ids[0] == ids[1] != ids[2]


def test_a_new_setting_keeps_stored_runs_at_its_legacy_value(toy, tmp_path):
    class Later(Settings):
        speed: int = setting(2, "Added in a later release, with a better default.", legacy=1)

    later = Lab("toy", types.SimpleNamespace(Settings=Later))
    stored = train(toy, EVERY_STEP, tmp_path)
    assert make_spec(later, Later(speed=1), 0).id == stored.id != make_spec(later, Later(), 0).id
    assert StoredRun(stored.path, later).settings.speed == 1


def test_a_paused_run_resumes_exactly(toy, tmp_path):
    assert_resumes_exactly(toy, Settings(), tmp_path, shares=(0.3, 0.5, 0.8))


def cut_checkpoint(folder):
    newest = max(folder.glob("checkpoints/*.pt"))
    newest.write_bytes(newest.read_bytes()[:100])


def cut_log(folder):
    log = folder / "train_log.csv"
    log.write_bytes(log.read_bytes()[:-5])


@pytest.mark.parametrize(
    "damage",
    [
        cut_checkpoint,
        cut_log,
        lambda folder: max(folder.glob("checkpoints/*.json")).write_text("{"),
        lambda folder: (folder / "eval_log.csv").unlink(),
        lambda folder: (folder / "run.json").write_text(""),
        lambda folder: [file.unlink() for file in folder.glob("checkpoints/*")],
    ],
)
def test_lost_writes_cost_only_the_work_since(toy, tmp_path, damage):
    whole = train(toy, EVERY_STEP, tmp_path / "whole")
    paused = train(toy, EVERY_STEP, tmp_path / "cut", control=pause_at(0.7)[0], expect="paused")
    damage(paused.path)
    resumed = train(toy, EVERY_STEP, tmp_path / "cut")
    assert (logs(resumed), resumed.metrics) == (logs(whole), whole.metrics)


def test_resume_takes_the_newest_valid_checkpoint(toy, tmp_path):
    paused = train(toy, EVERY_STEP, tmp_path, control=pause_at(0.7)[0], expect="paused")
    cut_checkpoint(paused.path)
    steps = []
    train(
        toy, EVERY_STEP, tmp_path, control=Control(on_progress=lambda step, _: steps.append(step))
    )
    assert steps == [7, 8, 9, 10]


def test_the_last_few_and_the_best_are_kept_and_hold_no_pickles(toy, tmp_path):
    run = train(toy, EVERY_STEP, tmp_path)
    files = sorted(run.path.glob("checkpoints/*.pt"))
    assert [int(file.stem[5:]) for file in files] == [2, 8, 9, 10]
    best = torch.load(files[0], weights_only=True)["model"]["bias"]
    assert run.checkpoint("best")["model"]["bias"] == best != run.checkpoint()["model"]["bias"]


def test_tensorboard_has_each_step_once_after_a_resume(toy, tmp_path):
    settings = EVERY_STEP.replace(tensorboard=True)
    cut_checkpoint(train(toy, settings, tmp_path, control=pause_at(0.7)[0], expect="paused").path)
    run = train(toy, settings, tmp_path)
    points = EventAccumulator(str(tmp_path / "tensorboard" / run.id)).Reload().Scalars("train/loss")
    assert [point.step for point in points] == list(range(1, 11))
    assert [point.value for point in points] == pytest.approx(run.train_log["loss"].tolist())


@pytest.mark.parametrize(("fault", "error"), [("raise", "the toy broke"), ("nan", "diverged")])
def test_a_failure_is_recorded_with_its_cause(toy, tmp_path, fault, error):
    run = train(toy, EVERY_STEP.replace(fault=fault), tmp_path, expect="failed")
    assert error in run.error
    assert run.metrics == {}
    assert run.train_log["step"].tolist()[:2] == [1, 2]


def test_a_newer_format_is_refused(toy, tmp_path):
    run = train(toy, EVERY_STEP, tmp_path)
    (run.path / "run.json").write_text(json.dumps(run.record | {"format": 2}))
    with pytest.raises(InputError, match="Upgrade labkit"):
        StoredRun(run.path, toy)


@pytest.mark.parametrize(
    ("changes", "held"),
    [
        ({}, True),
        ({"started": 0}, False),
        ({"started": 0, "host": "elsewhere"}, True),
        ({"host": "elsewhere", "heartbeat": 0}, False),
    ],
)
def test_a_lease_holds_until_its_holder_is_dead_or_silent(tmp_path, changes, held):
    me = psutil.Process()
    holder = {"host": socket.gethostname(), "pid": me.pid, "started": me.create_time()}
    holder |= {"token": "t", "heartbeat": time.time()} | changes
    (tmp_path / "lease.json").write_text(json.dumps(holder))
    assert is_held(tmp_path) == held


def test_a_held_run_is_left_alone(toy, tmp_path):
    folder = make_spec(toy, EVERY_STEP, 0).folder(tmp_path)
    with Lease(folder):
        assert train(toy, EVERY_STEP, tmp_path, expect="running").state == "running"
        with pytest.raises(LeaseError), Lease(folder):
            pass
    assert list(folder.iterdir()) == []


def test_a_run_that_lost_its_lease_writes_no_more(toy, tmp_path):
    lease = make_spec(toy, EVERY_STEP, 0).folder(tmp_path) / "lease.json"

    def take_over(step, total):
        if step == 5:
            lease.write_text(json.dumps(json.loads(lease.read_text()) | {"token": "another"}))

    run = train(toy, EVERY_STEP, tmp_path, control=Control(on_progress=take_over), expect="running")
    assert run.train_log["step"].tolist() == [1, 2, 3, 4]
    assert lease.exists()
