"""`Host`: what the rest of headwalk knows of a model, whichever library it came from.

A new library needs a subclass that fills in `sublayers` and writes the three abstract methods. Everything else has a
default, which is the answer for a plain torch module.
"""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from enum import Flag, auto
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from headwalk._typing import Indices
from headwalk.errors import InputError, NotApplicableError
from headwalk.files import base_name
from headwalk.hosts.finding.layers import unmeasured_parts
from headwalk.hosts.past import Past
from headwalk.hosts.sharding import leaving_fsdp_whole, sharding_of
from headwalk.record import whole_numbers
from headwalk.tap import Client, Editor, Hooks, Observer, Sublayer, Tap, shared
from headwalk.tap.installing import attached, clients_on
from headwalk.tap.introspection import has_users_hooks, named_parts
from headwalk.tap.padding import PadTokens
from headwalk.tap.repeats import SEEN_TO_REPEAT


class Embeddings(NamedTuple):
    W_E: Float[Tensor, "vocabulary d_embedding"]
    W_U: Float[Tensor, "d logit"]
    b_U: Float[Tensor, "logit"]


class Sizes(NamedTuple):
    heads: int
    width: int
    d_head: int
    # A sparse layer's routing descriptor, by name and width. Dense layers share one.
    descriptor: tuple[str, int] | None = None


class Folding(Flag):
    """What TransformerLens's weight processing has done."""

    NOTHING = 0
    NORMS_FOLDED = auto()
    OUTPUTS_CENTRED = auto()
    VALUE_BIASES_FOLDED = auto()
    # In a way that the weights do not show.
    PROCESSED = auto()

    def in_words(self) -> str:
        return ", ".join(str(change.name).lower().replace("_", " ") for change in self) or "raw"


