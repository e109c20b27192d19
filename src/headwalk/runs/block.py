"""The life of a `with` block: attach on entry, and leave no trace on exit."""

from contextlib import ExitStack
from typing import Any, TypeVar

from headwalk.errors import InputError
from headwalk.hosts import Host
from headwalk.hosts.clients import Client
from headwalk.hosts.hooks import current_scope

B = TypeVar("B", bound="Block")


class Block:
    def __init__(self, host: Host, client: Client) -> None:
        self._host, self._client = host, client
        self._attachment: ExitStack | None = None

    def __enter__(self: B) -> B:
        if self._attachment is not None:
            raise InputError(
                "This block is already open. Make a new one to nest it or to use another thread."
            )
        self._client.scope = current_scope()
        with ExitStack() as attachment:
            attachment.enter_context(self._host.attached(self._client))
            self._attachment = attachment.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.close()


def never_ran(unfinished_layers: list[int]) -> InputError:
    if unfinished_layers:
        return InputError(
            f"No forward call in the block reached layers {unfinished_layers}: it was stopped early or it failed. "
            "Pass layers= to choose the ones that run."
        )
    return InputError(
        "The model never ran inside the block. Call it as model(...) between entering and leaving the `with`, "
        "in the same thread."
    )
