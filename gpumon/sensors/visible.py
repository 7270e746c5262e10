"""Which physical GPUs a process means by ``cuda:0``, ``cuda:1`` and so on."""

from collections.abc import Callable, Mapping

import msgspec

from gpumon.protocol.records import Gpu


def in_order(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu] | None:
    """One vendor's GPUs as a process with this environment numbers them. None if unknowable."""
    if gpus and gpus[0].vendor == "amd":
        return _hip_order(gpus, environment)
    return _cuda_order(gpus, environment)


def marked(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
    order = in_order(gpus, environment) if any(name in environment for name in names) else gpus
    seen = None if order is None else {uuid for gpu in order for uuid in (gpu.uuid, gpu.parent)}
    return [
        msgspec.structs.replace(gpu, visible=None if seen is None else gpu.uuid in seen)
        for gpu in gpus
    ]


def identify(
    gpus: list[Gpu], uuid: str, bus: str | None, environment: Mapping[str, str], ordinal: int = 0
) -> Gpu | None:
    """The GPU that PyTorch describes so, in a process with this environment."""
    digits = _digits(uuid)
    sliced = {gpu.parent for gpu in gpus}
    whole = [gpu for gpu in gpus if gpu.uuid not in sliced]
    # ROCm's UUID is 16 characters of text, which PyTorch prints as if they were 16 bytes.
    by_uuid = [
        gpu
        for gpu in whole
        if digits in (_digits(gpu.uuid), _digits(gpu.hip_uuid or "?").encode().hex())
    ]
    by_bus = [gpu for gpu in whole if bus and (gpu.bus or "").partition(".")[0] == bus]
    for matches in (by_uuid, by_bus):
        if len(matches) == 1:
            return matches[0]
    vendors = {gpu.vendor for gpu in gpus}
    order = in_order(gpus, environment) if len(vendors) == 1 else None
    return order[ordinal] if order and ordinal < len(order) else None


def _digits(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-").removeprefix("mig-").replace("-", "")


def _select(setting: str | None, gpus: list[Gpu], named: Callable[[str], list[Gpu]]) -> list[Gpu]:
    """An entry that means no GPU, or more than one, ends the list."""
    if setting is None:
        return gpus
    chosen: list[Gpu] = []
    for entry in (each.strip() for each in setting.split(",")):
        is_number = entry.isascii() and entry.isdigit() and len(entry) < 6
        matches = gpus[int(entry) : int(entry) + 1] if is_number else named(entry.lower())
        if not entry or len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def _cuda_order(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu] | None:
    cards = sorted((gpu for gpu in gpus if not gpu.parent), key=lambda g: (g.bus or "", g.index))
    setting = environment.get("CUDA_VISIBLE_DEVICES")
    by_number = setting is None or any(entry.strip().isdigit() for entry in setting.split(","))
    models = {(gpu.model_id, gpu.total_bytes) for gpu in cards}
    if by_number and len(models) > 1 and environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        return None  # CUDA puts the fastest first, by a rule of its own
    chosen = _select(
        setting, cards, lambda entry: [gpu for gpu in gpus if gpu.uuid.lower().startswith(entry)]
    )
    # A card that is cut into slices stands for its first.
    return [next((each for each in gpus if each.parent == gpu.uuid), gpu) for gpu in chosen]


def _hip_order(gpus: list[Gpu], environment: Mapping[str, str]) -> list[Gpu]:
    def select(setting: str | None, among: list[Gpu]) -> list[Gpu]:
        def named(entry: str) -> list[Gpu]:
            return [gpu for gpu in among if (gpu.hip_uuid or "").lower().startswith(entry)]

        return _select(setting, among, named)

    ordered = sorted(gpus, key=lambda gpu: gpu.index if gpu.hip_id is None else gpu.hip_id)
    left = select(environment.get("ROCR_VISIBLE_DEVICES"), ordered)
    cuda = environment.get("CUDA_VISIBLE_DEVICES")
    return select(environment.get("HIP_VISIBLE_DEVICES", cuda), left)
