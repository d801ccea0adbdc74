"""A supervised reference: it regresses every action's reward on the observation.

PPO sees one action's reward per episode. This sees all of them, so it shows how much of the gap to
the oracle an observation can explain linearly.
"""

import numpy as np

from labkit.labs.rag.outcomes import Outcomes

_PENALTIES = np.logspace(0, 6, 25)


def fit_router(train: Outcomes, seen: np.ndarray, allowed: np.ndarray) -> dict[str, np.ndarray]:
    """Ridge regression, with the penalty chosen by leaving out one training question at a time.
    Under a large one it takes the best fixed action."""
    from sklearn.linear_model import RidgeCV

    reward = train.reward[:, allowed].mean(axis=2)
    # How hard a question is says nothing of which action suits it.
    model = RidgeCV(_PENALTIES).fit(seen, reward - reward.mean(axis=1, keepdims=True))
    return {"weights": model.coef_, "bias": model.intercept_}
