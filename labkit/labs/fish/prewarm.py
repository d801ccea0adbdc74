"""Reading a worst-seeds file, and dealing its predators to the arenas."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

from labkit.envs.fish.starts import Velocity
from labkit.errors import InputError
from labkit.user_text import read_user_text

WORST_SEEDS = "worst_seeds.json"
_FASTEST = 1000


def read_worst_seeds(path: Path) -> list[Velocity]:
    """Each cluster's sample velocity. `path` is the file, or the folder of its run."""
    file = path / WORST_SEEDS if path.is_dir() else path
    place = f"tail_seed_replay_path: {file}"
    try:
        record = json.loads(read_user_text(file))
    except OSError as error:
        raise InputError(f"{place}: cannot be read: {error.strerror}.") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{place}: not valid JSON: {error}.") from None
    clusters = record.get("clusters") if isinstance(record, dict) else record
    if not isinstance(clusters, list):
        raise InputError(f'{place}: expected {{"clusters": [{{"predator_velocity": [vx, vy]}}]}}.')
    velocities = []
    for number, cluster in enumerate(clusters, 1):
        match cluster:
            case {"predator_velocity": [vx, vy]} if all(
                type(part) in (int, float) and abs(part) < _FASTEST for part in (vx, vy)
            ):
                velocities.append((float(vx), float(vy)))
            case _:
                raise InputError(
                    f"{place}: cluster {number} needs a predator_velocity of two numbers, "
                    f"each between −{_FASTEST} and {_FASTEST}."
                )
    return velocities


def from_headings(entries: Sequence[tuple[float, float]]) -> list[Velocity]:
    return [
        (speed * math.cos(math.radians(degrees)), speed * math.sin(math.radians(degrees)))
        for degrees, speed in entries
    ]


def queued(
    velocities: Sequence[Velocity], per_arena: int, arenas: int, arena: int, episode: int
) -> Velocity | None:
    """An arena's entry for its `episode` (from 0): the velocities are cycled and dealt in turn."""
    if not velocities or episode >= per_arena:
        return None
    return velocities[(episode * arenas + arena) % len(velocities)]
