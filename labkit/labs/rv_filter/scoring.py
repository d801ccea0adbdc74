"""Log-probabilities, entropies and values of sampled tokens, a micro-batch at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from labkit.labs.rv_filter.episode import Segment
from labkit.labs.rv_filter.networks import Network
from labkit.labs.rv_filter.packing import Pack, pack

_LOGIT_ROWS = 512  # 0.3 GB in float32, for a vocabulary of 152,000


@dataclasses.dataclass(frozen=True)
class Part:
    """The sampled tokens of one micro-batch."""

    network: Network
    hidden: Tensor  # (tokens, width): the states that they were sampled from
    tokens: Tensor
    where: tuple[Tensor, Tensor]  # each one's place in an (episodes, sampled tokens) table

    def values(self) -> Tensor:
        return self.network.output(self.hidden)[:, 0]

    def log_probs(self, temperature: float, with_entropy: bool = False) -> Tensor:
        """(1, tokens), or with a second row of entropies.

        Logits are made in chunks, and made again for the gradient, so only one is ever held.
        """

        def score(hidden: Tensor, tokens: Tensor) -> Tensor:
            log_chances = tempered(self.network.output(hidden), temperature)
            taken = log_chances.gather(1, tokens[:, None]).T
            return torch.cat([taken, entropy(log_chances)[None]]) if with_entropy else taken

        chunks = zip(self.hidden.split(_LOGIT_ROWS), self.tokens.split(_LOGIT_ROWS), strict=True)
        if len(self.tokens) > _LOGIT_ROWS and torch.is_grad_enabled():
            return torch.cat([checkpoint(score, *c, use_reentrant=False) for c in chunks], dim=1)
        return torch.cat([score(*chunk) for chunk in chunks], dim=1)


def tempered(logits: Tensor, temperature: float) -> Tensor:
    """Log-probabilities."""
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def entropy(log_chances: Tensor) -> Tensor:
    return -(log_chances.exp() * log_chances).sum(-1)


class TokenBatch:
    """The sampled tokens of some episodes, as a table of (episodes, most tokens sampled)."""

    def __init__(self, episodes: Sequence[Sequence[Segment]], device: torch.device) -> None:
        self._episodes = episodes
        lengths = torch.tensor([sum(len(s.sampled) for s in episode) for episode in episodes])
        self.mask = (torch.arange(int(lengths.max())) < lengths[:, None]).to(device)

    def parts(self, network: Network, episodes: Sequence[int], budget: int) -> Iterator[Part]:
        """Run the network over these episodes. Call it inside `network.active()`."""
        segments, places = [], []
        for episode in episodes:
            column = 0
            for segment in self._episodes[episode]:
                segments.append(segment)
                places.append((episode, column))
                column += len(segment.sampled)
        inputs = [segment.tokens[: segment.sampled[-1]] for segment in segments]
        width = network.body.config.hidden_size if network.shares_prefixes else None
        for packed in pack(inputs, width, budget):
            facts: list[tuple[int, int, int, int, int]] = []
            for row_number, row in enumerate(packed.rows):
                for number, path in row.paths.items():
                    segment, (episode, column) = segments[number], places[number]
                    nodes = path.tolist()
                    facts += (
                        (row_number, nodes[at - 1], segment.tokens[at], episode, column + n)
                        for n, at in enumerate(segment.sampled)
                    )
            rows, nodes_read, tokens, *where = torch.from_numpy(np.array(facts).T).to(
                network.device
            )
            hidden = _hidden_states(network, packed)[rows, nodes_read]
            yield Part(network, hidden, tokens, (where[0], where[1]))

    def table(self, network: Network, read: Callable[[Part], Tensor], budget: int) -> Tensor:
        """One number for each sampled token, without a gradient."""
        table = torch.zeros(self.mask.shape, device=self.mask.device)
        with torch.no_grad(), network.active():
            for part in self.parts(network, range(len(table)), budget):
                table[part.where] = read(part)
        return table


def _hidden_states(network: Network, packed: Pack) -> Tensor:
    tokens, positions, ends = (
        torch.from_numpy(array).to(network.device)
        for array in (packed.tokens, packed.positions, packed.ends)
    )
    if all(len(row.paths) == 1 for row in packed.rows):  # plain sequences, padded on the right
        return network.run(input_ids=tokens, use_cache=False).last_hidden_state
    order = torch.arange(tokens.shape[1], device=network.device)
    visible = (order <= order[:, None]) & (order[:, None] < ends[:, None, :])
    mask = torch.zeros(visible.shape, dtype=network.dtype, device=network.device)
    mask.masked_fill_(~visible, torch.finfo(network.dtype).min)
    return network.run(
        input_ids=tokens, position_ids=positions, attention_mask=mask[:, None], use_cache=False
    ).last_hidden_state
