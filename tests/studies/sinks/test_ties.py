import torch

from headwalk.engine.sinks import top_tokens


def test_scores_that_differ_by_rounding_tie_and_the_earliest_wins():
    scores = torch.tensor([[0.1, 0.3, 0.3000001, 0.2], [0.1, 0.3, 0.301, 0.2], [0.9, 0.3, 0.3, 0.3]])
    among = torch.ones(3, 4, dtype=torch.bool)
    among[2, 0] = False
    assert top_tokens(scores, among).nonzero()[:, 1].tolist() == [1, 2, 1]
    counts = torch.tensor([[3], [0], [2]])
    assert top_tokens(scores, among, counts).int().tolist() == [[0, 1, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]]
