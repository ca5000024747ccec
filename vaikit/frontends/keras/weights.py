"""Finds each layer's weights as Keras does: by position, since names repeat and drift."""

import re
from collections import Counter

import h5py

from vaikit.errors import ModelError
from vaikit.frontends.keras import hdf5
from vaikit.frontends.keras.layers import HANDLERS
from vaikit.frontends.keras.network import Dialect, KerasLayer, Weight, numbered_name

_WITH_KERNEL = re.compile(r"Dense|(Depthwise)?Conv[123]D(Transpose)?")
_WITH_TWO_KERNELS = re.compile(r"SeparableConv[12]D|LSTM|GRU|SimpleRNN|ConvLSTM[123]D")
_CHILD_ORDER = ("query", "key", "value", "output", "forward", "backward", "vars")


def attach_h5_weights(model: KerasLayer, group: h5py.Group) -> None:
    if model.network is None:
        raise ValueError(f"the model is a {model.kind} with no list of layers")
    stored_layers = set(hdf5.names(group, "layer_names"))
    for layer in model.network.layers:
        if layer.name in stored_layers:
            own = hdf5.member(group, layer.name)
            share_out(layer, [hdf5.weight(own, name) for name in hdf5.names(own, "weight_names")])


def share_out(layer: KerasLayer, weights: list[Weight]) -> None:
    """An .h5 file has one list for a nested model: all its trainable weights, then all the others."""
    layer.weights = [weight for weight in weights if weight.role != "seed_generator_state"]
    if layer.kind == "TimeDistributed" and layer.inner is not None:
        share_out(layer.inner, layer.weights)
    if layer.network is None:
        return
    members = _members(layer, trainable=True)
    shares = _share(members, layer)
    if shares is None:  # A layer that two inner models share is listed once.
        firsts = {(part.name, part.kind): (part, trainable) for part, trainable in reversed(members)}
        shares = _share([entry for entry in members if entry in firsts.values()], layer)
        if shares is None:
            raise ModelError(
                f"The {len(layer.weights)} weights of the nested model {layer.name!r} cannot be matched to its layers. "
                "Save the model as .keras, which keeps each layer's weights apart."
            )
        shares = {part: shares[firsts[part.name, part.kind][0]] for part, _ in members}
    for part, own in shares.items():
        part.weights = own


def _members(layer: KerasLayer, trainable: bool) -> list[tuple[KerasLayer, bool]]:
    """Returns the innermost layers, and whether each one's weights are listed as trainable."""
    trainable = trainable and bool(layer.config.get("trainable", True))
    if layer.network is None and layer.kind != "TimeDistributed":
        return [(layer, trainable)]
    return [member for part in layer.parts() for member in _members(part, trainable)]


def _share(members: list[tuple[KerasLayer, bool]], model: KerasLayer) -> dict[KerasLayer, list[Weight]] | None:
    shares: dict[KerasLayer, list[Weight]] = {part: [] for part, _ in members}
    counts = {part: _count(part) for part in shares}
    by_name = {inner.name: part for part, count in counts.items() if count is None for inner in part.walk()}
    rest: list[Weight] = []
    for weight in model.weights:
        owner = next((by_name[name] for name in weight.name.split("/")[:-1] if name in by_name), None)
        (rest if owner is None else shares[owner]).append(weight)

    # A custom layer's weights may lack its name; they can still be placed if they must all be one layer's.
    missing = len(rest) - sum(sum(count) for count in counts.values() if count)
    nameless = [part for part in by_name.values() if not shares[part] and not _is_weightless(part)]
    if missing > 0 and len(set(nameless)) == 1:
        counts[nameless[0]] = (missing, 0)
    elif missing:
        return None

    # Keras 2 lists the trainable weights of a frozen model first, as if it were not frozen.
    for frozen_in_place in (True, False):
        early: list[tuple[KerasLayer, bool]] = []
        late: list[tuple[KerasLayer, bool]] = []
        for part, trainable in members:
            learned, fixed = counts[part] or (0, 0)
            (early if trainable or not frozen_in_place else late).extend([(part, False)] * learned)
            late.extend([(part, True)] * fixed)
        pairs = list(zip(early + late, rest, strict=True))
        if all(is_fixed == _is_statistic(weight) or _count(part) is None for (part, is_fixed), weight in pairs):
            for (part, _), weight in pairs:
                shares[part].append(weight)
            return shares
    return None


