"""Draws what a user does to a model and its caches, and does the same to the reference.

A `History` is one model and its live `Branch`es, each a real cache beside the reference's. Every method in `CALLS` and
`CHANGES` does one thing to a branch, or nothing where the host could not run it. A call's logits are checked at once.
What it should add to a report or a capture is kept in the open `Block`.
"""

import copy
import random
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch
from cache_reference import Held, Text, Token, Twin
from edit_reference import assert_close
from models import VOCAB, bridge, tiny
from transformers import DynamicCache, StaticCache

# Rotary with grouped queries, the same with value biases, absolute positions, a window, and a window in one layer.
FAMILIES = ["llama", "llama", "qwen2", "gpt2", "gpt2", "mistral", "gemma3"]
# Every prompt has this token, for `hw.matching`.
MARK = 7
LONGEST = 34


@cache
def model_and_twin(family, attention):
    model = tiny(family, attention, **({"n_embd": 16} if family == "gpt2" else {"hidden_size": 16}))
    return model, Twin(model)


@cache
def bridged(model):
    return bridge(model)


@dataclass(eq=False)
class Input:
    """What a report should count as one input."""

    block: "Block"
    first_row: int
    tokens: list[Token] = field(default_factory=list)
    cache: DynamicCache | None = None
    # Whether its first call read a cache.
    has_past: bool = False
    # Whether it has had a call outside generate. Only then may a step go on with it from another object.
    is_own_loop: bool = False


@dataclass(eq=False)
class Block:
    edits: list[dict]
    inputs: list[Input] = field(default_factory=list)
    # For each call, each row's text and which of the new tokens are real.
    calls: list[list[tuple[Text, list[bool]]]] = field(default_factory=list)


@dataclass(eq=False)
class Branch:
    cache: DynamicCache
    held: Held
    inputs: list[Input | None]
    # The slots between calls, from 0 to the end of the last one. A crop shows here only after the next call.
    bounds: list[int] = field(default_factory=list)
    is_evicted: bool = False
    # Whether a block has run on every one of its tokens' keys.
    was_seen: bool = False

    @property
    def length(self):
        return len(self.held.rows[0])

    @property
    def unread(self):
        """The last token of each row's answer, if the model has yet to read it."""
        ids = [row[-1].unread if row else None for row in self.held.rows]
        return None if None in ids else ids

    @property
    def widths(self):
        return [layer.keys.shape[2] for layer in self.cache.layers]

    def change(self, operation):
        self.cache = operation(self.cache)
        self.held.change(operation)


def in_place(method, *arguments):
    def operation(cache):
        getattr(cache, method)(*arguments)
        return cache

    return operation


def keep(layer, indices, rotates=False):
    """As kvpress does. `indices` is [batch, KV head, key]."""
    indices = indices[..., None].expand(-1, -1, -1, layer.keys.shape[3])
    keys, layer.values = layer.keys.gather(2, indices), layer.values.gather(2, indices)
    if rotates:
        half = keys.shape[3] // 2
        moved = torch.arange(keys.shape[2])[:, None] - indices
        angles = moved * (1e4 ** -(torch.arange(half) / half)).repeat(2).to(keys.dtype)
        keys = keys * angles.cos() + torch.cat([-keys[..., half:], keys[..., :half]], 3) * angles.sin()
    layer.keys = keys


@dataclass(frozen=True)
class Press:
    """Cuts a layer to its budget. The same layer of the same width always keeps the same indices."""

    budgets: tuple[int, ...]
    # What the choice differs by: any of "layer", "row" and "head".
    by: tuple[str, ...]
    is_sorted: bool
    rotates: bool
    keeps_newest: bool
    # The first keys, which hold the padding, stay where the mask expects them.
    spared: int
    seed: int

    def __call__(self, cache, numbers=None):
        for number in range(len(cache.layers)) if numbers is None else numbers:
            layer, budget = cache.layers[number], self.spared + self.budgets[number]
            batch, heads, width, _ = layer.keys.shape
            if layer.is_sliding or width <= budget:
                continue
            generator = torch.Generator().manual_seed(self.seed + width + 100 * number * ("layer" in self.by))
            shape = batch if "row" in self.by else 1, heads if "head" in self.by else 1, width
            scores = torch.rand(shape, generator=generator)
            scores[..., : self.spared] = 2 + torch.arange(self.spared).flip(0)
            if self.keeps_newest:
                scores[..., -1] = scores[..., self.spared :].topk(budget - self.spared).values[..., -1] + 1e-6
            indices = scores.topk(budget).indices
            indices = indices.sort().values if self.is_sorted else indices
            keep(layer, indices.expand(batch, heads, -1), self.rotates)
        return cache