class Host(ABC):
    """One loaded model: its attention sublayers, and how to attach to it and run it.

    `find_host` picks the subclass. A block asks `select` for its sublayers and then opens `attached`, which shares a
    `Tap` for each stack. `profile` and the experiments also call `run` on each batch.
    """

    library: str
    sublayers: list[Sublayer]
    context_length: int | None = None
    vocabulary_size: int | None = None
    pad_id: int = 0
    pad_tokens = PadTokens()
    # An encoder-decoder, whose decoder has tokens of its own.
    has_decoder = False
    # Whether the model can be told which tokens are padding.
    takes_padding = True
    # Whether the host puts BOS before a string; None leaves that to the tokenizer.
    adds_bos: bool | None = None
    # Whether nothing but a run can show how often its layers run.
    may_loop = False

    def __init__(self, model: Any, module: nn.Module, name: object) -> None:
        # The object that the user passed, and the torch module that holds its layers.
        self.model = model
        self.module = module
        # What results, pages and files call the model. It never holds the path of a folder.
        self.name = base_name(str(name))
        # None unless several processes hold the weights between them.
        self.sharding = sharding_of(module)

    @abstractmethod
    def bracket(self, stack: nn.Module, hooks: Hooks, tap: Tap) -> None:
        """Tell a tap where each forward call of this stack begins and ends."""

    @abstractmethod
    def run(self, batch: Mapping[str, Any]) -> Any:
        """One forward call, with no cache."""

    @abstractmethod
    def sizes(self, sublayer: Sublayer) -> Sizes: ...

    def collate(self, graphs: list[Any]) -> Any:
        raise InputError(f"The inputs are graphs, but {self.name} is not a graph model.")

    def tokenizer(self) -> Any:
        return None

    def template_options(self, messages: list[dict[str, Any]]) -> dict[str, bool]:
        """How a pipeline would apply the chat template. With none of these set, the last turn is closed."""
        return {}

    def with_decoder_inputs(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return dict(batch)

    def embeddings(self) -> Embeddings:
        raise NotApplicableError("the model has no unembedding")

    def head(self) -> nn.Module | None:
        """The module that turns each token's state into its logits, if nothing after it mixes the tokens."""
        return None

    @property
    def takes_a_past(self) -> bool:
        """Whether `going_on_from` may be tried."""
        return False

    def going_on_from(self, past: Past, fields: Mapping[str, Tensor]) -> dict[str, Any]:
        """For `run`: these ids and their mask, with the past in the place of their first tokens."""
        raise NotImplementedError

    def why_calls_are_whole(self) -> str | None:
        """What would notice, or go wrong, if a call skipped some blocks or ran other rows than its batch's."""
        if self.sharding is not None:
            return "several processes hold the model"
        if any(client.is_in_scope for client in self.clients()):
            return "the model is being watched or edited"
        has_global_hooks = torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks
        # A bridge has HookPoints outside the model that it wraps.
        parts = named_parts(self.module) | named_parts(
            self.model if isinstance(self.model, nn.Module) else self.module
        )
        if has_global_hooks or any(map(has_users_hooks, parts)):
            return "the model has hooks of the user's"
        return None

    def logit_cap(self) -> float | None:
        return None

    @cached_property
    def predicts_next_token(self) -> bool | None:
        """True for a model that generates, False for a masked language model, and None where its classes do not say."""
        kinds = {type(module) for module in self.module.modules()}
        if any(kind.__name__.endswith("ForMaskedLM") for kind in kinds):
            return False
        if any(hasattr(kind, "can_generate") and kind.can_generate() for kind in kinds):
            return True
        return None

    def settings(self) -> dict[str, Any]:
        """The entries of the model's configuration that might change what it computes."""
        return {}

    def folding(self) -> Folding:
        return Folding.NOTHING

    def convention(self) -> str:
        """How the weights are parametrised. Transports and energies compare only under one convention."""
        return self.folding().in_words()

    @cached_property
    def unmeasured(self) -> dict[str, str]:
        """By name, the parts that attend but are not among `sublayers`, and why."""
        return unmeasured_parts(self.module, self.sublayers)

    def keep_one_tower(self) -> None:
        """For an experiment, which follows one set of tokens through the layers."""

    def attach_extras(self, stack: ExitStack) -> None:
        """Anything else that must be in place for the length of a block."""

    @property
    def device(self) -> torch.device:
        real = (parameter.device for parameter in self.module.parameters() if not parameter.is_meta)
        return next(real, torch.device("cpu"))

    @property
    def is_under_fsdp(self) -> bool:
        """If so, a call must run to its end, and a layer's record cannot wait for later ones."""
        return self.sharding is not None and not self.sharding.is_tensor_parallel

    @property
    def text_layers(self) -> list[int]:
        """The layers that run on the input's own tokens: all of them, or an encoder-decoder's encoder."""
        return [sublayer.layer for sublayer in self.sublayers if sublayer.stack is self.sublayers[0].stack]

    def select(self, layers: Indices | None) -> list[Sublayer]:
        """The chosen sublayers, in the model's order. Negative numbers count from the last layer."""
        if layers is None:
            return self.sublayers
        known = {sublayer.layer: sublayer for sublayer in self.sublayers}
        numbers = list(known)
        chosen = {}
        for layer in whole_numbers(layers, "layers"):
            number = layer + max(numbers) + 1 if layer < 0 else layer
            if (sublayer := known.get(number) or self._later_run(number)) is None:
                available = f"0 to {len(numbers) - 1}" if numbers == list(range(len(numbers))) else numbers
                raise InputError(
                    f"Layer {layer} is out of range: the model's attention layers are {available}."
                )
            chosen[number] = sublayer
        return [chosen[number] for number in sorted(chosen)]

    def _later_run(self, number: int) -> Sublayer | None:
        if number <= 0:
            return None
        for sublayer in self.sublayers:
            may_repeat = sublayer.stride and (self.may_loop or sublayer.module in SEEN_TO_REPEAT)
            if may_repeat and number % sublayer.stride == sublayer.layer:
                return sublayer.in_run(number // sublayer.stride)
        return None

    @contextmanager
    def attached(self, client: Client) -> Iterator[None]:
        with ExitStack() as stack:
            self.attach_extras(stack)
            if self.is_under_fsdp:
                stack.enter_context(
                    shared((id(self.module), "fsdp"), partial(leaving_fsdp_whole, self.module))
                )
                if isinstance(client, Observer):
                    client.streams = False
            client.tokenizer = self.tokenizer
            stack.enter_context(attached(client, self.sublayers, self.bracket))
            yield

    def clients(self) -> list[Client]:
        """Everything that is attached to this model or a part of it."""
        return clients_on(self.module)

    def edits_in_force(self) -> list[str]:
        editors = [client for client in self.clients() if isinstance(client, Editor) and client.is_in_scope]
        return [text for editor in editors for text in editor.describe()]


def forward_parameters(model: nn.Module) -> dict[str, bool]:
    """The named parameters of its `forward`, and whether each is required."""
    parameters = list(inspect.signature(type(model).forward).parameters.values())[1:]
    named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return {parameter.name: parameter.default is parameter.empty for parameter in named}


def call_by_name(model: nn.Module, fields: Mapping[str, Any]) -> Any:
    """Each parameter gets the field of its name. Token ids or pixels go first, whatever that parameter is called."""
    is_required = forward_parameters(model)
    names = list(is_required)
    given = [name for name in ("input_ids", "pixel_values") if name in fields]
    if names and len(given) == 1 and given[0] not in names and names[0] not in fields:
        fields = {**fields, names[0]: fields[given[0]]}
    missing = [name for name in names if is_required[name] and name not in fields]
    if missing or not names:
        raise InputError(
            f"{type(model).__name__} takes {missing[0] if missing else 'unnamed arguments'}, but the batch has "
            f"{list(fields)}. Pass forward=lambda model, batch: ... to say how to run it."
        )
    return model(**{name: fields[name] for name in names if name in fields})
