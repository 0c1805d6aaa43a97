"""How a model's weights are stored, and which kernels a GPU runs them with."""

import re
from collections import Counter
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from loratwin.core.errors import InputError
from loratwin.core.estimate.architecture import Linear


class WeightType(NamedTuple):
    name: str
    bytes_per_weight: float  # with its share of the scales
    kernel: str
    # An older GPU unpacks the weights, and multiplies in 16 bits.
    native_from_capability: float = 0

    def kernel_on(self, capability: float) -> str:
        return self.kernel if capability >= self.native_from_capability else WEIGHT_ONLY


BF16, WEIGHT_ONLY = "bf16", "weight_only"
# Tensor cores run these kernels this many times as fast as 16-bit ones.
SPEED_UP = {"fp8": 2, "fp8_block": 2, "fp4": 4}
UNQUANTIZED = WeightType("bf16", 2, BF16)
WEIGHT_TYPES = {
    kind.name: kind
    for kind in (
        WeightType("fp8", 1, "fp8", 8.9),
        WeightType("fp4", 1 / 2 + 1 / 16, "fp4", 10),
        WeightType("mxfp4", 1 / 2 + 1 / 32, "mxfp4"),
        WeightType("w8a8", 1, "fp8"),
        WeightType("w8a16", 1, WEIGHT_ONLY),
        WeightType("w4a16", 1 / 2 + 2.5 / 128, WEIGHT_ONLY),
    )
}
_FP8_BLOCKS = WEIGHT_TYPES["fp8"]._replace(kernel="fp8_block")
_OTHER_NAMES = {
    **dict.fromkeys(("awq", "awq_marlin", "gptq", "gptq_marlin"), "w4a16"),
    **dict.fromkeys(("nvfp4", "modelopt_fp4"), "fp4"),
}
# vLLM's names that say only where to look, so the model's files decide.
_FROM_FILES = ("compressed-tensors", "modelopt")
_MODELOPT = {"FP8": "fp8", "MXFP8": "fp8", "NVFP4": "fp4", "W4A16_NVFP4": "w4a16"}
_LEFT_OUT_KEYS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers")
_LAYER = re.compile(r"(?!mtp).*layers\.(\d+)\.?|(?<=experts)\.\d+")
_PARENTS = {
    "attention": "self_attn self_attn.indexer mixer attn",
    "state": "linear_attn mixer mamba",
    "mlp": "mlp mixer feed_forward",
    "shared_experts": "mlp.shared_expert mlp.shared_experts mixer.shared_experts shared_mlp",
    "experts": "experts",
    "convolution": "",
    "draft": "",
}


def weight_type(config: dict[str, Any], asked: str | None, model: str) -> WeightType:
    """The type that was asked for, or else the one in the model's files."""
    name = str(asked).strip().lower()
    if name in ("bf16", "fp16", "none") and asked is not None:
        return UNQUANTIZED
    if asked is not None and name not in (*WEIGHT_TYPES, *_OTHER_NAMES, *_FROM_FILES):
        raise InputError(f"--quantization is {asked!r}. Give one of: {', '.join(WEIGHT_TYPES)}.")
    stored = stored_type(config, model)
    if name in _FROM_FILES and stored is UNQUANTIZED:
        raise InputError(
            f"--quantization is {asked}, but the files of {model} name no weight type. "
            f"Give one of: {', '.join(WEIGHT_TYPES)}."
        )
    if name in (stored.name, "none", *_FROM_FILES):
        return stored
    if name in _OTHER_NAMES and stored is not UNQUANTIZED:
        return stored
    return WEIGHT_TYPES[_OTHER_NAMES.get(name, name)]


def stored_type(config: dict[str, Any], model: str) -> WeightType:
    settings = _settings(config)
    if not settings:
        return UNQUANTIZED
    method = str(settings.get("quant_method") or "modelopt" * ("quant_algo" in settings)).lower()
    if method in ("fp8", "fbgemm_fp8"):
        return _FP8_BLOCKS if settings.get("weight_block_size") else WEIGHT_TYPES["fp8"]
    name = {
        "mxfp4": "mxfp4",
        "awq": "w4a16",
        "gptq": {"4": "w4a16", "8": "w8a16"}.get(str(settings.get("bits"))),
        "modelopt": _modelopt_type(settings),
        "compressed-tensors": _compressed_tensors_type(settings),
    }.get(method)
    if name is None:
        raise InputError(
            f"{model} is quantised with {method[:40]!r} in a way that loratwin cannot estimate. It "
            f"knows AWQ, GPTQ and {', '.join(WEIGHT_TYPES)}. Measure it with loratwin profile."
        )
    groups = [
        _keys(_keys(each).get("weights")) for each in _keys(settings.get("config_groups")).values()
    ]
    size = next(filter(None, (each.get("group_size") for each in (settings, *groups))), None)
    if name == "w4a16" and isinstance(size, int) and size >= 16:  # weights that share a scale
        return WEIGHT_TYPES[name]._replace(bytes_per_weight=1 / 2 + 2.5 / size)
    return WEIGHT_TYPES[name]


