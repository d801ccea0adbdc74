"""The actions: 8 ways to retrieve, each read at 4 temperatures; and the same with two queries."""

import itertools
from typing import NamedTuple

TOP_KS = (5, 10, 20, 50)
TEMPERATURES = (0.0, 0.3, 0.7, 1.0)


class Action(NamedTuple):
    top_k: int
    rerank_on: bool
    temperature: float
    multi_query: bool = False

    def __str__(self) -> str:
        reranking = "reranked" if self.rerank_on else "not reranked"
        queries = ", two queries" * self.multi_query
        return f"top {self.top_k}, {reranking}, temperature {self.temperature:g}{queries}"


#: (top_k, rerank_on). Each gives one prompt per question.
RETRIEVALS = tuple(itertools.product(TOP_KS, (False, True)))
#: An action's number is its retrieval's number times 4, plus its temperature's.
ACTIONS = tuple(Action(*retrieval, t) for retrieval in RETRIEVALS for t in TEMPERATURES)
#: Those 32, and then the same with two queries.
ALL_ACTIONS = (*ACTIONS, *(action._replace(multi_query=True) for action in ACTIONS))
#: The cheapest action, whose answer the `draft` observation looks at.
DRAFT = ACTIONS[0]
