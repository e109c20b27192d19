"""Has a language model unembed only the tokens that a metric reads.

The head is handed those tokens' states as one row. Whatever the model then does to its logits, such as capping them,
it still does itself.
"""

from collections.abc import Callable
from typing import Any

from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import linear

from headwalk.hosts import Host
from headwalk.record import upload
from headwalk.studies.metrics.reading import Reading, logits_in
from headwalk.tap.introspection import has_users_hooks, named_parts
from headwalk.tap.stand_ins import standing_in

# The unembedding's weight and bias for a reading's columns alone.
Columns = tuple[Float[Tensor, "column d"], Float[Tensor, "column"]]


def columns_of(host: Host, reading: Reading) -> Columns | None:
    if reading.columns is None or host.head() is None:
        return None
    _, W_U, b_U = host.embeddings()
    return W_U.T[upload(reading.columns, W_U.device)], b_U[upload(reading.columns, b_U.device)]


def read_output(host: Host, reading: Reading, run: Callable[[], Any], columns: Columns | None = None) -> Any:
    """The same as `reading.picked(run())`. With `columns`, the head itself does not run."""
    head = None if reading.slots is None else host.head()
    if head is None or any(map(has_users_hooks, [host.module, *named_parts(head)])):
        return reading.picked(run())
    is_narrowed = False

    def unembed(call: Callable[..., Any], states: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_narrowed
        assert reading.slots is not None
        if states.ndim != 3 or len(states) != len(reading.slots):
            return call(states, *args, **kwargs)
        is_narrowed = True
        states = reading.at_slots(states)[None]
        return call(states, *args, **kwargs) if columns is None else linear(states.to(columns[0]), *columns)

    with standing_in({head: unembed}):
        output = run()
    if not is_narrowed:
        return reading.picked(output)
    logits = logits_in(output)[0]
    return reading.in_columns(logits) if columns is None else logits