def _is_statistic(weight: Weight) -> bool:
    return weight.role.startswith(("moving_", "mean", "variance", "count"))


def _is_weightless(layer: KerasLayer) -> bool:
    is_tensorflows = layer.dialect in (Dialect.TF_FUNCTION, Dialect.TF_NODE)
    return is_tensorflows or layer.kind in ("InputLayer", "Lambda") or layer.kind in HANDLERS


def _count(layer: KerasLayer) -> tuple[int, int] | None:
    """Says how many learned weights and how many statistics a layer has, where its class tells."""
    config, kind = layer.config, layer.kind
    bias = int(config.get("use_bias", True))
    affine = int(config.get("scale", True) is True) + int(config.get("center", True))
    if layer.custom or config.get("lora_rank") or config.get("renorm") or config.get("use_gate"):
        return None
    activation = config.get("activation")
    if isinstance(activation, dict) and activation["class_name"] == "PReLU":
        return None
    if config.get("stateful") and layer.generation >= 3:
        return None
    if kind == "Bidirectional" and layer.inner is not None:
        count = _count(layer.inner)
        return count and (2 * count[0], 0)
    if _WITH_KERNEL.fullmatch(kind):
        return 1 + bias, 0
    if _WITH_TWO_KERNELS.fullmatch(kind):
        return 2 + bias, 0
    return {
        "BatchNormalization": (affine, 2),
        "SyncBatchNormalization": (affine, 2),
        "LayerNormalization": (1 if config.get("rms_scaling") else affine, 0),
        "GroupNormalization": (affine, 0),
        "Normalization": (0, 3 if config.get("mean") is None else 0),
        "EinsumDense": (2 if config.get("bias_axes") else 1, 0),
        "MultiHeadAttention": (4 * (1 + bias), 0),
        "Embedding": (1, 0),
        "PReLU": (1, 0),
        "RMSNormalization": (1, 0),
        "LayerScale": (1, 0),
    }.get(kind, (0, 0) if _is_weightless(layer) and layer.inner is None and not _is_irregular(kind) else None)


def _is_irregular(kind: str) -> bool:
    return any(word in kind for word in ("Attention", "Quantize", "RNN", "CuDNN", "Vitis", "Addons"))


def attach_archive_weights(model: KerasLayer, file: h5py.File) -> None:
    # Keras 2 on Windows wrote backslashes, and Keras 2.13 had another name for a model's layers.
    tree: dict = {}
    for path in hdf5.dataset_paths(file):
        *folders, leaf = path.replace("\\", "/").replace("_layer_checkpoint_dependencies", "layers").split("/")
        branch = tree
        for folder in folders:
            branch = branch.setdefault(folder, {})
        branch[leaf] = hdf5.weight(file, path)
    tree.pop("optimizer", None)
    _attach_branch(model, tree, {})


def _attach_branch(layer: KerasLayer, branch: dict, seen: dict[tuple[str, str], KerasLayer]) -> None:
    if layer.network is not None:
        uses: Counter[str] = Counter()
        for part in layer.network.layers:
            if part.stored and part.dialect is not Dialect.KERAS_OP:
                key = numbered_name(part.stored["class_name"].rpartition(">")[2], uses)
                _attach_branch(part, branch.get("layers", {}).get(key, {}), seen)
    elif layer.kind == "TimeDistributed" and layer.inner is not None:
        _attach_branch(layer.inner, branch.get("layer", {}), seen)
    layer.weights = _flatten(branch, "")
    for setting in ("lora_rank", "lora_alpha"):  # Keras merges the update into the kernel as it saves.
        layer.config.pop(setting, None)
    if layer.weights:
        seen[layer.name, layer.kind] = layer
    elif (layer.name, layer.kind) in seen:  # A shared layer is stored where it first appears.
        layer.weights = seen[layer.name, layer.kind].weights


def _flatten(branch: dict, prefix: str) -> list[Weight]:
    """Lists the weights in the order that an .h5 file has them."""

    def order(name: str) -> tuple[int, int, str]:
        known = [index for index, word in enumerate(_CHILD_ORDER) if word in name]
        return (known[0] if known else len(_CHILD_ORDER)), len(name), name

    weights = []
    for name in sorted(branch, key=order):
        item = branch[name]
        weights += _flatten(item, f"{prefix}{name}/") if isinstance(item, dict) else [Weight(prefix + name, item.read)]
    return weights
