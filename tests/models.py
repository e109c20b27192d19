"""Tiny random models of every supported family, wrapped in each host."""

import copy
from importlib import import_module

import torch
import transformers as tf

VOCAB = 61
_COMMON = dict(
    vocab_size=VOCAB,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    intermediate_size=40,
    max_position_embeddings=64,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
)
# Four query heads on two KV heads, and a head size that is not d_model / heads.
_GROUPED = dict(_COMMON, num_key_value_heads=2, head_dim=6)
_ALTERNATING = dict(sliding_window=4, layer_types=["sliding_attention", "full_attention"])

FAMILIES = {
    "gpt2": (
        "GPT2LMHeadModel",
        dict(
            vocab_size=VOCAB,
            n_embd=32,
            n_layer=2,
            n_head=4,
            n_positions=64,
            bos_token_id=1,
            eos_token_id=None,
            pad_token_id=0,
        ),
    ),
    "neox": ("GPTNeoXForCausalLM", _COMMON),
    "llama": ("LlamaForCausalLM", _GROUPED),
    "mistral": ("MistralForCausalLM", dict(_GROUPED, sliding_window=4)),
    "qwen2": ("Qwen2ForCausalLM", dict(_COMMON, num_key_value_heads=2)),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED),
    "gemma2": (
        "Gemma2ForCausalLM",
        dict(_GROUPED, **_ALTERNATING, attn_logit_softcapping=2.0, query_pre_attn_scalar=5),
    ),
    "gemma3": ("Gemma3ForCausalLM", dict(_GROUPED, **_ALTERNATING, query_pre_attn_scalar=5)),
    "gpt_oss": (
        "GptOssForCausalLM",
        dict(_GROUPED, **_ALTERNATING, num_local_experts=2, num_experts_per_tok=1),
    ),
    "phi3": ("Phi3ForCausalLM", dict(_COMMON, num_key_value_heads=2)),
    "olmo2": ("Olmo2ForCausalLM", dict(_COMMON, num_key_value_heads=2)),
    "opt": ("OPTForCausalLM", dict(_COMMON, ffn_dim=40, word_embed_proj_dim=32)),
    "bert": ("BertForMaskedLM", _COMMON),
    "vit": (
        "ViTForImageClassification",
        dict(
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=4,
            intermediate_size=40,
            image_size=12,
            patch_size=4,
        ),
    ),
}
_BY_HAND = dict(vocab_size=VOCAB, bos_token_id=1, eos_token_id=None, pad_token_id=0)
_FALCON = dict(_BY_HAND, hidden_size=32, num_hidden_layers=2, num_attention_heads=4, bias=True)
OTHERS = {
    "bloom": ("BloomForCausalLM", dict(_BY_HAND, hidden_size=32, n_layer=2, n_head=4)),
    "falcon": ("FalconForCausalLM", _FALCON),
    "falcon_alibi": ("FalconForCausalLM", dict(_FALCON, alibi=True, multi_query=False, parallel_attn=False)),
    "falcon_grouped": ("FalconForCausalLM", dict(_FALCON, new_decoder_architecture=True, num_kv_heads=2)),
    "gptj": ("GPTJForCausalLM", dict(_BY_HAND, n_embd=32, n_layer=2, n_head=4, rotary_dim=4, n_positions=64)),
    "deepseek": (
        "DeepseekV3ForCausalLM",
        dict(
            _COMMON,
            num_key_value_heads=4,
            kv_lora_rank=10,
            q_lora_rank=12,
            qk_rope_head_dim=4,
            qk_nope_head_dim=3,
            v_head_dim=5,
            first_k_dense_replace=2,
        ),
    ),
    "qwen3_5": (
        "Qwen3_5ForCausalLM",
        dict(
            _GROUPED,
            head_dim=16,
            num_hidden_layers=4,
            layer_types=["linear_attention", "full_attention"] * 2,
            linear_key_head_dim=4,
            linear_value_head_dim=4,
            linear_num_key_heads=2,
            linear_num_value_heads=2,
        ),
    ),
    "t5": (
        "T5ForConditionalGeneration",
        dict(_BY_HAND, d_model=32, d_kv=6, d_ff=40, num_layers=2, num_heads=4, decoder_start_token_id=0),
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        dict(
            _BY_HAND,
            d_model=32,
            num_mel_bins=5,
            encoder_layers=2,
            decoder_layers=2,
            encoder_attention_heads=2,
            decoder_attention_heads=4,
            encoder_ffn_dim=40,
            decoder_ffn_dim=40,
            max_source_positions=7,
            max_target_positions=32,
            decoder_start_token_id=1,
        ),
    ),
}
TEXT_FAMILIES = [name for name in FAMILIES if name != "vit"]
DECODERS = [name for name in TEXT_FAMILIES if name != "bert"]
_EAGER_ONLY = {"gemma2", "gpt_oss", "bloom", "gptj"}


def build(class_name, attention=None, seed=0, **config):
    """A model whose weights are large enough that attention is far from uniform."""
    cls = getattr(tf, class_name)
    torch.manual_seed(seed)
    model = cls(cls.config_class(**config, attn_implementation=attention)).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and name.endswith("weight")
            parameter.add_(torch.randn_like(parameter) * (0.1 if is_gain else 0.22))
    return model


def tiny(family, attention=None, seed=0, **overrides):
    class_name, config = (FAMILIES | OTHERS)[family]
    attention = attention or ("eager" if family in _EAGER_ONLY else "sdpa")
    return build(class_name, attention, seed, **{**config, **overrides})


