"""Playing a batch of episodes to their ends."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from labkit.labs.rv_filter.episode import Dialogue, Episode
from labkit.labs.rv_filter.games import Game
from labkit.labs.rv_filter.memory import Budget
from labkit.labs.rv_filter.networks import Network
from labkit.labs.rv_filter.sampling import Contexts, sample_replies
from labkit.labs.rv_filter.settings import Settings


class Player:
    def __init__(
        self, start: Callable[[Any, int], Game], dialogue: Dialogue, settings: Settings
    ) -> None:
        self._start, self._dialogue, self._settings = start, dialogue, settings
        self._batch = Budget("rollout_batch_size", settings.rollout_batch_size)

    def play(
        self,
        network: Network,
        problems: Sequence[Any],
        repeats: int,
        temperature: float,
        generator: np.random.Generator,
        watched: int = 0,
    ) -> list[Episode]:
        """`repeats` episodes of each problem in turn. Those of one problem meet the same ice."""
        count = len(problems) * repeats
        seeds = generator.integers(2**62, size=len(problems)).tolist()
        shape = (count, self._settings.max_turns, self._dialogue.max_reply_tokens)
        uniforms = generator.random(shape, dtype=np.float32)

        def play_from(first: int, size: int) -> list[Episode]:
            numbers = range(first, min(first + size, count))
            games = (self._start(problems[n // repeats], seeds[n // repeats]) for n in numbers)
            batch = [
                Episode(game, self._settings, n < watched)
                for n, game in zip(numbers, games, strict=True)
            ]
            self._play(network, batch, uniforms[first : first + size], temperature)
            return batch

        episodes: list[Episode] = []
        with torch.no_grad(), network.active():
            while len(episodes) < count:
                episodes += self._batch.within(functools.partial(play_from, len(episodes)))
        return episodes

    def _play(
        self, network: Network, episodes: list[Episode], uniforms: np.ndarray, temperature: float
    ) -> None:
        dialogue, turns = self._dialogue, self._settings.max_turns
        live = list(range(len(episodes)))
        contexts = None
        for turn in range(turns):
            playing = [episodes[n] for n in live]
            for episode in playing:
                dialogue.prompt(episode)
            whole = [episode.segments[-1].tokens for episode in playing]
            if (
                contexts
                and network.shares_prefixes
                and contexts.width < self._settings.max_model_len
                and all(episode.segments[-1].sampled for episode in playing)  # none began afresh
            ):
                contexts.read([t[n:] for t, n in zip(whole, contexts.lengths, strict=True)])
            else:
                del contexts  # before the next cache is made
                contexts = Contexts(network, whole)
            replies, entropies = sample_replies(
                contexts, uniforms[live, turn], temperature, dialogue.is_finished, turn + 1 == turns
            )
            for episode, reply, entropy in zip(playing, replies, entropies.tolist(), strict=True):
                episode.end_turn(reply, dialogue.actions(episode, reply))
                episode.summed_entropy += entropy
            going = [row for row, episode in enumerate(playing) if not episode.done]
            if not going:
                return
            contexts.keep(going)
            live = [live[row] for row in going]
