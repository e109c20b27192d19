"""What a report says of the layers, towers and calls that it did not measure."""

from collections.abc import Iterable, Mapping

from headwalk.tap import Client

_MOST_NAMES = 4


def listed(names: Iterable[str]) -> str:
    names = [name or "the model itself" for name in names]
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {rest} more" * (rest > 0)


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
