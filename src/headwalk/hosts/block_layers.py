"""What the sublayers of every host share: a block takes its state first, and names things as transformers does."""

from torch import Tensor

from headwalk.hosts.arguments import hidden_state, with_hidden_state
from headwalk.tap import Arguments, Draft, Sublayer, Wiring


class BlockSublayer(Sublayer):
    mask_argument = "attention_mask"
    checkpointer = "_gradient_checkpointing_func"

    def as_rows(self, states: Tensor) -> Tensor:
        """As `[batch, pos, d]`."""
        return states

    def as_given(self, rows: Tensor, like: Tensor) -> Tensor:
        return rows.view(like.shape)

    def enter_block(self, draft: Draft, args: tuple, kwargs: dict) -> Arguments | None:
        if not draft.edits:
            return None
        state = hidden_state(args, kwargs)
        rows = None if state is None else self.as_rows(state)
        edited = draft.edit_state("residual", rows)
        if edited is rows or edited is None or state is None:
            return None
        return with_hidden_state(args, kwargs, self.as_given(edited, state))

    def read_residual(self, wiring: Wiring) -> None:
        # The first part to run gets the stream after any edit to the block's input.
        def read(draft: Draft, args: tuple, kwargs: dict) -> None:
            if draft.residual is None and draft.entered_block:
                draft.residual = hidden_state(args, kwargs)

        for part in self.running_block.children():
            wiring.before(part, read, first=True)
