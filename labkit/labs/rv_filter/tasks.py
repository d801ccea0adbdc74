"""The tasks: their rules as the model reads them, their problems, and the blind baseline."""

import dataclasses
import functools
import itertools
import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from labkit import hub
from labkit.datasets.countdown import Puzzle, generated_puzzle, stream_countdown
from labkit.datasets.math_problems import MathProblem, generated_problem, stream_math_problems
from labkit.datasets.webshop import Goal, generated_catalogue, read_webshop
from labkit.envs.grids.frozen_lake import Lake, generate_lake
from labkit.envs.grids.level import MOVES, Level
from labkit.envs.grids.sokoban import Room, generate_room
from labkit.envs.webshop import Shop, Visit
from labkit.files import content_digest
from labkit.labs.rv_filter import blind
from labkit.labs.rv_filter.games import AnswerGame, Game, GridGame, ShopGame
from labkit.labs.rv_filter.problems import Problems, split_generated, split_rows
from labkit.labs.rv_filter.settings import BUILTIN, HUB, Settings, TaskSettings
from labkit.rewards.countdown import countdown_reward

#: By task: the setting that names its data, and the hub's data set and files.
DATA = {
    "countdown": ("countdown_data", "Jiayi-Pan/Countdown-Tasks-3to4", ["data/train-00000*"]),
    "metamathqa": ("math_data", "meta-math/MetaMathQA", ["MetaMathQA-395K.json"]),
    # A third party's mirror: WebShop's authors keep their files on Google Drive.
    "webshop": (
        "webshop_data",
        "YWZBrandon/webshop-data",
        ["items_shuffle_1000.json", "items_ins_v2_1000.json"],
    ),
}
_COUNTDOWN_ROWS = 20_000


@dataclasses.dataclass(frozen=True)
class Task:
    rules: str
    problems: Problems
    start: Callable[[Any, int], Game]  # from a problem and its group's seed
    blind: Callable[[], Sequence[float]]  # a trivial policy's success on each validation problem
    length_hint: int | None = 100  # tokens; None: a bare reply, without reasoning or tags


def load_task(settings: Settings) -> Task:
    files = data_files(settings)
    own = TaskSettings(**settings.model_dump(include=set(TaskSettings.model_fields)))
    return _load(own, settings.val_problems, files, tuple(map(content_digest, files)))


def data_source(settings: Settings) -> str | None:
    return getattr(settings, DATA[settings.task][0]) if settings.task in DATA else None


def data_files(settings: Settings) -> tuple[Path, ...]:
    source = data_source(settings)
    if source is None or source == BUILTIN:
        return ()
    if source == HUB:
        setting, name, patterns = DATA[settings.task]
        return tuple(hub.dataset_files(name, pattern, setting)[0] for pattern in patterns)
    second = settings.webshop_instructions if settings.task == "webshop" else None
    return tuple(Path(name).expanduser() for name in (source, second) if name)


@functools.lru_cache(maxsize=8)
def _load(s: TaskSettings, count: int, files: tuple[Path, ...], versions: tuple[str, ...]) -> Task:
    """`versions` keeps an edited file out of the cache."""
    match s.task:
        case "sokoban" | "frozenlake":
            return _grid(s, count)
        case "countdown":
            return _countdown(count, files)
        case "metamathqa":
            return _math(count, files)
        case "webshop":
            return _webshop(count, files)
    return _largest(count)


