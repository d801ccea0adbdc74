"""The retrievers and the reranker, alone."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import ROOT, shared_file, train

from labkit import InputError, InputWarning, hub
from labkit.datasets import read_hotpotqa
from labkit.datasets.fictional_qa import fictional_questions
from labkit.envs.rag.retrieval import (
    Bm25,
    Dense,
    Embedder,
    Hybrid,
    Passage,
    RankBm25,
    Reranker,
    SearchResults,
    relevant_label,
    search_twice,
    search_words,
)
from labkit.labs import find_lab
from labkit.labs.rag import Settings
from labkit.labs.rag.pipeline import make_retriever, pool_passages

QUESTIONS = list(fictional_questions(20))
LONG = "The clerk stamps the invoice and files it in a grey drawer. " * 30


def untitled(*texts):
    return [Passage("", text) for text in texts]


def copy_model(name, folder):
    return shutil.copytree(hub.model_folder(name, "model"), folder)


def update_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture(scope="module")
def embedder():
    return Embedder(Settings().embedder)


@pytest.mark.parametrize("retriever", ["bm25", "rank_bm25", "dense", "hybrid"])
def test_each_retriever_finds_the_gold_articles(retriever):
    passages = pool_passages(QUESTIONS, "paragraphs")
    index = make_retriever(passages, Settings(retriever=retriever), "cpu")
    titles = [{p.title for p in index.search(q.question, 10).passages} for q in QUESTIONS]
    assert all(len(found) == 10 for found in titles)
    hits = sum(len(q.gold_titles & found) for q, found in zip(QUESTIONS, titles, strict=True))
    assert hits / 40 > 0.7  # Chance would give 0.08.


def test_bm25_finds_real_gold_paragraphs():
    questions = read_hotpotqa(shared_file("data/hotpotqa/hotpot_real.json"))[:300]
    index = Bm25(pool_passages(questions, "paragraphs"))
    found = [
        len(q.gold_titles & {p.title for p in index.search(q.question, 10)[0]}) for q in questions
    ]
    assert sum(found) / (2 * len(questions)) > 0.8


@pytest.mark.parametrize("kind", [Bm25, RankBm25])
@pytest.mark.parametrize(
    ("query", "texts"),
    [
        ("Which has vitamin K?", ["Milk has vitamin D.", "Kale has vitamin K."]),
        ("Is vitamin A good?", ["A vitamin is good.", "Good carrots have vitamin A in them."]),
        ("Who flew Apollo 8?", ["Apollo 9 flew.", "Apollo 8 flew."]),
        ("Who made C++?", ["He made C#.", "He made C.", "He made C++."]),
        ("图书馆几点开门？", ["食堂的午饭有米饭。", "学校的图书馆八点开门。"]),
        ("猫はどこ", ["犬が走る。", "黒い猫が寝る。"]),
        ("도서관은 어디?", ["식당이 크다.", "도서관이 크다."]),
        ("ห้องสมุดเปิดกี่โมง", ["โรงอาหารมีข้าว", "ห้องสมุดของโรงเรียน"]),
        ("किताब कहाँ", ["कुत्ता बड़ा", "किताब मेज़ पर"]),
        ("Where is Zu\u0308rich?", ["Bern is here.", "ZÜRICH is here."]),
        ("Any otters?", ["Crows nest.", "Moles dig.", "Otters sleep all day.", "Otters swim."]),
    ],
)
def test_the_passage_that_was_asked_about_comes_first(kind, query, texts):
    found, scores = kind(untitled(*texts)).search(query, 2)
    assert found[0].body == texts[-1]
    assert scores[0] > scores[1]


def test_grammar_is_not_searched_for():
    assert search_words("A cat's toy isn’t in the box.") == ["cat", "toy", "isn", "box"]


@pytest.mark.parametrize("query", ["", "the of", "zzzz"])
def test_a_query_that_matches_nothing_still_gets_passages(query):
    passages = pool_passages(fictional_questions(1), "sentences")
    found, scores = Bm25(passages).search(query, 50)
    assert found == passages
    assert not scores.any()


def test_a_second_query_follows_the_lead_of_the_first_passage():
    filler = [Passage(f"Other {n}", "An author was born somewhere.") for n in range(20)]
    first, second = Passage("Zorn", "Its author is Quill Vane."), Passage("Quill Vane", "From Ely.")
    index, question = Bm25([*filler, first, second]), "Where was the author of Zorn born?"
    assert second not in index.search(question, 5).passages
    assert {first, second} <= {*search_twice(index, question, 5)}


def test_hybrid_adds_reciprocal_ranks():
    class Listing:
        def __init__(self, order):
            self.search = lambda query, count: SearchResults(list(order), None)

    found = Hybrid(Listing("abc"), Listing("cbd")).search("", 3)
    assert found.passages == ["c", "b", "a"]
    assert found.scores == pytest.approx([1 / 63 + 1 / 61, 2 / 62, 1 / 61])


def test_searching_never_imports_jax(tmp_path):
    (tmp_path / "jax").mkdir()
    (tmp_path / "jax/__init__.py").write_text("print('JAX was imported')")
    (tmp_path / "jax/lax.py").write_text("def top_k(*_): print('JAX ran')")
    script = f"""
