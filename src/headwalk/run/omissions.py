"""What `watch`, `capture` and the experiments say of the layers, towers and calls that they did not measure."""

from collections.abc import Iterable, Mapping

from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.finding.layers import NO_SOFTMAX
from headwalk.tap import Client

_MOST_NAMES = 4


def listed(names: Iterable[str]) -> str:
    names = [name or "the model itself" for name in names]
    text = ", ".join(names[:_MOST_NAMES])
    if len(names) > _MOST_NAMES:
        text += f" and {len(names) - _MOST_NAMES} more"
    return text


def stray_calls(client: Client) -> str:
    return (
        f"Calls of {listed(sorted(client.strays))} outside a call of the model were not measured, since their padding "
        "and positions are unknown. Call the model, or attach to the part that you call."
    )


def omission_notes(unmeasured: Mapping[str, str]) -> dict[str, str]:
    """By reason."""
    return {
        reason: f"Not measured: {listed(name for name in unmeasured if unmeasured[name] == reason)} ({reason})."
        for reason in unmeasured.values()
    }


def never_ran(unfinished_layers: list[int], host: Host, client: Client) -> InputError:
    """For a block that has nothing to show."""
    if unfinished_layers:
        return InputError(
            f"No forward call in the block reached layers {unfinished_layers}: it was stopped early or it failed. "
            "Pass layers= to choose the ones that run."
        )
    if client.strays:
        return InputError(stray_calls(client))
    message = (
        "The model never ran inside the block. Call it as model(...) between entering and leaving the `with`, "
        "in the same thread."
    )
    if others := [name for name, reason in host.unmeasured.items() if reason != NO_SOFTMAX]:
        message += f" To measure {listed(others)}, pass that part in place of the model."
    return InputError(message)