class History:
    def __init__(self, seed, kind="dynamic"):
        """`kind` is "dynamic" or "static" for a transformers model with such a cache, or "bridge"."""
        self.kind = kind
        self.draw = draw = random.Random(seed)
        self.family, self.attention = draw.choice(FAMILIES), draw.choice(["sdpa", "sdpa", "eager"])
        if kind == "bridge":
            self.family, self.attention = draw.choice(["llama", "gpt2"]), "eager"
        self.model, self.twin = model_and_twin(self.family, self.attention)
        if kind == "bridge":
            self.model = bridged(self.model)
        self.padding = draw.choice([[0], [0], [0, 0], [0, 0, 0], [2, 0], [0, 3, 1]])
        self.is_padded = any(self.padding)
        self.repeats_ids = draw.random() < 0.5
        # Keys that are rotated again sit at their indices, so the model's own numbering is right for them.
        self.rotates = self.family != "gpt2" and not self.is_padded and draw.random() < 0.25
        self.gives_positions = self.is_padded or (not self.rotates and draw.random() < 0.6)
        self.has_sliding_cache = self.family in ("mistral", "gemma3") and draw.random() < 0.5
        self.has_sliding_cache |= kind == "static" and self.family in ("mistral", "gemma3")
        self.gives_mask = self.is_padded or draw.random() < 0.5
        self.branches, self.block = [], None
        # Whether some tokens ran outside any block; and whether a layer may have lost keys that no block saw it cache.
        self.lacks_ids = self.may_lack_positions = False
        self._unused = []
        shown = "family attention padding repeats_ids rotates gives_positions has_sliding_cache gives_mask"
        self.log = [" ".join(f"{name}={getattr(self, name)}" for name in shown.split())]

    def note(self, branch, *words):
        self.log.append(" ".join(map(str, [f"  cache {self.branches.index(branch)}:", *words])))

    def act(self):
        """Up to three changes, and then a call."""
        branch = self.draw.choice(self.branches)
        for _ in range(self.draw.choice([0, 0, 1, 1, 1, 2, 3])):
            change = self.draw.choice(STATIC_CHANGES if self.kind == "static" else CHANGES)
            branch = change(self, branch) or branch
        call = self.draw.choice(CALLS) if len(set(self._full_widths(branch))) < 2 else History.step
        (History.prefill if branch.length > LONGEST else call)(self, branch)

    def act_outside(self):
        """A call that no block sees. It is on a whole cache, since nothing need show that any other had gaps."""
        self.log.append("outside any block")
        lengths = {branch.cache: branch.bounds[-1] for branch in self.branches}
        whole = [branch for branch in self.branches if not branch.is_evicted and branch.length < LONGEST]
        if not whole or self.draw.random() < 0.3:
            self.prefill()
        else:
            branch = self.draw.choice(whole)
            if self.kind != "static" and self.draw.random() < 0.5:
                self.crop(branch)
            self.draw.choice(CALLS)(self, branch)
        self.may_lack_positions |= any(
            branch.length < lengths.get(branch.cache, 0) for branch in self.branches
        )

    # Calls

    def prefill(self, _=None):
        def empty():
            return DynamicCache(config=self.model.config if self.has_sliding_cache else None)

        rows = len(self.padding)
        branch = Branch(empty(), Held(empty(), empty(), [[] for _ in range(rows)]), [None] * rows)
        if self.kind == "static":
            branch.cache = StaticCache(self.model.config, max_cache_len=LONGEST + 10)
        # The user may empty an old cache, and use it again.
        if self.branches and self.draw.random() < 0.5:
            branch.cache = self.branches.pop().cache
            branch.cache.reset()
            self.log.append("  the last cache is reset")
        self.branches.append(branch)
        ids = self._ids(rows, self.draw.randint(9, 12))
        for row, padding in zip(ids, self.padding, strict=True):
            row[:padding] = [0] * padding
            row[padding + self.draw.randint(1, 4)] = MARK
        generates = self.kind != "bridge" and self.draw.random() < 0.33
        (self._generate if generates else self._forward)(branch, ids)

    def step(self, branch):
        ids = [[token] for token in branch.unread] if branch.unread else self._ids(len(branch.inputs), 1)
        self._forward(branch, ids)

    def steps(self, branch):
        for _ in range(3):
            self.step(branch)

    def turn(self, branch):
        self._forward(branch, self._turn(branch))

    def answer(self, branch):
        # generate numbers the tokens by its mask, which is right for whole or true positions only.
        can_generate = not branch.is_evicted or (self.gives_positions and not self.is_padded)
        (self._generate if can_generate and self.kind != "bridge" else self._forward)(
            branch, self._turn(branch)
        )

    def _ids(self, rows, count):
        """The rows differ at every slot, so that no two of them hold the same cache."""
        columns = []
        for _ in range(count):
            if self.repeats_ids:
                columns.append(self.draw.sample(range(3, 10), rows))
                continue
            if len(self._unused) < rows:
                self._unused = self.draw.sample(range(10, VOCAB), VOCAB - 10)
            columns.append([self._unused.pop() for _ in range(rows)])
        return [list(row) for row in zip(*columns, strict=True)]

    def _turn(self, branch):
        ids = self._ids(len(branch.inputs), self.draw.randint(2, 4))
        return [[last, *row] for last, row in zip(branch.unread, ids, strict=True)] if branch.unread else ids

    def _tokens(self, branch, ids):
        tokens = [[Token(token, is_real=token != 0) for token in row] for row in ids]
        for row in tokens:
            row[0].is_generated = bool(branch.unread) or len(row) == 1
        return tokens

    def _forward(self, branch, ids):
        tokens, options = self._tokens(branch, ids), {}
        positions = self._positions(branch, tokens) if self.gives_positions else None
        if self.gives_mask:
            options["attention_mask"] = self._mask(branch, tokens)
        press = self._press_in_call(branch)
        self.note(branch, "call", ids, press or "")
        self._count(branch, tokens, is_step=len(ids[0]) == 1)
        for one in branch.inputs:
            one.is_own_loop = True
        with self._hooked(press, branch.cache):
            output = self.model(
                torch.tensor(ids), past_key_values=branch.cache, position_ids=positions, **options
            )
        self._follow(branch, tokens, positions, press, getattr(output, "logits", output))

    def _generate(self, branch, ids):
        tokens = self._tokens(branch, ids)
        earlier = [[token.id for token in row] for row in branch.held.rows]
        whole = torch.tensor([row + new for row, new in zip(earlier, ids, strict=True)])
        gives_all = not branch.is_evicted and self.draw.random() < 0.7
        press = self._press_in_call(branch) if self.gives_positions else None
        count = self.draw.randint(2, 4)
        self.note(
            branch, f"generate {count} after", "the text and" if gives_all else "only", ids, press or ""
        )
        with self._hooked(press, branch.cache):
            output = self.model.generate(
                whole if gives_all else torch.tensor(ids),
                attention_mask=(whole != 0).long(),
                past_key_values=branch.cache,
                max_new_tokens=count,
                do_sample=False,
                suppress_tokens=[0],
                output_logits=True,
                return_dict_in_generate=True,
            )
        for logits, chosen in zip(output.logits, output.sequences.T[-count:], strict=True):
            positions = self._positions(branch, tokens)
            self._count(branch, tokens, is_step=False)
            self._follow(branch, tokens, positions, press, logits[:, None])
            tokens = [[Token(token, is_generated=True)] for token in chosen.tolist()]
        for row, (last,) in zip(branch.held.rows, tokens, strict=True):
            row[-1].unread = last.id

    def _positions(self, branch, tokens):
        rows = zip(branch.held.rows, tokens, strict=True)
        real = torch.tensor([[token.is_real for token in row + new] for row, new in rows])
        return (real.cumsum(1) - 1).clamp(min=0)[:, branch.length :]

    def _mask(self, branch, tokens):
        """By index in the cache, which is how the host reads it."""
        new = torch.tensor([[token.is_real for token in row] for row in tokens])
        if not branch.length:
            return new.long()
        old = branch.held.real
        if branch.is_evicted and not self.has_sliding_cache:
            old = old.gather(1, branch.held.slots(0)[:, 0])
        return torch.cat([old, new], 1).long()

    def _hooked(self, press, cache):
        hooks = ExitStack()
        for module in self.model.modules() if press else ():
            if type(module).__name__.endswith("Attention"):
                evict = partial(press, cache, [module.layer_idx])
                hooks.enter_context(module.register_forward_hook(lambda *_, evict=evict: evict() and None))
        return hooks

    def _count(self, branch, tokens, is_step):
        """Decides which input each row of a call belongs to."""
        if len(set(branch.inputs)) < len(branch.inputs):
            branch.inputs = [None] * len(branch.inputs)
        for number, (row, earlier) in enumerate(zip(branch.held.rows, branch.inputs, strict=True)):
            goes_on = (
                earlier is not None
                and earlier.block is self.block
                and earlier.tokens == row
                and (earlier.cache is branch.cache or (is_step and earlier.is_own_loop))
            )
            if not goes_on:
                branch.inputs[number] = Input(self.block, len(Text(row).tokens), has_past=bool(row))
                if self.block is not None:
                    self.block.inputs.append(branch.inputs[number])
            branch.inputs[number].tokens = row + tokens[number]
            branch.inputs[number].cache = branch.cache

    def _follow(self, branch, tokens, positions, press, logits):
        earlier = [bound for bound in branch.bounds if bound < branch.length]
        branch.bounds = [*earlier, branch.length, branch.length + len(tokens[0])]
        expected = self.twin.run(branch.held, tokens, positions, self.block.edits if self.block else ())
        real = branch.held.real[:, -logits.shape[1] :]
        assert_close(logits[real], expected[:, -logits.shape[1] :][real])
        branch.was_seen = self.block is not None
        if self.block is None:
            self.lacks_ids = True
        else:
            rows = zip(branch.held.rows, tokens, strict=True)
            self.block.calls.append([(Text(row), [token.is_real for token in new]) for row, new in rows])
        if press:
            branch.held.change(press)
            branch.is_evicted = bool(self._full_widths(branch))

    # Changes

    def fork(self, branch):
        self.note(branch, f"deepcopy, as cache {len(self.branches)}")
        copied = replace(branch, cache=copy.deepcopy(branch.cache), held=branch.held.copy())
        copied.inputs = list(branch.inputs)
        self.branches.append(copied)
        return copied

    def copy(self, branch):
        self.note(branch, "replaced by its deepcopy")
        branch.change(copy.deepcopy)

    def wrap(self, branch):
        if not self.has_sliding_cache:
            self.note(branch, "wrapped anew")
            branch.change(lambda cache: DynamicCache([(layer.keys, layer.values) for layer in cache.layers]))

    def crop(self, branch):
        count = self.draw.randint(1, 3)
        length = branch.length - count
        tails = [branch.held.slots(layer)[..., -count:] for layer in range(len(branch.widths))]
        if self.has_sliding_cache or length < 9 or min(branch.widths) <= count + max(self.padding):
            return
        if any((tail != torch.arange(length, branch.length)).any() for tail in tails):
            return
        trial = branch.held.copy()
        trial.change(in_place("crop", -count))
        if self.gives_positions or apparent_length(trial, branch.bounds) == length:
            self.note(branch, "crop", count)
            branch.change(in_place("crop", -count))
            branch.held.rows = [row[:length] for row in branch.held.rows]

    def reorder(self, branch):
        rows = len(branch.inputs)
        self._take_rows(branch, self.draw.sample(range(rows), rows), "reorder_cache")

    def drop_rows(self, branch):
        rows = len(branch.inputs)
        self._take_rows(branch, self.draw.sample(range(rows), max(rows - 1, 1)), "batch_select_indices")

    def repeat_rows(self, branch):
        if len(branch.inputs) < 3:
            self._take_rows(branch, sorted([*range(len(branch.inputs))] * 2), "batch_select_indices")

    def _take_rows(self, branch, rows, method):
        self.note(branch, method, rows)
        branch.change(in_place(method, torch.tensor(rows)))
        branch.held.rows = [list(branch.held.rows[row]) for row in rows]
        branch.inputs = [branch.inputs[row] for row in rows]

    def evict(self, branch):
        if not branch.was_seen:
            return
        press = self._press(
            branch, max(branch.widths), keeps_newest=self.draw.random() < 0.5, is_in_call=False
        )
        trial = branch.held.copy()
        trial.change(press)
        if self.gives_positions or apparent_length(trial, branch.bounds) == branch.length:
            self.note(branch, press)
            branch.change(press)
            branch.is_evicted = bool(self._full_widths(branch))

    def _press_in_call(self, branch):
        if self.block is None or self.kind != "dynamic":
            return None
        if self.draw.random() > 0.2 or len(set(self._full_widths(branch))) > 1:
            return None
        return self._press(branch, 9, keeps_newest=True, is_in_call=True)

    def _press(self, branch, width, keeps_newest, is_in_call):
        draw = self.draw
        by = draw.choice([(), (), ("layer",), ("head",), ("layer", "row", "head"), ("layer", "row", "head")])
        budgets = (draw.randint(3, max(3, width - 2)),) * 2
        # One mask serves all layers, so their lengths can differ only where the host makes none.
        if self.attention == "sdpa" and self.family in FAMILIES[:5] and not self.is_padded and not is_in_call:
            budgets = draw.choice([budgets, budgets, (budgets[0], draw.randint(3, max(3, width)))])
        spares_padding = bool(by) or is_in_call or self.has_sliding_cache or draw.random() < 0.5
        return Press(
            budgets,
            by,
            is_sorted=draw.random() < 0.6,
            rotates=self.rotates,
            keeps_newest=keeps_newest,
            spared=self._end_of_padding(branch) * spares_padding,
            seed=draw.randrange(10**6),
        )

    def _end_of_padding(self, branch):
        if not (self.is_padded and branch.is_evicted) or self.has_sliding_cache:
            return max(self.padding)
        is_padding = ~branch.held.real.gather(1, branch.held.slots(0)[:, 0]).all(0)
        return max(is_padding.nonzero().flatten().tolist(), default=-1) + 1

    def _full_widths(self, branch):
        layers = branch.held.cache.layers if branch.length else ()
        return [layer.keys.shape[2] for layer in layers if not layer.is_sliding]

    @property
    def may_be_ambiguous(self):
        """In the first layer, a token's copies differ only by the positions that they ran at."""
        rows = [row for branch in self.branches if branch.is_evicted for row in branch.held.rows]
        return not self.gives_positions and any(len({token.id for token in row}) < len(row) for row in rows)


def apparent_length(held, bounds):
    """Where the next token seems to come, or None if the cache alone leaves that open.

    The newest tokens that no layer holds were cropped if nothing else of their call is missing, and else evicted.
    """
    length, layers = bounds[-1], [held.slots(layer) for layer in range(len(held.shadow.layers))]
    ends = torch.stack([slots.amax((1, 2)) + 1 for slots in layers]).amax(0).unique().tolist()
    if ends == [length]:
        return length
    if len(ends) > 1 or any(layer.is_sliding for layer in held.shadow.layers):
        return None
    start = max(bound for bound in bounds if bound < ends[0])
    if all(((slots >= start).sum(2) == ends[0] - start).all() for slots in layers):
        return ends[0]
    return length if start == bounds[-2] else None


CALLS = [
    History.step,
    History.step,
    History.steps,
    History.turn,
    History.turn,
    History.answer,
    History.answer,
]
STATIC_CHANGES = [History.fork, History.copy, History.reorder]
CHANGES = [*STATIC_CHANGES, History.wrap, History.crop, History.crop]
CHANGES += [History.drop_rows, History.repeat_rows, *[History.evict] * 5]
