"""`Laplacian`'s result for each layer, in words. It is worked out from the shares, so it survives a merge."""

import numpy as np
import xarray as xr

VERDICT = "laplacian_verdict"
_FAULTS = {
    "is_reversible": "the walk is not reversible",
    "is_transpose_consistent": "O_ji is not O_ij transposed",
    "is_inverse_consistent": "O_ji is not O_ij inverted",
}


def verdict_keys(data: xr.Dataset) -> list[str]:
    prefixes = (str(name).removesuffix("is_laplacian") for name in data if str(name).endswith("is_laplacian"))
    return [prefix + VERDICT for prefix in prefixes if all(prefix + key in data for key in _FAULTS)]


def verdicts(data: xr.Dataset, key: str) -> xr.DataArray:
    prefix = key.removesuffix(VERDICT)

    def verdict(layer: xr.Dataset) -> str:
        if np.isnan(layer[f"{prefix}is_laplacian"]):
            return "not measured"
        if np.isnan(layer[f"{prefix}transpose_defect"]):
            return "not a Laplacian: the walk is not reversible, and has no reverse edges"
        shares = {fault: float(layer[prefix + name]) for name, fault in _FAULTS.items()}
        faults = [
            f"{fault} in {1 - share:.0%} of inputs" if share > 0 else fault
            for fault, share in shares.items()
            if share < 1
        ]
        return f"not a Laplacian: {'; '.join(faults)}" if faults else "a connection Laplacian"

    texts = [verdict(data.sel(layer=layer)) for layer in data["layer"].values]
    return xr.DataArray(texts, data[f"{prefix}is_laplacian"].coords, "layer", key)


def verdict_lines(data: xr.Dataset) -> list[str]:
    lines = []
    for key in verdict_keys(data):
        texts = verdicts(data, key).to_series()
        lines += [f"Layers {texts.index[texts == text].tolist()}: {text}." for text in texts.unique()]
    return lines
