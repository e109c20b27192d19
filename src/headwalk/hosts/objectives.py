"""What a language model's logits predict."""

from headwalk.hosts.base import Host


def predicts_next_token(host: Host) -> bool | None:
    """True for a model that generates, False for a masked language model, and None where its classes do not say."""
    kinds = {type(module) for module in host.module.modules()}
    if any(kind.__name__.endswith("ForMaskedLM") for kind in kinds):
        return False
    if any(hasattr(kind, "can_generate") and kind.can_generate() for kind in kinds):
        return True
    return None
