"""The text conversation, for any pretrained causal model.

Sampled token ids are appended as they are and never tokenised again, because a chat template may
rewrite earlier replies. The template is rendered once, to learn what stands between messages.
"""

import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2

from labkit.errors import InputError
from labkit.labs.rv_filter.episode import Episode
from labkit.labs.rv_filter.settings import Settings
from labkit.labs.rv_filter.tasks import Task

_PREFILL, _CLOSING = "<think>", "</answer>"
_FIRST, _REPLY, _NEXT = "FIRSTMESSAGE", "MODELREPLY", "NEXTMESSAGE"
_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n"
    "{% endfor %}Assistant:"
)
_LEAST_MESSAGE_TOKENS = 32
_ANSWER = re.compile(r"</think>\s*<answer>(.*?)</answer>", re.DOTALL)


def parse_actions(reply: str) -> list[str]:
    """The actions in the first <think>...</think><answer>...</answer>; none if there is none."""
    match = _ANSWER.search(reply.partition(_PREFILL)[2])
    return [action for part in match[1].split("||") if (action := part.strip())] if match else []


class Conversation:
    def __init__(
        self, tokenizer: Any, end_tokens: Iterable[int], task: Task, settings: Settings
    ) -> None:
        self.max_reply_tokens = settings.max_reply_tokens
        self._tokenizer, self._task = tokenizer, task
        self._room = settings.max_model_len - settings.max_reply_tokens
        self._prefill = _PREFILL if task.length_hint else ""
        opening, between, before_reply = _template_parts(tokenizer, task.rules)
        self._opening, self._between = self._encode(opening), self._encode(between)
        self._before_reply = self._encode(before_reply + self._prefill)
        self._room_for_message = self._room - len(self._opening) - len(self._before_reply)
        if self._room_for_message < _LEAST_MESSAGE_TOKENS:
            least = settings.max_model_len - self._room_for_message + _LEAST_MESSAGE_TOKENS
            raise InputError(f"max_model_len: the rules and one turn need at least {least}.")
        special = {n: t.content for n, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._special = sorted(special.values(), key=len, reverse=True)
        self._ends = {*end_tokens, tokenizer.eos_token_id, *special.keys() & self._between[:1]}
        self._message_tokens = functools.lru_cache(maxsize=4096)(self._encode_message)
        self._may_close = functools.cache(lambda token: ">" in tokenizer.decode([token]))

    def prompt(self, episode: Episode) -> None:
        message = self._message(episode)
        if episode.turns:
            added = self._after(episode.turns[-1].reply) + self._message_tokens(message)
            if len(episode.segments[-1].tokens) + len(added) <= self._room:
                episode.begin_turn(added, message)
                return
        context = self._message_tokens(message)
        for turn in reversed(episode.turns):
            earlier = [*self._message_tokens(turn.shown), *turn.reply, *self._after(turn.reply)]
            if len(self._opening) + len(earlier) + len(context) > self._room:
                break
            context = earlier + context
        episode.begin_turn(self._opening + context, message, afresh=True)

    def is_finished(self, reply: list[int]) -> bool:
        if reply[-1] in self._ends:
            return True
        # Only the first answer counts, so whatever followed it would be wasted.
        closes = self._prefill and self._may_close(reply[-1])
        return bool(closes and _CLOSING in self._tokenizer.decode(reply[-len(_CLOSING) :]))

    def actions(self, episode: Episode, reply: list[int]) -> Sequence[str]:
        text = self.text(reply)
        return parse_actions(text) if self._prefill else [text] * bool(text.strip())

    def reasoning(self, reply: Sequence[int]) -> Sequence[int]:
        if not self._prefill:
            return reply
        thought, closed, _ = self.text(reply).removeprefix(_PREFILL).partition("</think>")
        return self._encode(thought.rstrip()) if closed and thought.strip() else ()

    def text(self, reply: Sequence[int]) -> str:
        return self._prefill + self._tokenizer.decode([t for t in reply if t not in self._ends])

    def _message(self, episode: Episode) -> str:
        if not self._task.length_hint:
            return episode.game.view()
        lines = []
        if episode.turns:
            last = episode.turns[-1]
            lines.append(f"Reward: {last.reward:g}")
            lines += ["Your last reply held no valid action."] * (not last.actions)
        lines += [
            f"Turn {len(episode.turns) + 1}. State:",
            episode.game.view(),
            f"Actions left: {episode.actions_left}. Reply in exactly this form, in at most "
            f"{self._task.length_hint} tokens: <think>your reasoning</think>"
            "<answer>your answer</answer>",
        ]
        return "\n".join(lines)

    def _after(self, reply: Sequence[int]) -> list[int]:
        """From a reply to the next message, without ending the reply twice."""
        return self._between[1:] if self._between[:1] == [reply[-1]] else self._between

    def _encode_message(self, message: str) -> list[int]:
        for token in self._special:  # a problem's text must not be able to end its own message
            message = message.replace(token, f"{token[0]} {token[1:]}")
        tokens, room = self._encode(message), self._room_for_message
        if len(tokens) > room:  # the question comes first and the reply's form last
            tokens = tokens[: room - room // 2] + tokens[-(room // 2) :]
        return tokens + self._before_reply

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _template_parts(tokenizer: Any, rules: str) -> tuple[str, str, str]:
    """The text before the first message, from a reply to the next message, and before a reply."""

    def render(*opening: tuple[str, str]) -> str:
        turns = (*opening, ("assistant", _REPLY), ("user", _NEXT))
        return tokenizer.apply_chat_template(
            [{"role": role, "content": content} for role, content in turns],
            chat_template=None if tokenizer.chat_template else _PLAIN_TEMPLATE,
            tokenize=False,
            add_generation_prompt=True,
            date_string="26 Jul 2024",  # Llama's template would put in today's
        )

    try:
        text = render(("system", rules), ("user", _FIRST))
    except jinja2.TemplateError:  # it has no system role
        text = render(("user", f"{rules}\n\n{_FIRST}"))
    between, _, before_reply = text.partition(_REPLY)[2].partition(_NEXT)
    return text.partition(_FIRST)[0], between, before_reply
