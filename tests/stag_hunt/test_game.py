import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pettingzoo.test import parallel_api_test, parallel_seed_test
from stag_hunt.plain_game import PlainGame
from support import golden

from labkit import InputError
from labkit.envs import stag_hunt_parallel_env
from labkit.envs.stag_hunt.game import StagHunt, legal_actions, live_players, observe
from labkit.envs.stag_hunt.rules import (
    HARE,
    HUNT_HARE,
    HUNT_STAG,
    PRESETS,
    PREY,
    SCRIPTS,
    STAG,
    STAY,
    UP,
    Rules,
)
from labkit.envs.stag_hunt.scripts import scripted_returns

CROWDED = [Rules(2, 1, 2, 6), Rules(3, 2, 4, 12, steps_after_first_catch=2)]


def plain_copy(board, rules):
    def places(cells):
        return [divmod(int(cell), rules.grid) for cell in cells]

    stags, hares = (places(np.flatnonzero(board[PREY:] == kind)) for kind in (STAG, HARE))
    return PlainGame(rules, places(board[:4]), stags, hares)


def busy_actions(rng, games):
    """Any action, legal or not, but mostly hunts."""
    return rng.choice(7, (games, 4), p=[0.1] * 4 + [0.05, 0.4, 0.15])


@given(st.sampled_from([*PRESETS.values(), *CROWDED]), st.integers(0, 2**32))
def test_the_game_agrees_with_the_plain_one(rules, seed):
    rng = np.random.default_rng(seed)
    game = StagHunt(rules, 3, rng)
    plains = [plain_copy(board, rules) for board in game.boards]
    for _ in range(rules.max_steps + 1):
        actions = busy_actions(rng, 3)
        rewards, dones = game.step(actions)
        seen, masks = observe(game.boards, rules), legal_actions(game.boards, rules)
        for n, plain in enumerate(plains):
            earned, ended = plain.step(actions[n].tolist())
            assert np.allclose(rewards[n], earned) and dones[n].tolist() == ended
            assert np.allclose(seen[:, n], [plain.observe(seat) for seat in range(4)])
            assert masks[:, n].tolist() == [plain.legal(seat) for seat in range(4)]
            assert live_players(game.boards)[n].any() != plain.over


@given(st.permutations(range(4)), st.integers(0, 2**32))
def test_swapping_seats_swaps_the_outcome_and_nothing_else(order, seed):
    game, swapped = (StagHunt(CROWDED[0], 16, np.random.default_rng(seed)) for _ in range(2))
    swapped.boards[:, :4] = game.boards[:, order]
    for _ in range(6):
        actions = busy_actions(game.rng, 16)
        for ours, theirs in zip(game.step(actions), swapped.step(actions[:, order]), strict=True):
            assert (ours[:, order] == theirs).all()
    assert (game.boards[:, 4:] == swapped.boards[:, 4:]).all()


@pytest.mark.parametrize("script", range(len(SCRIPTS)), ids=SCRIPTS)
def test_four_copies_of_a_script_score_alike(script):
    returns = scripted_returns("default", np.array(script), 20_000, np.random.default_rng(0))
    leads = returns - returns.mean(1, keepdims=True)
    assert (abs(leads.mean(0)) < 4 * leads.std(0) / len(leads) ** 0.5).all()


@pytest.mark.parametrize(
    ("prey", "actions", "expected"),
    [
        (STAG, [HUNT_STAG, STAY, STAY, STAY], [0, 0, 0, 0]),
        (STAG, [HUNT_STAG, HUNT_HARE, UP, HUNT_STAG], [5, 0, 0, 5]),
        (STAG, [HUNT_STAG] * 4, [2.5] * 4),
        (HARE, [STAY, HUNT_HARE, HUNT_HARE, HUNT_STAG], [0, 0.5, 0.5, 0]),
    ],
)
def test_hunters_on_one_cell_split_the_prize(prey, actions, expected):
    game = StagHunt("default", 1, np.random.default_rng(0))
    game.boards[0, :4] = np.argmax(game.boards[0, PREY:] == prey)
    rewards, dones = game.step(np.array([actions]))
    assert rewards[0].tolist() == expected
    assert dones[0].tolist() == [reward > 0 for reward in expected]


@pytest.mark.parametrize("preset", PRESETS)
def test_scripted_returns_match_the_reference(preset):
    reference = golden("stag_hunt_returns.json")["scripted"][preset]
    rng, episodes = np.random.default_rng(0), 10_000 if preset == "default" else 4000

    def check(returns, expected):
        error = np.hypot(returns.std() / episodes**0.5, expected["se"])
        assert abs(returns.mean() - expected["mean"]) <= 4 * error + 0.001

    names = ["NS", "NH", "Random", "Patient"]
    for own, name in enumerate(names):
        team = scripted_returns(preset, np.array(own), episodes, rng)
        check(team.mean(1), reference["four_copies_mean_return"][name])
        for other in range(3):
            returns = scripted_returns(preset, np.array([own] + [other] * 3), episodes, rng)
            check(returns[:, 0], reference["focal_return"][name][f"3x{names[other]}"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("preset", PRESETS)
def test_pettingzoos_own_tests_pass(preset):
    parallel_api_test(stag_hunt_parallel_env(preset), num_cycles=200)
    parallel_seed_test(lambda: stag_hunt_parallel_env(preset))


def test_rendering_follows_the_board():
    env = stag_hunt_parallel_env(render_mode="rgb_array")
    pictures = [(env.reset(seed=seed), env.render())[1] for seed in (0, 0, 1)]
    assert pictures[0].shape == (360, 320, 3)
    assert (pictures[0] == pictures[1]).all() and (pictures[0] != pictures[2]).any()


def test_bad_input_is_named():
    with pytest.raises(InputError, match="hop_4h1s"):
        stag_hunt_parallel_env("hop4h1s")
    with pytest.raises(InputError, match="don't fit"):
        Rules(grid=2)
    env = stag_hunt_parallel_env()
    with pytest.raises(RuntimeError, match="reset"):
        env.step({})
    env.reset(seed=0)
    with pytest.raises(InputError, match="player_2 needs an action from 0 to 6; got 7"):
        env.step(dict.fromkeys(env.agents, STAY) | {"player_2": 7})
    with pytest.raises(ValueError, match="shape"):
        StagHunt("default", 2, np.random.default_rng(0)).step(np.zeros((3, 4), int))
