"""Which card a program is planned for: the one that it is placed on, or the one that `options(target=)` names."""

from jax.sharding import AbstractMesh

from jconv import store
from jconv.algorithms import Device
from jconv.algorithms.mosaic import arch

PORTABLE = "portable"
CAPABILITIES = {f"sm_{major}{minor}": (major, minor) for major, minor in arch.CARDS}
NAMES = (*CAPABILITIES, PORTABLE)

SYNONYMS = {"t4": "sm_75", "a100": "sm_80", "a10": "sm_86", "b200": "sm_100"}
SYNONYMS |= dict.fromkeys(("l4", "l40s"), "sm_89") | dict.fromkeys(("h100", "h200", "hopper"), "sm_90")


def device_for(default: Device, mesh: AbstractMesh, target: str | None) -> Device:
    """`default` is that of the program's platform. A card that is here serves its own target, with its tuned times."""
    if default.platform != "cuda":
        return default
    device, kind = default, getattr(mesh.abstract_device, "device_kind", "cpu")
    if kind not in ("cpu", default.kind):  # In an export, a mesh of CPUs stands for any cards.
        device = next((card for card in Device.local("cuda") if card.kind == kind), Device("cuda"))
    elif default.kind is None and target is None and Device.local("cuda"):
        store.warn_once(
            "This machine has cards of unlike compute capability, so jconv uses no kernels until jax.default_device or "
            "a mesh says which one runs the program."
        )
    capability = CAPABILITIES.get(target or PORTABLE, device.compute_capability)
    if capability is None or capability == device.compute_capability:
        return device
    return Device("cuda", None, capability, arch.CARDS[capability].cores)
