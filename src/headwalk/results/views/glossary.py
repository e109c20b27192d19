"""Each key in words: a label for axes, how to read it, and what it does not show."""

from typing import NamedTuple

from headwalk.stats import KEYS


class Entry(NamedTuple):
    label: str
    reading: str
    caution: str
    question: str = ""


_CAUSE = "It does not show which later computation depends on the token."

# The statistics' keys are described with the statistics.
_OF_EXPERIMENTS = {
    "clean": Entry("Metric with no edit", "The baseline.", "It says nothing of any token."),
    "sink": Entry("Metric without the sink", "The metric once the sink is ablated.",
        "Its interval is not paired; use the effects."),
    "random": Entry("Metric without the control", "The metric once the control is ablated.",
        "Its interval is not paired; use the effects."),
    "sink_effect": Entry("Change from ablating the sink", "The paired change in the metric.", _CAUSE),
    "random_effect": Entry("Change from the control", "The same for the control.",
        "In a causal model the control is a neighbour of the target, so that about as many queries see it."),
    "excess": Entry("Sink's effect over the control's",
        "Away from zero where the sink matters more than another token.", _CAUSE),
    "degree": Entry("Metric without the highest-degree node", "The metric once the node with the most neighbours "
        "is ablated.", "Its interval is not paired; use the effects."),
    "degree_effect": Entry("Change from the highest-degree node", "The paired change for that control.",
        "That node may be the sink itself."),
    "degree_excess": Entry("Sink's effect over the highest-degree node's",
        "Away from zero where the sink matters more than the node with the most neighbours.",
        "Graphs in which the two are one node count as 0."),
    "second_sink": Entry("Metric without the second sink", "The metric once the next strongest token is ablated.",
        "Its interval is not paired; use the effects."),
    "second_sink_effect": Entry("Change from the second sink", "The paired change for that control.",
        "That token need not be a sink."),
    "second_sink_excess": Entry("Sink's effect over the second sink's",
        "Away from zero where the sink matters more than the next strongest token.", _CAUSE),
    "has_sink": Entry("Inputs with a sink", "The share of inputs in which some token is a sink in a "
        "head of the ablated layers.", "It does not say which token that is."),
    "target_is_sink": Entry("Inputs whose target is a sink", "The share in which an ablated token is a sink.",
        "One head is enough."),
    "baseline": Entry("Metric with no edit", "The metric on the inputs.", "It says nothing of any head."),
    "source": Entry("Metric on the sources", "The metric on the inputs that patches are taken from.",
        "Its interval is not paired with the baseline's."),
    "effect": Entry("Change in the metric", "The paired change from one patch or one knockout.",
        "Other heads may make up for a head, and a gradient estimate is only first order."),
    "exact": Entry("Real change in the metric", "The same from really running it, for the largest estimates.",
        "It cannot show an effect that the estimate missed."),
    "restored": Entry("Share restored",
        "The mean effect, exact where it was verified, over the mean gap between the sources and the inputs.",
        "Heads' shares need not add up to 1."),
    "span_effect": Entry("Change from losing the span", "The estimated change when a head loses a whole span.",
        "It is first order, and heads' effects need not add up."),
    "sink_share": Entry("Heads in which it is a sink",
        "The share of heads in which the scaled token is a sink.",
        "A pre-norm layer normalises the scaling away, so look at later ones."),
    "token_score": Entry("Attention on the scaled token", "Its mean attention over heads.",
        "A late token in a causal model cannot score high."),
    "walk_distance": Entry("Distance between walks", "The share of a row's attention that moved.",
        "It is zero for layers that read alike and write differently."),
    "transport_distance": Entry("Distance between transports",
        "The transports' relative difference: about 1.41 for unrelated ones.",
        "It means nothing for models with unrelated bases."),
    "kernel": Entry("Kernel", "The mean symmetrised attention weight between two blocks of sorted nodes.",
        "It drops the direction of attention."),
    "residual": Entry("Cut distance from the kernel", "How far an input's blocks lie from the common kernel.",
        "Beyond 12 blocks it is a lower bound."),
    "squared_residual": Entry("Squared cut distance",
        "Large where inputs do not share a kernel, even if the variance test passes.",
        "It does not say how they differ."),
    "variance": Entry("Variance of the cut distance", "Above one over the size, it rejects a common graphon.",
        "Not rejecting certifies nothing."),
}  # fmt: skip

DIMENSIONS = {
    "scaled_layer": "Layer in which the token is scaled",
    "factor": "Scale factor",
    "length": "Tokens",
    "query": "Position of the query",
    "position": "Position of the key",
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
    entries = {
        name: Entry(k.label, k.reading, k.caution, k.question) for name, k in KEYS.items()
    } | _OF_EXPERIMENTS
    fitting = (name for name in entries if key == name or (key.endswith(name) and "_" in name))
    if (known := max(fitting, key=len, default="entropy" if key.endswith("_entropy") else None)) is None:
        return Entry(in_words(key), "", "")
    found = entries[known]
    prefix = key.removesuffix(known).strip("_")
    return found._replace(label=f"{found.label} ({prefix})") if prefix else found
