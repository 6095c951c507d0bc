"""Which card a program is being traced for. A pattern that asks must be right on any other, if slower."""

from jconv.algorithms import Device
from jconv.planning import options, placement, targets


def current() -> Device | None:
    """None unless it is one of NVIDIA's."""
    target = options.current().target
    default = Device.of("cuda" if target in targets.CAPABILITIES else None)
    return targets.device_for(default, placement.visible_mesh(), target) if default.platform == "cuda" else None
