"""One stag hunt in plain Python: the tests' oracle, and the benchmark's peer.

It shares no code with the compiled game.
"""

MOVES = {0: (-1, 0), 1: (1, 0), 2: (0, -1), 3: (0, 1)}
STAY, HUNT_STAG, HUNT_HARE = 4, 5, 6


class PlainGame:
    """Places are (row, column). `players` maps the seats still on the board to theirs."""

    def __init__(self, rules, players, stags, hares):
        self.rules, self.time, self.deadline = rules, 0, rules.max_steps
        self.players = dict(enumerate(players))
        self.prey = {HUNT_STAG: set(stags), HUNT_HARE: set(hares)}

    @classmethod
    def dealt(cls, rules, random):
        places = [divmod(cell, rules.grid) for cell in range(rules.cells)]
        prey = random.sample(places, rules.stags + rules.hares)
        return cls(rules, random.sample(places, 4), prey[: rules.stags], prey[rules.stags :])

    @property
    def over(self):
        return not self.players or self.time >= self.deadline

    def legal(self, seat):
        if seat not in self.players:
            return [action == STAY for action in range(7)]
        row, column = place = self.players[seat]
        size = self.rules.grid
        moves = [
            0 <= row + down < size and 0 <= column + right < size for down, right in MOVES.values()
        ]
        return [*moves, True, place in self.prey[HUNT_STAG], place in self.prey[HUNT_HARE]]

    def observe(self, seat):
        size = self.rules.grid
        seats = [(seat + offset) % 4 for offset in range(4)]
        planes = [[self.players[other]] if other in self.players else [] for other in seats]
        planes += [[], self.prey[HUNT_STAG], self.prey[HUNT_HARE]]
        seen = [0.0] * (len(planes) * size * size)
        for plane, places in enumerate(planes):
            for row, column in places:
                seen[(plane * size + row) * size + column] = 1.0
        return [*seen, self.time / self.rules.max_steps]

    def step(self, actions):
        """Each seat's reward, and whether this was its last step."""
        rewards, dones, hunts = [0.0] * 4, [False] * 4, {}
        if self.over:
            return rewards, dones
        self.time += 1
        for seat, (row, column) in self.players.items():
            action = actions[seat] if self.legal(seat)[actions[seat]] else STAY
            if action in MOVES:
                self.players[seat] = (row + MOVES[action][0], column + MOVES[action][1])
            elif action != STAY:
                hunts.setdefault((action, (row, column)), []).append(seat)
        for (hunt, place), hunters in hunts.items():
            if hunt == HUNT_STAG and len(hunters) == 1:
                continue
            prize = self.rules.stag_reward if hunt == HUNT_STAG else self.rules.hare_reward
            self.prey[hunt].remove(place)
            for seat in hunters:
                rewards[seat], dones[seat] = prize / len(hunters), True
                del self.players[seat]
            if self.rules.steps_after_first_catch is not None:
                self.deadline = min(self.deadline, self.time + self.rules.steps_after_first_catch)
        if self.time >= self.deadline:
            for seat in self.players:
                dones[seat] = True
        return rewards, dones
