"""`Explorer`: an interactive page for one captured input.

Python only packs the input's tokens, pictures and layers into the page, if that would be small enough to open. The
scripts in `assets/explorer/` then work out the chosen head's pattern in the browser, and draw it.
"""

import base64
import html
import io
import unicodedata
from collections.abc import Iterator
from itertools import repeat
from typing import Any, Protocol, runtime_checkable

import torch
from PIL import Image
from tqdm.auto import tqdm

from headwalk._typing import checked
from headwalk.captures import Connection
from headwalk.captures.edge_parts import EdgeParts, keys_per_query
from headwalk.captures.pictures import PlacedPicture
from headwalk.captures.writes import TOP_TOKENS, KeyWrites
from headwalk.engine.rewrites import require_repeatable
from headwalk.errors import InputError
from headwalk.files import PathLike, write_atomically
from headwalk.record.token_text import decoded
from headwalk.results.views.explorer_layer import (
    Scores,
    contribution_data,
    head_statistics,
    parts_data,
    parts_size,
    statistic_texts,
    writes_data,
)
from headwalk.results.views.page import render
from headwalk.transport.precision import no_autocast

MAX_TOKENS = 2048
MAX_BYTES = 200_000_000
_LARGE_OUTPUT = 10_000_000
_FRAME_HEIGHT = 700
# A frame's prefers-color-scheme follows its element's color-scheme, so this passes on the notebook's theme.
_NOTEBOOK_THEMES = (
    '<style>:is([data-jp-theme-light="true"], .vscode-light) .headwalk-explorer { color-scheme: light; } '
    ':is([data-jp-theme-light="false"], .vscode-dark) .headwalk-explorer { color-scheme: dark; }</style>'
)
# Controls, marks of direction or of no width, halves of a pair, and spaces of every kind.
_UNSEEN = {"Cc", "Cf", "Cs", "Zl", "Zp", "Zs"}
_LONGEST_SIDE = 768


@runtime_checkable
class EdgeEffectsResult(Protocol):
    """A result that knows how much single edges matter, as that of `edge_effects` does. The explorer draws them."""

    def _explored_edges(
        self, connections: list[Connection], row: int, edits: tuple[str, ...]
    ) -> dict[str, Any]:
        """One captured input's edges, as `assets/explorer/circuit.js` reads them. Another input is refused."""


def require_short(tokens: int, advice: str = "Shorten it.") -> None:
    if tokens > MAX_TOKENS:
        raise InputError(
            f"The explorer shows up to {MAX_TOKENS:,} tokens, and this input has {tokens:,}. {advice}"
        )


def _planned_scores(connections: list[Connection], row: int, tokens: int) -> tuple[list[Scores], int]:
    """With the page's size. Refuses at the first layer that does not fit, and names those that do."""
    planned: list[Scores] = []
    total = 0
    for connection in connections:
        attention, heads = connection._call.attention, connection.n_heads
        require_repeatable(attention, connection._samples)
        with no_autocast(attention.device):
            scores = Scores(attention, row)
        per_token = 2 * heads * (heads + 1) + heads * (6 * TOP_TOKENS + 4)
        # Base 64 takes four letters for three bytes.
        total += (scores.size + tokens * per_token) * 4 // 3
        if total > MAX_BYTES:
            advice = "Shorten the input."
            if planned:
                first, last = connections[0].layer, connections[len(planned) - 1].layer
                advice = (
                    f"Shorten the input, or choose layers: run[{first}:{last + 1}].explore() fits, as does "
                    f"--layers {first}-{last} on the command line."
                )
            raise InputError(
                f"The explorer's page holds up to {MAX_BYTES / 1e6:.3g} MB, and this one would take about "
                f"{total * len(connections) / (len(planned) + 1) / 1e6:,.1f} MB. {advice}"
            )
        planned.append(scores)
    return planned, total