import sys
sys.path.append({str(ROOT)!r})
from labkit.envs.rag.retrieval import Bm25, Passage
print(Bm25([Passage("", "otter")]).search("otter", 1).passages[0].body)
import jax
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.stdout.decode().splitlines() == ["otter", "JAX was imported"], done.stderr


def test_only_one_module_imports_bm25s():
    files = [f for f in (ROOT / "labkit").rglob("*.py") if b"import bm25s" in f.read_bytes()]
    assert files == [ROOT / "labkit/envs/bm25.py"]


def test_macos_searches_alike_without_faiss(embedder, monkeypatch):
    passages, query = pool_passages(QUESTIONS[:3], "paragraphs"), QUESTIONS[0].question
    vectors = embedder.embed_passages([passage.text for passage in passages])
    expected = Dense(passages, embedder, vectors).search(query, 5)
    with monkeypatch.context() as macos:
        macos.setattr(sys, "platform", "darwin")
        macos.setitem(sys.modules, "faiss", None)
        index = Dense(passages, embedder, vectors)
    found = index.search(query, 5)
    assert found.passages == expected.passages
    assert found.scores == pytest.approx(expected.scores, abs=1e-6)


@pytest.mark.parametrize(
    ("config", "query", "passage"),
    [
        ({"prompts": {"query": "ask: ", "passage": "read: "}}, "ask: x", "read: x"),
        ({"prompts": {"all": "both: "}, "default_prompt_name": "all"}, "both: x", "both: x"),
    ],
)
def test_an_embedder_gets_its_prompts(embedder, tmp_path, config, query, passage):
    folder = copy_model(Settings().embedder, tmp_path / "model")
    update_json(folder / "config_sentence_transformers.json", **config)
    prompted = Embedder(folder)
    assert np.array_equal(prompted.embed_queries(["x"]), embedder.embed_queries([query]))
    assert np.array_equal(prompted.embed_passages(["x"]), embedder.embed_passages([passage]))


def test_passages_that_the_embedder_cuts_are_counted(embedder, tmp_path):
    with pytest.warns(InputWarning, match="1 of 2 passages are longer than the 256 tokens"):
        Dense(untitled("Short.", LONG), embedder)
    rows = [
        {"question": n, "answer": n, "context": text}
        for n, text in zip("abcd", [LONG, *"xyz"], strict=True)
    ]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    settings = Settings(method="embeddings", dataset=f"{tmp_path}/long.json", passages="paragraphs")
    run = train(find_lab("rag"), settings.replace(sample=2, eval_episodes=2), tmp_path)
    assert run.record["warnings"][0].startswith("1 of 4 passages are longer")


@pytest.mark.parametrize(
    ("labels", "signs"), [(["LABEL_0", "LABEL_1"], [-1, 1]), (["relevant", "other"], [1, -1])]
)
def test_a_reranker_with_two_labels_ranks_as_with_one(tmp_path, labels, signs):
    folder = copy_model(Settings().reranker, tmp_path / "model")
    weights = load_file(folder / "model.safetensors")
    for name in ("classifier.weight", "classifier.bias"):
        weights[name] = np.concatenate([sign * weights[name] / 2 for sign in signs])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    update_json(folder / "config.json", id2label=dict(enumerate(labels)), label2id=None)
    passages = untitled("It rains.", "Otters live in rivers.", LONG)
    pairs = [("Where do otters live?", passage) for passage in passages]
    one = Reranker(Settings().reranker)
    assert Reranker(folder).score(pairs) == pytest.approx(one.score(pairs), abs=1e-4)
    assert one.count_cut("Where do otters live?", passages) == 1


def test_a_reranker_in_bfloat16_gives_nearly_the_same_scores():
    passages = untitled("It rains.", "Otters live in rivers.", "Otters eat fish.")
    pairs = [("Where do otters live?", passage) for passage in passages]
    exact = Reranker(Settings().reranker).score(pairs)
    rounded = Reranker(Settings().reranker, precision="bfloat16").score(pairs)
    assert rounded == pytest.approx(exact, abs=0.15)
    assert list(rounded) != list(exact)
    with pytest.raises(InputError, match="float32 or bfloat16, but is 'int8'"):
        Reranker(Settings().reranker, precision="int8")


def test_a_reranker_whose_labels_are_unclear_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate("abc"))}))
    with pytest.raises(InputError, match="has 3 labels"):
        relevant_label(tmp_path / "config.json", "mine")
