"""What a host needs to know of an edit: the named sites at which it may write."""

from jaxtyping import Float
from torch import Tensor

from headwalk.record.call import AttentionCall
from headwalk.record.tokens import Tokens

State = Float[Tensor, "batch query d"]
HeadOutputs = Float[Tensor, "batch query head d_head"]


class EditStep:
    """One edit at one layer of one forward call. Hosts call these methods in the order written."""

    needs_weights = False

    def residual(self, state: State, tokens: Tokens) -> State:
        return state

    def attention_input(self, state: State, tokens: Tokens) -> State:
        return state

    def scores(self, call: AttentionCall) -> AttentionCall:
        return call

    def pattern(self, call: AttentionCall) -> AttentionCall:
        return call

    def values(self, call: AttentionCall) -> AttentionCall:
        return call

    def z(self, z: HeadOutputs, call: AttentionCall) -> HeadOutputs:
        return z

    def recorded(self, call: AttentionCall) -> AttentionCall:
        """A record that describes what `z` did. Called once every step has edited z."""
        return call
