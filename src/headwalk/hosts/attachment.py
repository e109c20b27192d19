"""The life of a `with` block. It attaches one client to the model on entry, and leaves no trace on exit."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from headwalk.errors import InputError
from headwalk.hosts.base import Host
from headwalk.signals import Guarded
from headwalk.tap import Client
from headwalk.tap.threads import current_scope

A = TypeVar("A", bound="Attachment")


class Attachment(Guarded):
    """A `with` block. While it is open, its one client is attached to the model, for the thread that opened it."""

    def __init__(self, host: Host, client: Client) -> None:
        super().__init__()
        self._host = host
        self._client = client
        self._is_open = False

    def __enter__(self: A) -> A:
        if self._is_open:
            raise InputError(
                "This block is already open. Make a new one to nest it or to use another thread."
            )
        return super().__enter__()

    @contextmanager
    def _context(self) -> Iterator[None]:
        self._client.scope = current_scope()
        self._is_open = True
        try:
            with self._host.attached(self._client):
                yield
        finally:
            self._is_open = False
