"""What the routing examples' figures rest on: the RCC-8 table, the instances, the split and the pairing."""

import sys
from argparse import Namespace
from collections import Counter
from importlib import import_module
from itertools import product

import pytest
import torch
from example_data import write_movielens
from folders import ROOT
from scipy.stats import chisquare

EXAMPLES = ROOT / "examples"
DC, EC, PO, EQ, TPP, NTPP, TPPI, NTPPI = range(8)
CONVERSE = [DC, EC, PO, EQ, TPPI, NTPPI, TPP, NTPP]
TINY = {
    "compose_relations": Namespace(train=1, test=1, rounds=2, width=8, epochs=1, batch=24, rate=1e-2),
    "movielens_routing": Namespace(
        messages=80, targets=40, steps=4, every=2, patience=9, rate=1e-2, dropout=0.3
    ),
}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    yield
    for path in EXAMPLES.glob("*.py"):
        sys.modules.pop(path.stem, None)


@pytest.fixture
def rcc8():
    return import_module("rcc8")


@pytest.fixture
def ratings(tmp_path):
    return import_module("movielens").read(write_movielens(tmp_path))


def test_the_table_obeys_the_laws_of_a_relation_algebra(rcc8):
    table = rcc8.composition()
    assert torch.equal(table[EQ], torch.eye(8).bool()) and torch.equal(table[:, EQ], torch.eye(8).bool())
    for a, b, c in product(range(8), repeat=3):
        assert table[a, b, c] == table[CONVERSE[b], CONVERSE[a], CONVERSE[c]] == table[CONVERSE[a], c, b]
    left, right = (torch.einsum(way, *[table.float()] * 2) for way in ("abx,xcd->abcd", "bcx,axd->abcd"))
    assert torch.equal(left > 0, right > 0)


def test_the_table_is_that_of_unions_of_arcs(rcc8):
    """A region is some of a circle's 7 equal arcs, not necessarily adjacent."""

    def relation(x, y):
        near_x, near_y = ({(arc + step) % 7 for arc in each for step in (-1, 0, 1)} for each in (x, y))
        if x == y:
            return EQ
        if x < y or y < x:
            return (NTPP if near_x <= y else TPP) if x < y else (NTPPI if near_y <= x else TPPI)
        return PO if x & y else EC if near_x & y else DC

    regions = [{arc for arc in range(7) if bits >> arc & 1} for bits in range(1, 127)]
    between = torch.tensor([[relation(x, y) for y in regions] for x in regions])
    seen = torch.zeros(8, 8, 8, dtype=torch.bool)
    seen[between[:, :, None], between[None], between[:, None]] = True
    assert torch.equal(seen, rcc8.composition())


def allowed_by(paths, table):
    allowed = set(range(8))
    for first, *rest in paths:
        reached = {first}
        for label in rest:
            reached = {c for a in reached for c in range(8) if table[a][label][c]}
        allowed &= reached
    return allowed


@pytest.mark.parametrize(("length", "paths"), [(2, 1), (3, 3), (15, 2)])
def test_each_instance_has_its_one_answer(rcc8, length, paths):
    graphs, table = rcc8.instances(length, paths, 5), rcc8.composition().tolist()
    assert Counter(graph.y.item() for graph in graphs) == dict.fromkeys(range(8), 5)
    for graph in graphs:
        edges = [
            (*ends, label)
            for ends, label in zip(graph.edge_index.T.tolist(), graph.edge_type.tolist(), strict=True)
        ]
        onward, walked = {a: (b, label) for a, b, label in edges if a != b}, []
        for node, label in ((b, label) for a, b, label in edges if a == 0 != b):
            walked.append([label])
            while node != 1:
                node, label = onward[node]
                walked[-1].append(label)
        assert [len(path) for path in walked] == [length] * paths
        assert allowed_by(walked, table) == {graph.y.item()}


def test_instances_are_as_likely_as_under_drawing_and_discarding(rcc8):
    table = rcc8.composition().tolist()
    kept = [row for row in product(range(8), repeat=4) if allowed_by([row[:2], row[2:]], table) == {TPP}]
    torch.manual_seed(0)
    drawn = Counter(map(tuple, rcc8.labelled_paths(2, 2, TPP, 30 * len(kept)).flatten(1).tolist()))
    assert set(drawn) == set(kept) and chisquare(list(drawn.values())).pvalue > 0.001


def as_set(pairs):
    return set(map(tuple, pairs.T.tolist()))


def test_no_rating_that_is_scored_carries_a_message(ratings, monkeypatch):
    example = import_module("movielens_routing")
    forward, scores, edges, scored = example.Recommender.forward, example.scores, [], []

    def noting_edges(model, graph):
        edges.append(as_set(graph.edge_index))
        return forward(model, graph)

    def noting_pairs(states, pairs):
        scored.append((as_set(pairs), edges[-1]))
        return scores(states, pairs)

    torch.manual_seed(0)
    split = import_module("movielens").split(ratings)
    held_out = as_set(split.validation[0]) | as_set(split.test[0])
    assert len(held_out) == 40 and held_out == as_set(ratings.pairs) - as_set(split.training)
    assert len((as_set(split.validation[1]) | as_set(split.test[1])) - as_set(ratings.pairs)) == 40
    monkeypatch.setattr(example.Recommender, "forward", noting_edges)
    monkeypatch.setattr(example, "scores", noting_pairs)
    torch.manual_seed(0)
    example.trial(TINY["movielens_routing"], ratings, "GATv2", 0)
    assert scored and all(pairs.isdisjoint(carrying) for pairs, carrying in scored)
    assert set().union(*edges) == as_set(split.training) | as_set(split.training.flip(0))


def test_the_parameter_counts_are_the_papers(ratings, capsys):
    for condition in ("GATv2", "GATv2, routed"):
        import_module("movielens_routing").trial(TINY["movielens_routing"], ratings, condition, 0)
    assert capsys.readouterr().out == "GATv2: 28,416 parameters\nGATv2, routed: 30,496 parameters\n"


@pytest.mark.parametrize("backbone", ["GATv2", "Transformer"])
@pytest.mark.parametrize("name", TINY)
def test_a_pair_differs_only_in_what_the_routing_learns(name, backbone, ratings, monkeypatch):
    example = import_module(name)
    data = [ratings] if name == "movielens_routing" else []

    def outcome(condition):
        torch.manual_seed(0)
        return example.trial(TINY[name], *data, condition, 0), torch.get_rng_state().tolist()

    plain, routed = outcome(backbone), outcome(f"{backbone}, routed")
    assert routed[1] == plain[1]
    # Far above rounding. test_examples.py pins the values.
    assert plain[0]["asymmetry across heads"] == 0 and routed[0]["asymmetry across heads"] > 0.03
    make = example.hw.CrossHeadRouting
    monkeypatch.setattr(example.hw, "CrossHeadRouting", lambda model: make(model, strength=0))
    assert outcome(f"{backbone}, routed")[0] == pytest.approx(plain[0], rel=1e-5)
