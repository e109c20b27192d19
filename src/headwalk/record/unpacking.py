"""The record of a call on packed rows, as the record of a padded batch with one document in each row."""

from dataclasses import replace
from functools import partial

from headwalk.record.attention import Attention, EdgeSet, Rewrite
from headwalk.record.call import AttentionCall
from headwalk.record.gradients import relaid_fields
from headwalk.record.packing import Packing
from headwalk.record.routes import Routes
from headwalk.record.tokens import Tokens
from headwalk.record.visibility import Visibility


def _visibility(packed: Visibility, documents: Packing, tokens: Tokens) -> Visibility:
    visibility = Visibility(tokens.real, tokens.real, packed.before, packed.after)
    if packed.irregular is None:
        return visibility
    counts = documents.apart(packed.edge_counts) * tokens.real
    return replace(visibility, irregular=documents.pairs_apart(packed.irregular), irregular_counts=counts)


def _attention(packed: Attention, documents: Packing, tokens: Tokens) -> Attention:
    def edge_set(edges: EdgeSet) -> EdgeSet:
        return EdgeSet(documents.apart(edges.rows, 2), documents.apart(edges.keys))

    def rewrite(old: Rewrite) -> Rewrite:
        edges, positions = edge_set(old.edges), tokens.positions
        edges = replace(edges, rows=edges.rows & tokens.real[:, None])
        new = replace(old, edges=edges, query_positions=positions, key_positions=positions)
        return new.with_lender(lambda lender: _attention(lender, documents, tokens))

    blocks = packed.block_scores
    return replace(
        packed,
        visibility=_visibility(packed.visibility, documents, tokens),
        masked=tuple(map(edge_set, packed.masked)),
        dropped=tuple(map(edge_set, packed.dropped)),
        score_rewrites=tuple(map(rewrite, packed.score_rewrites)),
        pattern_rewrites=tuple(map(rewrite, packed.pattern_rewrites)),
        block_scores=None if blocks is None else replace(blocks, block_of=documents.apart(blocks.block_of)),
        **relaid_fields(packed, partial(documents.apart, dim=2), "q", "k", "row_scale"),
        **relaid_fields(packed, documents.pairs_apart, "bias", "given_scores", "given_pattern"),
    )


def unpacked(call: AttentionCall, documents: Packing | None = None) -> AttentionCall:
    """All of the call's documents, or just these."""
    if call.tokens.packing is None:
        return call
    tokens = call.tokens.apart if documents is None else call.tokens.of_documents(documents)
    documents, routes = documents or call.tokens.packing, call.routes
    if isinstance(routes, Routes):
        routes = replace(routes, **relaid_fields(routes, documents.apart, "by_query", "by_key"))
    return replace(
        call,
        attention=_attention(call.attention, documents, tokens),
        tokens=tokens,
        routes=routes,
        row_values=tuple((documents.apart(rows, 2), documents.apart(v, 2)) for rows, v in call.row_values),
        **relaid_fields(call, partial(documents.apart, dim=2), "v"),
        **relaid_fields(call, documents.apart, "x", "state", "value_scale", "gate"),
        **relaid_fields(call, documents.apart, "residual", "stream", "output", "z", "query_state"),
    )
