"""An episode: the rules of turns and penalties, and the very tokens that were read and sampled."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from labkit.labs.rv_filter.games import Game
from labkit.labs.rv_filter.settings import TaskSettings


@dataclasses.dataclass(slots=True)
class Segment:
    """One context, as the model saw it. An episode starts another when old turns are dropped."""

    tokens: list[int]
    sampled: list[int] = dataclasses.field(default_factory=list)  # positions in `tokens`


@dataclasses.dataclass(slots=True)
class Turn:
    segment: Segment
    prompt_length: int
    shown: str  # the state as text, where it is needed
    reply: Sequence[int] = ()
    actions: Sequence[str] = ()  # those that ran
    reward: float = 0.0


class Episode:
    def __init__(self, game: Game, settings: TaskSettings, watched: bool = False) -> None:
        self.game = game
        self.watched = watched  # a report will show it
        self.segments: list[Segment] = []
        self.turns: list[Turn] = []
        self.actions_left = settings.max_actions
        self.reward = 0.0
        self.summed_entropy = 0.0
        self.broke_format = False
        self._settings = settings

    @property
    def done(self) -> bool:
        out_of_turns = len(self.turns) >= self._settings.max_turns
        return self.game.over or out_of_turns or not self.actions_left

    @property
    def length(self) -> int:
        """Tokens sampled."""
        return sum(len(segment.sampled) for segment in self.segments)

    def begin_turn(self, prompt: list[int], shown: str = "", *, afresh: bool = False) -> None:
        """Add `prompt` to the context, or make it the whole context."""
        if afresh or not self.segments:
            self.segments.append(Segment([]))
        segment = self.segments[-1]
        segment.tokens += prompt
        self.turns.append(Turn(segment, len(segment.tokens), shown))

    def end_turn(self, reply: list[int], actions: Sequence[str]) -> None:
        turn, game = self.turns[-1], self.game
        turn.reply = reply
        turn.segment.sampled += range(turn.prompt_length, turn.prompt_length + len(reply))
        turn.segment.tokens += reply
        ran, faulty = [], not actions
        for action in actions[: self._settings.max_actions_per_turn]:
            if not game.knows(action):
                faulty = True
            elif self.actions_left and not game.over:
                turn.reward += game.act(action)
                self.actions_left -= 1
                ran.append(action)
        turn.actions = ran
        turn.reward -= self._settings.format_penalty * faulty
        self.broke_format |= faulty
        self.reward += turn.reward


class Dialogue(Protocol):
    """A way to talk to a model."""

    max_reply_tokens: int

    def prompt(self, episode: Episode) -> None:
        """Begin the episode's next turn."""

    def is_finished(self, reply: list[int]) -> bool: ...

    def actions(self, episode: Episode, reply: list[int]) -> Sequence[str]: ...

    def reasoning(self, reply: Sequence[int]) -> Sequence[int]:
        """What the collapse diagnostics score."""

    def text(self, reply: Sequence[int]) -> str: ...
