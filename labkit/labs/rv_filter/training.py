"""The training loop: play, filter, update, validate."""

import dataclasses
import random
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from labkit import filtering, hub
from labkit.errors import InputError
from labkit.labs.rv_filter.collapse import CollapseWatch
from labkit.labs.rv_filter.episode import Episode
from labkit.labs.rv_filter.learner import Learner
from labkit.labs.rv_filter.networks import Network, Networks
from labkit.labs.rv_filter.policy import make_dialogue
from labkit.labs.rv_filter.rollout import Player
from labkit.labs.rv_filter.settings import HUB, Settings
from labkit.labs.rv_filter.stopping import stop_reason
from labkit.labs.rv_filter.tasks import DATA, data_files, data_source, load_task
from labkit.runs import Run, StoredRun, load_function

# Every draw follows from the seed, its purpose and the step, so arms that differ meet the same
# problems, and a resume needs no generator's state.
_EPISODES, _CONTROL, _UPDATE, _COLLAPSE, _VALIDATION, _FRESH = range(6)
_SHOWN_EPISODES = 3


@dataclasses.dataclass
class _History:
    spreads: list[float | None] = dataclasses.field(default_factory=list)
    kept_ratios: list[float] = dataclasses.field(default_factory=list)
    successes: dict[int, float] = dataclasses.field(default_factory=dict)  # by step
    first_wins: list[bool] | None = None  # by validation problem, before training
    last_wins: list[bool] = dataclasses.field(default_factory=list)
    shown_turns: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    seconds: float = 0.0