def type_of(linear: Linear, config: dict[str, Any], usual: WeightType) -> WeightType:
    """A checkpoint may list the modules that it leaves unquantised, or the type of each."""
    settings = _settings(config)
    settings = settings | _keys(settings.get("quantization"))
    if by_module := _keys(settings.get("quantized_layers")):
        by_kind = {_LAYER.sub("", name): each for name, each in by_module.items()}
        kinds = [
            _keys(each).get("quant_algo") for name, each in by_kind.items() if _names(name, linear)
        ]
        return WEIGHT_TYPES.get(_MODELOPT.get(str(kinds[0]), ""), usual) if kinds else UNQUANTIZED
    listed = next(filter(None, map(settings.get, _LEFT_OUT_KEYS)), None)
    patterns = [str(each) for each in listed] if isinstance(listed, list) else []
    naming = {kind for kind in {_LAYER.sub("", each) for each in patterns} if _names(kind, linear)}
    named = [each for each in patterns if _LAYER.sub("", each) in naming]
    layers = {found[1] if (found := _LAYER.match(each)) else None for each in named}
    return UNQUANTIZED if None in layers or 2 * len(layers) > linear.layers else usual


def _names(pattern: str, linear: Linear) -> bool:
    """Whether a pattern for a layer's modules takes in this one, under any of its names."""
    paths = [
        f".{parent}.{name}"
        for parent in _PARENTS[linear.part].split()
        for name in (linear.name, *linear.stored_names)
    ]
    pattern = re.sub(r"^\w+\.(?=experts)", "", pattern)
    if pattern.startswith("re:"):  # only its words are compared, so that no file's pattern is run
        pattern = re.sub(r"\.[*+]", "*", pattern[3:]).replace("\\", "").rstrip("$")
        if found := re.fullmatch(r"([^(]*)\(([^)]*)\)([^(]*)", pattern):
            return any(_names(found[1] + word + found[3], linear) for word in found[2].split("|"))
    glob = pattern.strip("*.")
    end = "*" if pattern.endswith("*") and not pattern.endswith(".*") else ".*"
    return bool(glob) and any(fnmatchcase(f"{path}.", f"*.{glob}{end}") for path in paths)


def stores_fp8_kv_cache(config: dict[str, Any]) -> bool:
    """From vLLM 0.14, such a model's KV cache is FP8 unless another type is asked for."""
    settings = _settings(config)
    has_scheme = "quant_algo" in settings and bool(settings.get("kv_cache_scheme"))
    return has_scheme or _modelopt(settings, "kv_cache_quant_algo") == "FP8"


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    settings = config.get("quantization_config") or config.get("compression_config")
    settings = settings or _keys(config.get("text_config")).get("quantization_config")
    return _keys(settings) or ({"quant_method": settings} if settings else {})


def _modelopt(settings: dict[str, Any], key: str) -> str:
    return str(_keys(settings.get("quantization")).get(key) or settings.get(key)).upper()


def _modelopt_type(settings: dict[str, Any]) -> str | None:
    """Of a checkpoint of several types, that of most of its modules."""
    by_module = _keys((settings | _keys(settings.get("quantization"))).get("quantized_layers"))
    kinds = Counter(str(_keys(each).get("quant_algo")) for each in by_module.values())
    return _MODELOPT.get(
        max(kinds, key=kinds.__getitem__, default=_modelopt(settings, "quant_algo"))
    )


def _compressed_tensors_type(settings: dict[str, Any]) -> str | None:
    names = set()
    for group in map(_keys, _keys(settings.get("config_groups")).values()):
        weights = _keys(group.get("weights"))
        # Published files have the key, which is null if only the weights are quantised.
        is_weight_only = group.get("input_activations", True) is None
        by_kind = {
            "8 float": "w8a16" if is_weight_only else "fp8",
            "8 int": "w8a16" if is_weight_only else "w8a8",
            "4 float": "w4a16" if is_weight_only else "fp4",
            "4 int": "w4a16",
        }
        names.add(by_kind.get(f"{weights.get('num_bits')} {weights.get('type', 'int')}"))
    return names.pop() if len(names) == 1 else None


def _keys(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
