"""Each key in words: a label for axes, how to read it, and what it does not show."""

from typing import NamedTuple


class Entry(NamedTuple):
    label: str
    reading: str
    caution: str


_CONVENTION = "It changes when weights are folded or rescaled, so it compares only under one convention."
_BOUND = "A high bound allows a sink without showing one."
_DEFECT = "It is NaN on causal layers, which have no reverse edges."
_REPEATS = "It is zero on text with no repeated token, whatever the head could do."
_CAUSE = "It does not show which later computation depends on the token."
_PASSING = "It counts inputs within the tolerance, and does not show how near the others come."

_ENTRIES = {
    "first_token_score": (
        "Attention on the first token",
        "The mean attention that the first token gets.",
        "It does not show whether that token carries anything.",
    ),
    "first_token_sink_rate": (
        "Inputs with a first-token sink",
        "The share of inputs in which the first token passes the threshold.",
        "On short causal inputs even uniform attention passes.",
    ),
    "sink_score": (
        "Attention on the top token",
        "The mean attention that a head's most-attended token gets.",
        "It does not say which token that is.",
    ),
    "sink_rate": (
        "Heads sharing one sink",
        "The largest share of heads in which one token passes the threshold.",
        "It does not show that the sink matters; ablate it to find out.",
    ),
    "peak_share": (
        "Top token over an even share",
        "How many times an even share the most-attended token gets.",
        "It grows with length, so compare like lengths.",
    ),
    "entropy": (
        "Attention entropy (nats)",
        "Low for sharp heads and high for diffuse ones.",
        "Its ceiling grows with length, and it does not say where a head looks.",
    ),
    "row_mass": (
        "Attention row sum",
        "Below 1 where a learned sink or a dropped edge takes attention away.",
        "It is exactly 1 for an ordinary softmax, sink or no sink.",
    ),
    "walk_norm": (
        "Norm of the walk",
        "Large where the head-averaged attention is concentrated.",
        "It grows with length.",
    ),
    "walk_drift": (
        "Drift from the layer before",
        "One minus the cosine between consecutive layers' walks.",
        "A shared sink makes two walks alike whatever else they do.",
    ),
    "isometry_deviation": (
        "Deviation from an isometry",
        "Zero where every edge's transport is a scaled rotation.",
        "A low value need not be learned: untrained models score low.",
    ),
    "gram_diagonal": (
        "Mean squared transport scale",
        "How much a transport stretches a typical direction, squared.",
        _CONVENTION,
    ),
    "gram_off_diagonal": (
        "Off-diagonal transport mixing",
        "How far a transport's columns are from orthogonal.",
        _CONVENTION,
    ),
    "connection_energy": (
        "Connection energy",
        "Low where transported messages agree with the token that receives them; near 0.5 untrained.",
        _CONVENTION,
    ),
    "dirichlet_energy": (
        "Dirichlet energy",
        "Low where tokens attend to states like their own.",
        "It ignores what the layer does to those states.",
    ),
    "transport_gain": (
        "Transport gain",
        "The squared size of the transported messages, relative to the states.",
        _CONVENTION,
    ),
    "transport_alignment": (
        "Transport alignment",
        "Positive where the layer's output points along its input.",
        _CONVENTION,
    ),
    "first_token_contribution": (
        "Output from the first token",
        "The first token's share of what the layer writes; far below its attention for an inert sink.",
        "It adds up sizes, so it does not show messages that cancel.",
    ),
    "max_norm_ratio": (
        "Largest squared norm ratio",
        "Large where one token's state dwarfs the rest.",
        "It does not show that this token is the sink.",
    ),
    "consensus_distance": (
        "Distance from consensus",
        "Zero where every token has the same state.",
        "One huge state can keep it high while the rest collapse.",
    ),
    "update_cosine": (
        "Cosine of state and update",
        "Negative where attention writes against the stream.",
        "It does not show the update's size.",
    ),
    "graph_dirichlet_energy": (
        "Energy over the graph's edges",
        "Low where neighbouring nodes have like states.",
        "It grows with the mean degree.",
    ),
    "previous_token_score": (
        "Previous-token score",
        "The share of a head's attention on the token just before.",
        "It does not show what the head copies.",
    ),
    "duplicate_token_score": (
        "Duplicate-token score",
        "The share on earlier copies of the query's own token.",
        _REPEATS,
    ),
    "induction_score": ("Induction score", "The share on the tokens that followed those copies.", _REPEATS),
    "logit_range": (
        "Range of the scores",
        "The mean gap between a row's highest and lowest score.",
        "One very low score widens it as much as one very high.",
    ),
    "spread_bound": (
        "Spread bound on a score",
        "No token can get more attention than this, given the scores' range.",
        _BOUND,
    ),
    "locality_bound": (
        "Locality bound on a score",
        "No node can get more than this, given how far attention reaches.",
        _BOUND,
    ),
    "orbit_bound": (
        "Orbit bound on a score",
        "No node can get more than this, given the graph's symmetries.",
        "One node with no twin makes it 1.",
    ),
    **{
        f"{name}_rules_out": (
            f"Sink ruled out by {words}",
            "The share of inputs in which the bound is within the threshold.",
            _BOUND,
        )
        for name, words in (
            ("spread", "spread"),
            ("locality", "locality"),
            ("orbit", "symmetry"),
            ("any", "any bound"),
        )
    },
    "reversibility_defect": (
        "Reversibility defect",
        "Zero where the walk's flow is the same in both directions.",
        _DEFECT,
    ),
    "transpose_defect": (
        "Transpose defect",
        "Zero where each reverse edge carries the transposed transport.",
        _DEFECT,
    ),
    "inverse_defect": (
        "Inverse defect",
        "Zero where going along an edge and back changes nothing.",
        "It sits near 1 for any small transport, and is NaN on causal layers.",
    ),
    "skew_share": (
        "Skew share of the operator",
        "Zero for a symmetric operator and near 0.5 for a one-way one.",
        "A true Laplacian can have a positive share.",
    ),
    "is_reversible": ("Inputs with a reversible walk", "1 where every input's walk is reversible.", _PASSING),
    "is_transpose_consistent": (
        "Inputs passing the transpose test",
        "1 where reverse edges carry transposes.",
        _PASSING,
    ),
    "is_inverse_consistent": (
        "Inputs passing the inverse test",
        "1 where reverse edges carry inverses.",
        _PASSING,
    ),
    "is_laplacian": (
        "Inputs passing all three tests",
        "1 where the layer is a connection Laplacian.",
        _PASSING,
    ),
    "mean_route": (
        "Mean route",
        "How much of a source head's values a receiver takes.",
        "Heads have unrelated bases, so its sign means nothing alone.",
    ),
    "mean_route_by_type": (
        "Mean route by edge type",
        "The same, over the edges of one type.",
        "It hides variation within a type.",
    ),
    "edge_specific": (
        "Variance of a route over edges",
        "Zero where a fixed mixing of heads would do the same.",
        "It does not show that the variation helps.",
    ),
    "clean": ("Metric with no edit", "The baseline.", "It says nothing of any token."),
    "sink": (
        "Metric without the sink",
        "The metric once the sink is ablated.",
        "Its interval is not paired; use the effects.",
    ),
    "random": (
        "Metric without a random token",
        "The metric once the control is ablated.",
        "Its interval is not paired; use the effects.",
    ),
    "sink_effect": ("Change from ablating the sink", "The paired change in the metric.", _CAUSE),
    "random_effect": (
        "Change from a random token",
        "The same for the control.",
        "In a causal model fewer queries can see a later token.",
    ),
    "excess": (
        "Sink's effect over the control's",
        "Away from zero where the sink matters more than another token.",
        _CAUSE,
    ),
    "sink_share": (
        "Heads in which it is a sink",
        "The share of heads in which the scaled token passes the threshold.",
        "A pre-norm layer normalises the scaling away, so look at later ones.",
    ),
    "token_score": (
        "Attention on the scaled token",
        "Its mean attention over heads.",
        "A late token in a causal model cannot score high.",
    ),
    "walk_distance": (
        "Distance between walks",
        "The share of a row's attention that moved.",
        "It is zero for layers that read alike and write differently.",
    ),
    "transport_distance": (
        "Distance between transports",
        "The transports' relative difference: about 1.41 for unrelated ones.",
        "It means nothing for models with unrelated bases.",
    ),
    "kernel": (
        "Kernel",
        "The mean symmetrised attention weight between two blocks of sorted nodes.",
        "It drops the direction of attention.",
    ),
    "residual": (
        "Cut distance from the kernel",
        "How far an input's blocks lie from the common kernel.",
        "Beyond 12 blocks it is a lower bound.",
    ),
    "squared_residual": (
        "Squared cut distance",
        "Large where inputs do not share a kernel, even if the variance test passes.",
        "It does not say how they differ.",
    ),
    "variance": (
        "Variance of the cut distance",
        "Above one over the size, it rejects a common graphon.",
        "Not rejecting certifies nothing.",
    ),
}

DIMENSIONS = {
    "scaled_layer": "Layer in which the token is scaled",
    "factor": "Scale factor",
    "length": "Tokens",
    "receiver": "Receiver head",
    "source": "Source head",
    "size_bin": "Input size",
    "row": "Block of queries",
    "column": "Block of keys",
}


def in_words(name: str) -> str:
    return DIMENSIONS.get(name, name.replace("_", " ").strip().capitalize())


def entry(key: str) -> Entry:
    """A prefixed key gets its statistic's entry, and a user's own key gets its name."""
    known = max(
        (name for name in _ENTRIES if key == name or (key.endswith(name) and "_" in name)),
        key=len,
        default=None,
    )
    known = known or ("entropy" if key.endswith("_entropy") else None)
    if known is None:
        return Entry(in_words(key), "", "")
    label, reading, caution = _ENTRIES[known]
    prefix = key.removesuffix(known).strip("_")
    return Entry(f"{label} ({prefix})" if prefix else label, reading, caution)
