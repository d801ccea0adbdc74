"""Other programs' weights are scored and trained on, and every kept checkpoint can be scored."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from own_files import sb3_zip
from small_models import save_model
from support import run_study, train_planned

from labkit import InputError, Study
from labkit.labs.fish.agent import outside_policy
from labkit.studies.commands import plan_evaluation, with_timeline
from labkit.studies.read import Params

QUIET = {"tensorboard": False}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluation(reference, study=None, **settings):
    given = {"study": study, "scale": study and "smoke", "settings": QUIET | settings}
    return plan_evaluation(reference, Params.of("test", given))


def smoke(study, arms, **options):
    options["settings"] = QUIET | options.get("settings", {})
    return run_study(study, scale="smoke", arms=arms, seeds=[0], **options).runs


def test_a_fish_zip_acts_as_it_does_in_stable_baselines3_and_counts_by_content():
    model = sb3_zip("model.zip", 18, 5, seed=1, net_arch=[24, 20], activation_fn=torch.nn.ReLU)
    (run,) = train_planned(evaluation("model.zip", "fish/original")).runs
    assert run.settings.policy_hidden_sizes == (24, 20) and "avg_final_survival" in run.metrics
    obs = np.random.default_rng(0).normal(size=(200, 18)).astype(np.float32)
    assert (outside_policy(run.settings)(obs) == model.predict(obs, deterministic=True)[0]).all()
    Path("model.zip").rename("renamed.zip")
    assert evaluation("renamed.zip", "fish/original").rows[0].spec.id == run.id
    sb3_zip("renamed.zip", 18, 5, seed=2, net_arch=[24, 20], activation_fn=torch.nn.ReLU)
    assert evaluation("renamed.zip", "fish/original").rows[0].spec.id != run.id


def test_a_fish_run_goes_on_from_a_zip_and_its_baselines_stay_as_they_are():
    theirs = sb3_zip("model.zip", 18, 5, net_arch=[24]).policy.state_dict()
    options = {"continue_from": "model.zip", "settings": {"learning_rate": 1e-7}}
    ppo, hold = smoke("fish/original", ["ppo", "hold"], **options)
    torch.testing.assert_close(ppo.checkpoint()["learner"]["policy"], theirs, atol=1e-4, rtol=0)
    assert hold.id == Study("fish/original", scale="smoke", arms=["hold"]).results().runs[0].id
    Path("model.zip").unlink()
    assert train_planned(evaluation(ppo.id)).state == "done"


@pytest.mark.parametrize(
    ("shape", "settings", "cause"),
    [
        ((7, 5), {}, "7 inputs and 5 actions, but this run needs 11 or 18 or 20 or 27 inputs"),
        ((18, 4), {}, "4 actions, but this run needs .* and 5 actions"),
        ((18, 5), {"policy_hidden_sizes": "9"}, r"model.zip has \(64, 64\)"),
    ],
)
def test_a_zip_that_does_not_fit_is_refused(shape, settings, cause):
    sb3_zip("model.zip", *shape)
    with pytest.raises(InputError, match=cause):
        Study("fish/original", continue_from="model.zip", settings=settings)
    with pytest.raises(InputError, match="takes no weights"):
        Study("stag_hunt/main", continue_from="model.zip")


def test_a_zip_is_never_unpickled():
    class Touches:
        def __reduce__(self):
            return open, ("ran.txt", "w")

    with zipfile.ZipFile("model.zip", "w") as archive, archive.open("policy.pth", "w") as file:
        torch.save({"weight": Touches()}, file)
    with pytest.raises(InputError, match="holds more than tensors"):
        evaluation("model.zip", "fish/original")
    assert not Path("ran.txt").exists()


def test_every_kept_checkpoint_of_a_run_without_probes_makes_a_timeline():
    (run,) = smoke("fish/original", ["ppo"], settings={"multi_eval_interval": 0})
    results = with_timeline(train_planned(evaluation(f"{run.id}@all")))
    table = results.table()
    assert table["step"].tolist() == list(range(1, run.settings.iterations + 1))
    assert table["avg_final_survival"].iloc[-1] == run.metrics["avg_final_survival"]
    assert list(results.figures["timeline"].data[0].x) == table["step"].tolist()
    assert (results.info.folder / "figures/timeline.png").exists()


def test_a_rag_zip_is_scored_and_trained_on():
    unranked = {"reranker": None, "top_k_choices": [5]}
    model = sb3_zip("model.zip", 16, 8, net_arch=[10])
    (scored,) = train_planned(evaluation("model.zip", "rag/main", **unranked)).runs
    settings = unranked | {"learning_rate": 1e-9}
    (trained,) = smoke("rag/main", ["ppo"], continue_from="model.zip", settings=settings)
    assert scored.items["action"].equals(trained.items["action"])
    obs = np.random.default_rng(0).normal(size=(50, 16))
    logits = model.policy.get_distribution(torch.tensor(obs).float()).distribution.logits
    assert (trained.policy()(obs) == logits[:, :4].argmax(1).numpy()).all()  # The rest rerank.
    assert trained.policy().export("again.zip").exists()


def test_a_peft_adapter_gives_the_model_that_peft_gives():
    import peft
    from transformers import AutoModelForCausalLM

    config = peft.LoraConfig(
        r=2, target_modules=["q_proj"], use_rslora=True, init_lora_weights=False
    )
    theirs = peft.get_peft_model(
        AutoModelForCausalLM.from_pretrained(save_model(Path("base").absolute())), config
    )
    theirs.save_pretrained("adapter")
    settings = {"task": "largest", "learning_rate": 1e-12}
    (run,) = smoke("rv_filter/main", ["filter"], continue_from="adapter", settings=settings)
    tokens = torch.arange(1, 9)[None]
    torch.testing.assert_close(run.policy().model(tokens).logits, theirs(tokens).logits)
    (scored,) = train_planned(evaluation("adapter", "rv_filter/main", task="largest")).runs
    assert scored.metrics["success"] == run.metrics["initial_success"]
    Path("adapter/adapter_model.safetensors").rename("adapter/adapter_model.bin")
    with pytest.raises(InputError, match="unpickles nothing"):
        evaluation("adapter", "rv_filter/main")
