"""Deaths on step one, and the predators that cause them, beside how common those predators are."""

from typing import Any

import numpy as np
import pandas as pd

from labkit.labs.fish.evaluation import Episodes

HEADING_BIN, SPEED_BIN = 30, 0.4
WORST_CLUSTERS = 6
_BINS = ["heading_from", "speed_from"]


def first_step(episodes: Episodes, actions: np.ndarray) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each episode, and one for each fish captured, with the predator after the step."""
    arenas = episodes.begin()
    doomed, rolled = arenas.doomed(), _polar(arenas.predator)
    captured = arenas.move(actions)
    predators = pd.DataFrame(
        arenas.predator, columns=[f"predator_{part}" for part in ("x", "y", "vx", "vy")]
    ).assign(**_polar(arenas.predator))
    predators.insert(0, "episode_seed", episodes.seeds)
    episode, fish = np.nonzero(captured)
    x, y = arenas.fish[episode, fish, :2].T
    starts = predators.assign(
        deaths=captured.sum(axis=1),
        doomed=doomed,
        **{f"pre_roll_{name}": values for name, values in rolled.items()},
    )
    return starts, predators.iloc[episode].assign(fish=fish, x=x, y=y)


def clusters(starts: pd.DataFrame) -> pd.DataFrame:
    """Predators by heading and speed, ranked by deaths. `base_rate` is their share of episodes,
    and the velocity is that of the bin's deadliest predator."""
    binned = starts.assign(
        heading_from=(starts["heading"] // HEADING_BIN * HEADING_BIN).astype(int),
        speed_from=(starts["speed"] // SPEED_BIN * SPEED_BIN).round(6),
    ).sort_values("deaths", ascending=False, kind="stable")
    table = binned.groupby(_BINS, as_index=False).agg(
        deaths=("deaths", "sum"),
        episodes=("deaths", "size"),
        predator_vx=("predator_vx", "first"),
        predator_vy=("predator_vy", "first"),
    )
    table.insert(4, "share", table["deaths"] / max(table["deaths"].sum(), 1))
    table.insert(5, "base_rate", table["episodes"] / len(starts))
    return table.sort_values("deaths", ascending=False, kind="stable", ignore_index=True)


def worst_seeds(ranked: pd.DataFrame) -> dict[str, Any]:
    """The content of worst_seeds.json."""
    worst = ranked[ranked["deaths"] > 0].head(WORST_CLUSTERS).to_dict("records")
    return {
        "clusters": [
            {
                **{name: row[name] for name in (*_BINS, "deaths", "share", "base_rate")},
                "predator_velocity": [row["predator_vx"], row["predator_vy"]],
            }
            for row in worst
        ]
    }


def pre_roll_statistics(starts: pd.DataFrame) -> pd.DataFrame:
    """The predator's heading, not its position, as pre-roll leaves it."""
    edges = np.arange(0, 360, HEADING_BIN)
    speeds = starts["pre_roll_speed"].groupby(
        (starts["pre_roll_heading"] // HEADING_BIN * HEADING_BIN).astype(int)
    )
    table = speeds.agg(episodes="size", mean_speed="mean", top_speed="max").reindex(edges)
    table["episodes"] = table["episodes"].fillna(0).astype(int)
    return table.assign(share=table["episodes"] / len(starts)).reset_index(names="heading_from")


def survival_ceiling(starts: pd.DataFrame, num_fish: int) -> "pd.Series[float]":
    return 1 - starts["doomed"] / num_fish


def _polar(predators: np.ndarray) -> dict[str, np.ndarray]:
    vx, vy = predators[:, 2], predators[:, 3]
    # Twice: the remainder of a tiny negative angle rounds to 360.
    return {"heading": np.degrees(np.arctan2(vy, vx)) % 360 % 360, "speed": np.hypot(vx, vy)}
