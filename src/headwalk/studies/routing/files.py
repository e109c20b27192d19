"""Which model a routing was made for, and the safetensors file that holds both.

Gates learned on one model mean nothing on another of the same shape. So a routing carries its `Origin`, which is
compared with the model when the routing is loaded and each time that it is put on.
"""

import json
from dataclasses import asdict, dataclass

import numpy as np
from torch import Tensor

from headwalk.errors import InputError
from headwalk.files import (
    PathLike,
    base_name,
    damaged,
    read_tensors,
    require_unchanged,
    sealed,
    write_atomically,
)
from headwalk.hosts import Host
from headwalk.hosts.fingerprints import signature
from headwalk.tap import Sublayer

FORMAT = "headwalk-routing"
# In version 1 the digest and `shares_gates` were optional.
FORMAT_VERSION = 2
_DENSE_DESCRIPTOR = "products, x, v"
# Above the rounding of a cast to bf16.
_SAME_WEIGHTS = 0.01


@dataclass(frozen=True)
class Origin:
    """The model that a routing was made for."""

    model: str
    layer_count: int
    convention: str
    # The number of heads and the descriptor's width, by layer.
    sizes: dict[int, tuple[int, ...]]
    signature: list[float]
    descriptor: str

    @classmethod
    def of(cls, host: Host, sublayers: list[Sublayer]) -> "Origin":
        sizes: dict[int, tuple[int, ...]] = {}
        names = []
        for sublayer in sublayers:
            heads, width, d_head, descriptor = host.sizes(sublayer)
            name, features = descriptor or (_DENSE_DESCRIPTOR, heads + width + heads * d_head)
            names.append(name)
            sizes[sublayer.layer] = heads, features
        return cls(
            host.name,
            len(host.sublayers),
            host.convention(),
            sizes,
            signature(host.module),
            "; ".join(dict.fromkeys(names)),
        )

    def require_match(self, host: Host, same_weights: bool) -> None:
        is_as_deep = len(host.sublayers) == self.layer_count
        other = Origin.of(host, host.select(list(self.sizes)) if is_as_deep else [])
        for name in ("layer_count", "sizes", "convention", "descriptor"):
            if getattr(self, name) != getattr(other, name):
                raise InputError(
                    f"These routing weights were made for another model ({self.model}): its "
                    f"{name.replace('_', ' ')} was {getattr(self, name)!r}, and this one's is {getattr(other, name)!r}."
                )
        mine, theirs = np.array(self.signature), np.array(other.signature)
        if same_weights and (
            mine.shape != theirs.shape or np.linalg.norm(mine - theirs) > _SAME_WEIGHTS * np.linalg.norm(mine)
        ):
            raise InputError(
                f"These routing weights were made for another model ({self.model}), of this shape but with other "
                "weights. To use them anyway, load them with strict=False."
            )


def write_routing(
    path: PathLike, tensors: dict[str, Tensor], origin: Origin, strength: float, shares_gates: bool
) -> None:
    settings = {"strength": strength, "shares_gates": shares_gates}
    fields = {"format": FORMAT, "version": FORMAT_VERSION, **settings, **asdict(origin)}
    metadata = {
        name: value if isinstance(value, str) else json.dumps(value) for name, value in fields.items()
    }
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, sealed(plain, metadata))


def _upgraded(metadata: dict[str, str]) -> dict[str, str]:
    """A file of any version as today's. A folder's path goes, since the routing may be saved again."""
    if metadata["version"] != "1":
        return metadata
    return {"shares_gates": "false", **metadata, "model": base_name(metadata["model"])}


def read_routing(path: PathLike) -> tuple[dict[str, Tensor], Origin, float, bool]:
    """The gates, their model, the strength, and whether a module's runs share a gate."""
    tensors, metadata = read_tensors(path, "routing", FORMAT_VERSION)
    try:
        require_unchanged(tensors, metadata, must_be_sealed=metadata["version"] != "1")
        metadata = _upgraded(metadata)
        sizes = {int(layer): tuple(map(int, size)) for layer, size in json.loads(metadata["sizes"]).items()}
        sample = [float(value) for value in json.loads(metadata["signature"])]
        origin = Origin(
            metadata["model"],
            int(metadata["layer_count"]),
            metadata["convention"],
            sizes,
            sample,
            metadata["descriptor"],
        )
        _require_whole(tensors, origin)
        return tensors, origin, float(metadata["strength"]), metadata["shares_gates"] == "true"
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise damaged(path, error) from error


def _require_whole(tensors: dict[str, Tensor], origin: Origin) -> None:
    shapes = {}
    for layer, (heads, features) in origin.sizes.items():
        shapes[f"gates.{layer}.weight"] = [heads**2, features]
        shapes[f"gates.{layer}.bias"] = [heads**2]
    if {name: list(tensor.shape) for name, tensor in tensors.items()} != shapes:
        raise ValueError("its tensors do not match its description")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise ValueError("a weight is NaN or infinite")
