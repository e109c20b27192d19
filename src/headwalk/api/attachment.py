"""The life of a `with` block: attach on entry, and leave no trace on exit."""

from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.attachment import Attachment
from headwalk.hosts.unmeasured import NO_SOFTMAX
from headwalk.run.omissions import listed, stray_calls
from headwalk.tap import Client

__all__ = ["Attachment", "never_ran"]


def never_ran(unfinished_layers: list[int], host: Host, client: Client) -> InputError:
    if unfinished_layers:
        return InputError(
            f"No forward call in the block reached layers {unfinished_layers}: it was stopped early or it failed. "
            "Pass layers= to choose the ones that run."
        )
    if client.strays:
        return InputError(stray_calls(client))
    others = [name for name, reason in host.unmeasured.items() if reason != NO_SOFTMAX]
    return InputError(
        "The model never ran inside the block. Call it as model(...) between entering and leaving the `with`, "
        "in the same thread."
        + f" To measure {listed(others)}, pass that part in place of the model."
        * bool(others)
    )