class Explorer:
    """Shows itself in a notebook. `save` writes it as one page that works offline."""

    @torch.no_grad()
    def __init__(
        self,
        connections: list[Connection],
        row: int,
        tokens: list[str],
        title: str,
        *,
        edits: tuple[str, ...],
        pictures: tuple[PlacedPicture, ...],
        effects: EdgeEffectsResult | None,
        writes: Iterator[KeyWrites | str],
        parts: Iterator[EdgeParts | str],
    ) -> None:
        from matplotlib import colormaps, colors

        require_short(len(tokens))
        if not tokens:
            raise InputError(f"Row {row} of the batch is all padding. Choose another with batch=.")
        found = None if effects is None else effects._explored_edges(connections, row, edits)
        planned, size = _planned_scores(connections, row, len(tokens))
        heads = sum(connection.n_heads for connection in connections)
        if size + parts_size(heads, len(tokens)) * 4 // 3 > MAX_BYTES:
            parts = repeat("They would make the page too large. Shorten the input, or explore fewer layers.")
        vocabulary: dict[int, int] = {}
        summaries, layers = [], []
        steps = tqdm(connections, "explorer", unit="layer", delay=5, leave=False, disable=None)
        for connection, scores in zip(steps, planned, strict=True):
            with no_autocast(connection.v.device):
                statistics = head_statistics(connection, row)
                summaries.append(
                    {"number": connection.layer, "heads": connection.n_heads, "statistics": statistics}
                )
                raised = writes_data(next(writes), vocabulary)
                explained = parts_data(next(parts))
                layers.append(scores.data() | contribution_data(connection, row) | raised | explained)
        tokenizer = connections[0]._tokenizer() if vocabulary else None
        data: dict[str, Any] = {
            "tokens": list(map(_visible, tokens)),
            "row": row,
            "slots": connections[0]._call.attention.visibility.query_real[row].nonzero()[:, 0].tolist(),
            "partKeysPerQuery": keys_per_query(len(tokens)),
            "layers": summaries,
            "statistics": statistic_texts(),
            "vocabulary": [
                str(n) if tokenizer is None else _visible(decoded(tokenizer, [n])) for n in vocabulary
            ],
            "edits": edits,
            "pictures": list(map(_picture_data, pictures)),
            "effects": found,
            "colours": [colors.to_hex(colormaps["viridis"](step / 63)) for step in range(64)],
        }
        self._page = render("explorer/page.html", title=title, data=data, layers=layers)
        self._size = f"{len(tokens)} tokens, {len(layers)} layers"

    def to_html(self) -> str:
        return self._page

    @checked
    def save(self, path: PathLike) -> None:
        write_atomically(path, self._page)

    def __repr__(self) -> str:
        return f"Explorer({self._size}): show it in a notebook, or save('explorer.html') and open that."

    def _repr_html_(self) -> str:
        frame = (
            'class="headwalk-explorer" sandbox="allow-scripts" title="headwalk explorer" '
            f'style="width: 100%; height: {_FRAME_HEIGHT}px; border: 0"'
        )
        note = ""
        if len(self._page) > _LARGE_OUTPUT:
            note = (
                f"<p><small>This output adds {len(self._page) / 1e6:.0f} MB to the notebook. To keep it out, call "
                "<code>.save('explorer.html')</code> on the explorer and open that file.</small></p>"
            )
        return (
            f'<div>{_NOTEBOOK_THEMES}<iframe {frame} srcdoc="{html.escape(self._page)}"></iframe>{note}</div>'
        )


def _visible(token: str) -> str:
    """With nothing in it that would not show. A token with a word keeps its spaces, and one with none shows them."""
    text = "".join(
        letter.encode("unicode_escape").decode() if unicodedata.category(letter) in _UNSEEN else letter
        for letter in token
    )
    if token.strip():
        return text
    return text.replace(" ", "␣") or "∅"


def _picture_data(placed: PlacedPicture) -> dict[str, Any]:
    # Grey needs no knowledge of how the processor scaled each channel, and leaves colour to the values.
    grey = placed.pixels.cpu().float().mean(0).nan_to_num()
    grey = (grey - grey.min()) / (grey.max() - grey.min()).clamp(min=1e-12)
    image = Image.fromarray((255 * grey).round().byte().numpy())
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    file = io.BytesIO()
    image.save(file, "PNG")
    patches = placed.patches
    return {
        "source": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode(),
        "size": list(grey.shape),
        "rows": patches.rows,
        "columns": patches.columns,
        "step": patches.step,
        "origin": patches.origin,
        "added": placed.positions[: len(patches.added)],
        "cells": placed.positions[len(patches.added) :],
    }