def _grid(s: TaskSettings, count: int) -> Task:
    kind: type[Level]
    generate: Callable[[random.Random], Level]
    if s.task == "sokoban":
        kind, generate, success_rate = Room, generate_room, 1.0
        aim = "Push the box onto the target. Walk into the box to push it; you cannot pull it."
    else:
        kind, generate, success_rate = Lake, generate_lake, s.success_rate
        aim = "Cross the frozen lake to the goal without stepping into a hole."
        aim += " The ice is slippery, so you may slide sideways." * (success_rate < 1)
    legend = ", ".join(f"{symbol} {meaning}" for symbol, meaning in kind.legend.items())
    rules = (
        f"{aim}\nSymbols: {legend}.\nActions: {', '.join(MOVES)}. Give up to "
        f"{s.max_actions_per_turn} in a turn, separated by ||, as in <answer>Up || Left</answer>."
    )
    problems = split_generated(generate, lambda level: level, count)
    moves = min(s.max_actions, s.max_turns * s.max_actions_per_turn)
    return Task(
        rules,
        problems,
        lambda level, seed: GridGame(level, success_rate, seed),
        functools.cache(lambda: blind.best_fixed_moves(problems, moves, success_rate)),
    )


def _countdown(count: int, files: Sequence[Path]) -> Task:
    def key(puzzle: Puzzle) -> tuple[int, ...]:
        return (puzzle.target, *sorted(puzzle.nums))

    def start(puzzle: Puzzle, seed: int) -> Game:
        question = f"Numbers: {', '.join(map(str, puzzle.nums))}. Target: {puzzle.target}."
        return AnswerGame(question, lambda text: countdown_reward(text, puzzle.nums, puzzle.target))

    if files:
        rows = itertools.islice(stream_countdown(files[0]), _COUNTDOWN_ROWS)
        source = f"{files[0]}, counting those that plus and minus solve,"
        problems = split_rows((row for row in rows if row.needs_only_signs), key, count, source)
    else:
        problems = split_generated(generated_puzzle, key, count)
    rules = (
        "Write an expression that equals the target and uses each number exactly once, with "
        "+ - * / and brackets. Give the expression alone, as in <answer>7 + 5 - 2</answer>."
    )
    return Task(rules, problems, start, lambda: blind.best_constant(map(key, problems.validation)))


def _math(count: int, files: Sequence[Path]) -> Task:
    def key(problem: MathProblem) -> str:
        return " ".join(problem.original.casefold().split())

    def start(problem: MathProblem, seed: int) -> Game:
        return AnswerGame(problem.question, lambda text: float(problem.is_solved_by(text)))

    if files:
        problems = split_rows(stream_math_problems(files[0]), key, count, str(files[0]))
    else:
        problems = split_generated(generated_problem, key, count)
    rules = "Solve the math problem. Give the final answer alone, as in <answer>12</answer>."
    answers = [problem.answer for problem in problems.validation]
    return Task(rules, problems, start, lambda: blind.best_constant(answers), length_hint=200)


def _webshop(count: int, files: Sequence[Path]) -> Task:
    catalogue = read_webshop(*files) if files else generated_catalogue()
    shop = Shop(catalogue.products)

    def start(goal: Goal, seed: int) -> ShopGame:
        return ShopGame(Visit(shop, goal))

    def wins_blind() -> list[float]:
        return [blind.buys_first_result(Visit(shop, goal)) for goal in problems.validation]

    source = str(files[0]) if files else "The built-in shop"
    problems = split_rows(catalogue.goals, lambda goal: goal.instruction, count, source)
    rules = (
        "You are shopping online. Buy the product that meets the instruction, with the right "
        "options chosen. Take one of the page's available actions in each turn, as in "
        "<answer>search[red mug]</answer> or <answer>click[buy now]</answer>."
    )
    return Task(rules, problems, start, wins_blind, length_hint=200)


def _largest(count: int) -> Task:
    def start(numbers: tuple[int, ...], seed: int) -> Game:
        def score(reply: str) -> float:
            first = re.search(r"[0-9]{1,9}", reply)
            named = int(first[0]) if first else None
            return (named == max(numbers)) + 0.2 * (named in numbers)

        return AnswerGame("Which is largest: {}, {} or {}? Number only.".format(*numbers), score)

    problems = split_generated(lambda g: tuple(g.sample(range(10, 100), 3)), frozenset, count)
    answers = [max(numbers) for numbers in problems.validation]
    return Task(
        "Answer briefly.", problems, start, lambda: blind.best_constant(answers), length_hint=None
    )