class Trainer:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._settings: Settings = run.settings
        s = self._settings
        device = "cpu" if s.is_tiny else run.device
        self._clock = time.process_time if device == "cpu" else time.perf_counter
        self._task = load_task(s)
        self._networks = Networks(s, run.stored().first_seed, device)
        self._dialogue = make_dialogue(s, self._task, self._networks)
        self._player = Player(self._task.start, self._dialogue, s)
        self._learner = Learner(self._networks, s)
        self._collapse = CollapseWatch(
            self._networks.actor, self._dialogue, s.collapse_turn == "any", self._learner.tokens
        )
        self._history = _History()

    def train(self) -> dict[str, float | None]:
        run, s, history = self._run, self._settings, self._history
        self._record_sources()
        step = run.resume(
            history=vars(history), collapse=self._collapse.state, **self._learner.optimisers
        )
        if not step:
            run.checkpoint(0, s.total_training_steps)
            if s.val_before_train:
                self._validate(0)
        elif s.origin and step == s.origin[1] and self._stop_reason():
            run.warn(f"Its parent had stopped, as {self._stop_reason()}. Set early_stopping false.")
        while step < s.total_training_steps and not self._stop_reason():
            step += 1
            updated = self._step(step)
            ending = step == s.total_training_steps or self._stop_reason()
            due = ending or (updated and step % s.val_freq == 0)
            success = self._validate(step) if due else None
            total = step if self._stop_reason() else s.total_training_steps
            run.checkpoint(step, total, score=success)
        return self._finish(step)

    def evaluate(self, source: StoredRun) -> dict[str, float | None]:
        run, s, before = self._run, self._settings, source.settings
        if s.task == before.task and s.val_problems > before.val_problems:
            run.warn(
                f"Only {2 * before.val_problems} problems were held out of training, so the run "
                "may have trained on some of these."
            )
        self._record_sources()
        self._networks.actor.load_state_dict(source.checkpoint()["actor"]["weights"])
        success = self._validate(source.pinned_step or 0)
        return {"success": success, "blind_success": self._save_tables()}

    def _step(self, step: int) -> bool:
        """Returns whether any group was kept."""
        s, started = self._settings, self._clock()
        draws = (random.Random(f"{self._run.seed} {step} {n}") for n in range(s.env_groups))
        episodes = self._player.play(
            self._networks.actor,
            [self._task.problems.draw(generator) for generator in draws],
            s.group_size,
            s.temperature,
            self._generator(_EPISODES, step),
        )
        rewards, lengths, entropies = np.array(
            [(e.reward, e.length, e.summed_entropy / e.length) for e in episodes]
        ).T.reshape(3, s.env_groups, s.group_size)
        kept = self._select(step, rewards, lengths, entropies)
        deviations = filtering.group_scores(rewards, "std")
        row = {
            "reward": rewards.mean(),
            "success": np.mean([e.game.won for e in episodes]),
            "kept_ratio": len(kept) / s.env_groups,
            "reward_std": deviations.mean(),
            "reward_variance": (deviations**2).mean(),
            "zero_variance_share": (deviations < 1e-10).mean(),
            "entropy": np.average(entropies, weights=lengths),
            "reply_tokens": lengths.mean(),
            "format_error_share": np.mean([e.broke_format for e in episodes]),
        }
        seconds = self._clock() - started
        if s.collapse_freq and (step == 1 or step % s.collapse_freq == 0):
            row |= self._collapse.measure(episodes, self._generator(_COLLAPSE, step))
        if kept:
            started = self._clock()
            groups = [episodes[n * s.group_size : (n + 1) * s.group_size] for n in kept]
            scale = filtering.loss_scale(row["kept_ratio"], s.filter_loss_scaling)
            row |= self._learner.update(groups, scale, self._generator(_UPDATE, step))
            seconds += self._clock() - started
        self._history.seconds += seconds
        self._history.spreads.append(float(deviations.mean()) if kept else None)
        self._history.kept_ratios.append(row["kept_ratio"])
        self._run.log(step, **row, seconds=round(seconds, 4))
        return bool(kept)

    def _select(
        self, step: int, rewards: np.ndarray, lengths: np.ndarray, entropies: np.ndarray
    ) -> list[int]:
        s = self._settings
        kept = filtering.select_groups(
            rewards,
            s.rollout_filter_value,
            strategy=s.rollout_filter_strategy,
            mode=s.rollout_filter_mode,
            score=load_function(s.score_function) if s.score_function else s.rollout_filter_score,
            order=s.rollout_filter_order,
            include_zero=s.rollout_filter_include_zero,
            epsilon=s.rollout_filter_epsilon,
            lengths=lengths,
            entropies=entropies,
        ).kept
        if s.rollout_filter_at_random:
            shuffled = self._generator(_CONTROL, step).permutation(s.env_groups)
            return sorted(shuffled[: len(kept)].tolist())
        return kept

    def _validate(self, step: int) -> float:
        history = self._history
        episodes = self._held_out(self._networks.actor, self._task.problems.validation, _VALIDATION)
        history.last_wins = [episode.game.won for episode in episodes]
        if not step:
            history.first_wins = history.last_wins
        history.successes[step] = float(np.mean(history.last_wins))
        history.shown_turns = [
            {
                "episode": number,
                "turn": turn_number,
                "state": turn.shown,
                "reply": self._dialogue.text(turn.reply),
                "reward": round(turn.reward, 6),
                "won": episode.game.won,
            }
            for number, episode in enumerate(episodes[:_SHOWN_EPISODES], start=1)
            for turn_number, turn in enumerate(episode.turns, start=1)
        ]
        self._run.log_eval(
            step,
            success=history.successes[step],
            reward=np.mean([episode.reward for episode in episodes]),
            train_seconds=round(history.seconds, 3),
        )
        return history.successes[step]

    def _held_out(self, network: Network, problems: Sequence[Any], purpose: int) -> list[Episode]:
        temperature, generator = self._settings.val_temperature, self._generator(purpose, 0)
        return self._player.play(network, problems, 1, temperature, generator, _SHOWN_EPISODES)

    def _stop_reason(self) -> str | None:
        if not self._settings.early_stopping:
            return None
        successes = [success for step, success in self._history.successes.items() if step]
        return stop_reason(self._history.spreads, successes)

    def _finish(self, step: int) -> dict[str, float | None]:
        run, history = self._run, self._history
        peak_step = max(history.successes, key=history.successes.__getitem__)
        run.describe(
            peak_step=peak_step, stop_reason=self._stop_reason() or "reached the last step"
        )
        return {
            "success": history.successes[step],
            "initial_success": history.successes.get(0),
            "peak_success": history.successes[peak_step],
            "fresh_success": self._fresh_success(peak_step),
            "blind_success": self._save_tables(),
            "kept_ratio": float(np.mean(history.kept_ratios)),
            "stop_step": step,
            "train_seconds": history.seconds,
        }

    def _fresh_success(self, peak_step: int) -> float | None:
        peak = self._networks.actor if peak_step else self._networks.reference
        if peak_step:
            try:
                peak.load_state_dict(self._run.stored().checkpoint(peak_step)["actor"]["weights"])
            except InputError:  # it was a parent's, which had not kept it
                return None
        fresh = self._held_out(peak, self._task.problems.fresh, _FRESH)
        return float(np.mean([episode.game.won for episode in fresh]))

    def _save_tables(self) -> float:
        """Returns the blind baseline's success."""
        history, blind = self._history, self._task.blind()
        items = {"item": range(len(blind)), "success": history.last_wins, "blind_success": blind}
        items |= {"initial_success": history.first_wins} if history.first_wins else {}
        self._run.save_table("items", pd.DataFrame(items) * 1)
        self._run.save_table("episodes", pd.DataFrame(history.shown_turns))
        return float(np.mean(blind))

    def _record_sources(self) -> None:
        run, s, actor = self._run, self._settings, self._networks.actor
        if not s.is_tiny:
            run.used_from_hub(s.model, hub.revision(hub.model_folder(s.model, "model")))
        if data_source(s) == HUB:
            run.used_from_hub(DATA[s.task][1], hub.revision(data_files(s)[0]))
        run.describe(
            precision=str(actor.dtype).removeprefix("torch."),
            trained_parameters=sum(parameter.numel() for parameter in actor.trained.values()),
        )

    def _generator(self, purpose: int, step: int) -> np.random.Generator:
        return np.random.default_rng([self._run.seed, purpose, step])
