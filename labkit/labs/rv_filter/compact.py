"""Compact tokens, with which tiny models learn on a CPU: one token for each fact and each action.

The first token ids are the actions, and the model's output covers only those.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from labkit.datasets.webshop import SAMPLE_ATTRIBUTES, SAMPLE_COLOURS, SAMPLE_KINDS, Product
from labkit.envs.grids.frozen_lake import Lake
from labkit.envs.grids.level import MOVES
from labkit.envs.grids.sokoban import INNER_CELLS, Room
from labkit.envs.webshop import BACK, BUY
from labkit.labs.rv_filter.episode import Episode
from labkit.labs.rv_filter.settings import TaskSettings

_LISTED = ("result 1", "result 2", "result 3")


class CompactDialogue:
    """Each turn is a few facts, then exactly as many action tokens as a turn allows."""

    def __init__(
        self, settings: TaskSettings, actions: Sequence[str], facts: Sequence[Any]
    ) -> None:
        self.max_reply_tokens = settings.max_actions_per_turn
        self.action_names = actions
        self.vocabulary = {word: token for token, word in enumerate([*actions, "start", *facts])}

    def prompt(self, episode: Episode) -> None:
        facts = self._changing(episode.game)
        if not episode.turns:
            facts = ["start", *self._lasting(episode.game), *facts]
        shown = episode.game.view() if episode.watched else ""
        episode.begin_turn([self.vocabulary[fact] for fact in facts], shown)

    def is_finished(self, reply: list[int]) -> bool:
        return False

    def actions(self, episode: Episode, reply: list[int]) -> Sequence[str]:
        return [self.action_names[token] for token in reply]

    def reasoning(self, reply: Sequence[int]) -> Sequence[int]:
        """There is none, so the diagnostics score the actions."""
        return reply

    def text(self, reply: Sequence[int]) -> str:
        return " || ".join(self.action_names[token] for token in reply)

    def _lasting(self, game: Any) -> list[Any]:
        raise NotImplementedError

    def _changing(self, game: Any) -> list[Any]:
        raise NotImplementedError


class _LakeDialogue(CompactDialogue):
    """A fact is a thing and its cell."""

    def __init__(self, settings: TaskSettings) -> None:
        facts = itertools.product(("hole", "goal", "player"), range(Lake.size**2))
        super().__init__(settings, MOVES, list(facts))

    def _lasting(self, game: Any) -> list[Any]:
        return [("hole", cell) for cell in game.level.holes]

    def _changing(self, game: Any) -> list[Any]:
        return [("goal", game.level.goal), ("player", game.state[0])]


class _RoomDialogue(CompactDialogue):
    """The box and target are given as offsets. From their cells, learning takes far longer."""

    def __init__(self, settings: TaskSettings) -> None:
        offsets = sorted({_offset(cell, other) for cell in INNER_CELLS for other in INNER_CELLS})
        facts = [
            *itertools.product(("wall", "player"), INNER_CELLS),
            *itertools.product(("box to target", "player to box"), offsets),
        ]
        super().__init__(settings, MOVES, facts)

    def _lasting(self, game: Any) -> list[Any]:
        return [("wall", cell) for cell in INNER_CELLS if cell not in game.level.floor]

    def _changing(self, game: Any) -> list[Any]:
        player, box = game.state
        return [
            ("player", player),
            ("box to target", _offset(box, game.level.target)),
            ("player to box", _offset(player, box)),
        ]


def _offset(cell: int, other: int) -> tuple[int, int]:
    return other // Room.size - cell // Room.size, other % Room.size - cell % Room.size


class _ShopDialogue(CompactDialogue):
    """For the built-in shop. The model writes no query: search looks for the instruction."""

    def __init__(self, settings: TaskSettings) -> None:
        words = (*SAMPLE_KINDS, *SAMPLE_ATTRIBUTES, *SAMPLE_COLOURS)
        facts = [
            *((role, word) for role in ("wanted", "seen") for word in words),
            *("search page", "results page", "product page"),
        ]
        super().__init__(settings, ("search", *_LISTED, *SAMPLE_COLOURS, BUY, BACK), facts)

    def actions(self, episode: Episode, reply: list[int]) -> Sequence[str]:
        game: Any = episode.game
        visit = game.visit
        labels = dict(zip(_LISTED, (product.asin for product in visit.listed), strict=False))
        return [
            f"search[{visit.goal.instruction}]"
            if name == "search"
            else f"click[{labels.get(name, name)}]"
            for name in super().actions(episode, reply)
        ]

    def _lasting(self, game: Any) -> list[Any]:
        goal = game.visit.goal
        return [("wanted", word) for word in (*_words(goal.product), goal.options[0][1])]

    def _changing(self, game: Any) -> list[Any]:
        visit = game.visit
        if visit.product is None:
            return ["search page" if visit.results is None else "results page"]
        seen = (*_words(visit.product), *visit.chosen.values())
        return [*(("seen", word) for word in seen), "product page"]


def _words(product: Product) -> tuple[str, ...]:
    return (*product.attributes, product.query)


def compact_dialogue(settings: TaskSettings) -> CompactDialogue:
    kinds = {"frozenlake": _LakeDialogue, "sokoban": _RoomDialogue, "webshop": _ShopDialogue}
    return kinds[settings.task](settings)
