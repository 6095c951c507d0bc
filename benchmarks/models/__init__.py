"""Stock networks for the benchmarks and the tests, each in Flax Linen and in PyTorch. None of them knows of jconv."""

from benchmarks.models import conformer, convnext, efficientnet, mobilenet, resnet, unet
from benchmarks.models.convnext import ConvNeXt
from benchmarks.models.mobilenet import MobileNetV2
from benchmarks.models.network import IMAGES, Network, initial_variables

__all__ = ["MODELS", "NETWORKS", "SMALL_MODELS", "ConvNeXt", "MobileNetV2", "Network", "initial_variables"]

NETWORKS = {
    "resnet50": resnet.RESNET50,
    "resnext50": resnet.RESNEXT50,
    "convnext_t": convnext.CONVNEXT_T,
    "mobilenet_v2": mobilenet.MOBILENET_V2,
    "efficientnet_b0": efficientnet.EFFICIENTNET_B0,
    "unet": unet.UNET,
    "conformer": conformer.CONFORMER,
}

# The image classifiers alone.
MODELS = {name: network.model for name, network in NETWORKS.items() if network.shape == IMAGES}
SMALL_MODELS = {name: NETWORKS[name].small_model for name in MODELS}
