"""Draws images/three_tokens.png from the code in start.md: python -m docs.draw_start"""

import re
from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle, FancyArrowPatch

DOCS = Path(__file__).parent
# By head 0's share of an edge.
KINDS = {1.0: ("copy", "#0072B2"), 0.0: ("swap", "#D55E00"), 0.5: ("average", "#7B5AA6")}
PLACES = [(0.0, 0.0), (2.0, 1.9), (4.0, 0.0)]
# Each arrow's start, end and bend, then where its label goes.
ARROWS = {
    (0, 0): ((-0.45, 0.3), (-0.45, -0.3), 1.9, (-0.95, -0.9)),
    (1, 0): ((0.4, 0.38), (1.6, 1.52), 0, (0.25, 1.3)),
    (1, 1): ((2.3, 2.35), (1.7, 2.35), 1.9, (3.3, 2.75)),
    (2, 0): ((0.55, 0), (3.45, 0), 0, (2.0, -0.45)),
    (2, 1): ((2.4, 1.52), (3.6, 0.38), 0, (3.75, 1.3)),
    (2, 2): ((4.45, -0.3), (4.45, 0.3), 1.9, (4.95, -0.9)),
}


def pair(vector: torch.Tensor) -> str:
    return "({:g}, {:g})".format(*vector.round(decimals=3).tolist())


def grid(ax: Axes, values: torch.Tensor, title: str, colours: str) -> None:
    ax.imshow(values.masked_fill(torch.ones(3, 3).triu(1) > 0, torch.nan), cmap=colours, vmin=0)
    for query, key in ARROWS:
        value = round(values[query, key].item(), 3)
        colour = "white" if value > 0.7 * values.max() else "black"
        ax.text(key, query, f"{value:g}", ha="center", va="center", color=colour)
    ax.set(title=title, xticks=range(3), yticks=range(3), xlabel="key", ylabel="query")
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)


def draw() -> Figure:
    page = {}
    exec(re.search(r"(?ms)^```python\n(.*?)^```", (DOCS / "start.md").read_text(encoding="utf-8"))[1], page)
    layer, x = page["run"][0], page["x"][0]
    walk, energy = layer.walk()[0], torch.zeros(3, 3)

    figure = Figure(figsize=(11, 4.4), layout="constrained")
    axes = figure.subplot_mosaic("age\nbge", width_ratios=[1, 3.2, 1.4])
    grid(axes["a"], layer.pattern()[0, 0], "Head 0 copies", "Blues")
    grid(axes["b"], layer.pattern()[0, 1], "Head 1 swaps", "Oranges")

    ax = axes["g"]
    ax.set(xlim=(-1.9, 5.9), ylim=(-1.5, 3.4), aspect="equal")
    ax.set_title("Each edge's walk weight, its transport,\nand what arrives")
    ax.axis("off")
    for token, place in enumerate(PLACES):
        ax.add_patch(Circle(place, 0.52, facecolor="#F0F0F0", edgecolor="#555555"))
        ax.text(*place, f"token {token}\n{pair(x[token])}", ha="center", va="center")
    for (query, key), (start, end, bend, label) in ARROWS.items():
        kind, colour = KINDS[round(layer.mixing_weights(query, key)[0].item(), 3)]
        weight, arrives = walk[query, key].item(), x[key] @ layer.transport(query, key).AB
        energy[query, key] = weight * (x[query] - arrives).square().sum()
        style = {"arrowstyle": "-|>", "mutation_scale": 16, "connectionstyle": f"arc3,rad={bend}"}
        ax.add_patch(FancyArrowPatch(start, end, color=colour, linewidth=5 * weight, **style))
        ax.text(*label, f"{weight:g}, {kind}\n{pair(arrives)}", ha="center", va="center", color=colour)

    total, scale = energy.sum(), 2 * x.square().sum()
    title = f"Weighted squared gaps\nEnergy = {total:g} / {scale:g} = {total / scale:g}"
    grid(axes["e"], energy, title, "Greys")
    return figure


if __name__ == "__main__":
    draw().savefig(DOCS / "images" / "three_tokens.png", dpi=120, bbox_inches="tight")
