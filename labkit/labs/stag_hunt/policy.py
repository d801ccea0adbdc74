"""What `run.policy()` returns."""

from collections.abc import Mapping

import numpy as np

from labkit.envs.stag_hunt.rules import ACTIONS, PLAYERS, STAY
from labkit.labs.stag_hunt.agent import ABSENT, Agent, Thought
from labkit.labs.stag_hunt.arena import SEAT_ORDER
from labkit.labs.stag_hunt.kernels import sample_actions
from labkit.labs.stag_hunt.settings import Settings
from labkit.runs import StoredRun
from labkit.world_model.stag_hunt import StagHuntModel

_NAMES = [f"player_{seat}" for seat in range(PLAYERS)]


class Policy:
    """Plays `stag_hunt_parallel_env`: every seat after self-play, and player_0 after adaptation."""

    def __init__(self, agent: Agent, settings: Settings, seed: int) -> None:
        self.agent = agent
        self._size, self._rng = settings.rules.observation_size, np.random.default_rng(seed)
        self._cells = settings.rules.cells
        self._last: tuple[np.ndarray, Thought] | None = None

    def __call__(
        self,
        observations: Mapping[str, Mapping[str, np.ndarray]],
        last_actions: Mapping[str, int] | None = None,
    ) -> dict[str, int]:
        """Sampled actions for its own players that are still in play.

        last_actions: what every player did on the step before. Subgoals are inferred from them.
        """
        agent = self.agent
        seen = np.zeros((agent.seats, self._size), np.float32)
        masks = np.tile(np.arange(ACTIONS) == STAY, (agent.seats, 1))
        for seat, name in enumerate(_NAMES[: agent.seats]):
            if name in observations:
                seen[seat] = observations[name]["observation"]
                masks[seat] = observations[name]["action_mask"]
        present = np.flatnonzero(seen[:, : self._cells].any(1))  # not one that has just left
        starting = not seen[:, -1].any()
        by_learner = seen.reshape(agent.learners, -1, self._size)
        thought = agent.think(by_learner, self._memory(starting, last_actions))
        self._last = by_learner, thought
        chosen = sample_actions(thought.logits.numpy(), masks, self._rng)[0].ravel()
        return {_NAMES[seat]: int(chosen[seat]) for seat in present}

    def _memory(self, starting: bool, last_actions: Mapping[str, int] | None) -> np.ndarray:
        agent = self.agent
        if starting or agent.inference is None:
            return agent.blank_memory(1)
        if last_actions is None or self._last is None:
            raise ValueError("An agent with subgoals needs every step, with its last_actions.")
        seen, thought = self._last
        joint = np.array([last_actions.get(name, ABSENT) for name in _NAMES])
        actions = joint[SEAT_ORDER[: agent.seats]].reshape(*seen.shape[:2], PLAYERS)
        return agent.remember(seen, actions, thought, np.zeros(seen.shape[:2], bool))


def restore(run: StoredRun) -> Policy | StagHuntModel:
    settings: Settings = run.settings
    if settings.method == "world_model":
        model = StagHuntModel(settings.rules)
        model.load_state_dict(run.checkpoint()["model"])
        return model
    agent = Agent(settings)
    agent.load_state_dict(run.checkpoint()["agent"])
    return Policy(agent, settings, run.seed)