def bridge(model, compatibility=False, tokenizer=None, **options):
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    model = copy.deepcopy(model)
    model.set_attn_implementation("eager")
    wrapped = build_bridge_from_module(
        model, type(model).__name__, hf_config=model.config, tokenizer=tokenizer
    )
    if compatibility:
        wrapped.enable_compatibility_mode(disable_warnings=True, **options)
    return wrapped.eval()


def hooked(model, tokenizer=None):
    """The same weights in TransformerLens 3's HookedTransformer, unprocessed."""
    from transformer_lens import HookedTransformer, HookedTransformerConfig
    from transformer_lens.pretrained import weight_conversions

    config = model.config
    rotary = dict(positional_embedding_type="rotary", rotary_adjacent_pairs=False)
    llama = dict(
        rotary,
        d_head=6,
        rotary_dim=6,
        n_key_value_heads=2,
        normalization_type="RMS",
        act_fn="silu",
        gated_mlp=True,
        final_rms=True,
        eps=1e-6,
    )
    name, options = {
        "gpt2": ("gpt2", dict(d_mlp=128, act_fn="gelu_new")),
        "gpt_neox": ("neox", dict(rotary, rotary_dim=2, parallel_attn_mlp=True, act_fn="gelu")),
        "llama": ("llama", llama),
        "mistral": ("mistral", dict(llama, use_local_attn=True, window_size=4, attn_types=["local"] * 2)),
    }[config.model_type]
    sizes = dict(n_layers=2, d_model=32, n_heads=4, d_head=8, d_mlp=40, n_ctx=64, d_vocab=VOCAB, device="cpu")
    wrapped = HookedTransformer(HookedTransformerConfig(**{**sizes, **options}))
    if tokenizer is not None:
        wrapped.tokenizer, wrapped.cfg.tokenizer_prepends_bos = tokenizer, False
    wrapped.load_state_dict(
        getattr(weight_conversions, f"convert_{name}_weights")(model, wrapped.cfg), strict=False
    )
    return wrapped.eval()


def token_lists(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCAB, (n,), generator=generator).tolist() for n in lengths]


def padded(sequences, side="right"):
    """Keyword arguments for one padded forward, with positions that ignore the padding."""
    width = max(map(len, sequences))
    ids = torch.zeros(len(sequences), width, dtype=torch.long)
    mask = torch.zeros_like(ids)
    for row, sequence in enumerate(sequences):
        span = slice(0, len(sequence)) if side == "right" else slice(width - len(sequence), width)
        ids[row, span] = torch.tensor(sequence)
        mask[row, span] = 1
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}


def tiny_tokenizer(adds_bos=False):
    """Splits on spaces; the word "w7" is token 7."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {"<pad>": 0, "<s>": 1, "</s>": 2, **{f"w{i}": i for i in range(3, VOCAB)}}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="w3"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


# BOS; then each message as w4 for the user or w5 for anyone else, its content, and EOS.
TEMPLATE = (
    "<s> {% for m in messages %}{{ 'w4' if m.role == 'user' else 'w5' }} {{ m.content }} </s> {% endfor %}"
)


def words(ids):
    return " ".join(f"w{token}" for token in ids)


def traced(model, tokenizer=None):
    from nnsight import TransformersModel

    return TransformersModel(
        copy.deepcopy(model), tokenizer=tokenizer or tiny_tokenizer(), task="text-generation"
    )


def in_host(model, host):
    wrappers = {
        "transformers": lambda: model,
        "nnsight": lambda: import_module("nnsight").NNsight(copy.deepcopy(model)),
        "bridge": lambda: bridge(model),
    }
    return wrappers[host]()


def logits_of(model, batch):
    """Run a batch as a user of that model's host would."""
    if not isinstance(model, torch.nn.Module):
        with model.trace(**batch):
            logits = model.output.logits.save()
        return logits
    if type(model).__name__ == "HookedTransformer":
        return model(batch["input_ids"], attention_mask=batch["attention_mask"])
    if hasattr(model, "run_with_cache"):
        rest = dict(batch)
        return model(rest.pop("input_ids", None) if "input_ids" in rest else rest.pop("pixel_values"), **rest)
    return model(**batch).logits


def attachments(model):
    """Every hook and instance-level method in a model, to compare before and after a block."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    modules = [*model.modules(), *getattr(model, "original_model", model).modules()]
    found = [
        (
            list(m._forward_hooks),
            list(m._forward_pre_hooks),
            sorted(k for k, v in vars(m).items() if hasattr(v, "__func__")),
        )
        for m in modules
    ]
    return found, sorted(vars(ALL_ATTENTION_FUNCTIONS))


HOSTS = ["transformers", "nnsight", "bridge"]


def packed(rows, by="positions"):
    """Keyword arguments for one forward on rows that each hold several documents, and where each document is."""
    width = max(sum(map(len, row)) for row in rows)
    ids, positions, numbers = torch.zeros(3, len(rows), width, dtype=torch.long)
    places = []
    for index, row in enumerate(rows):
        start = 0
        for number, document in enumerate(row, 1):
            places.append(place := (index, slice(start, start := start + len(document))))
            ids[place], positions[place], numbers[place] = (
                torch.tensor(document),
                torch.arange(len(document)),
                number,
            )
    batch = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    together = (numbers[:, :, None] == numbers[:, None]) & (numbers > 0)[:, None]
    if by.endswith("mask"):
        seen = (together if by == "bidirectional mask" else together.tril())[:, None]
        batch["attention_mask"] = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    return batch, places
