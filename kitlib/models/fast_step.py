"""A faster training step on a CPU."""

from timm.models._efficientnet_blocks import SqueezeExcite
from torch import Tensor, nn
from torch.nn import functional as F


class _ChannelsLastSqueezeExcite(SqueezeExcite):
    """timm's mean gives a channels-first gradient, which slows every element-wise operation before it."""

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return super().forward(x)
        x = x.permute(0, 2, 3, 1)
        gate = self.gate(_as_linear(self.conv_expand, self.act1(_as_linear(self.conv_reduce, x.mean((1, 2))))))
        return (x * gate[:, None, None]).permute(0, 3, 1, 2)


def _as_linear(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return F.linear(x, conv.weight.flatten(1), conv.bias)


def speed_up(model: nn.Module) -> None:
    """Changes neither the weights nor what the model computes."""
    for module in model.modules():
        if type(module) is SqueezeExcite:
            module.__class__ = _ChannelsLastSqueezeExcite
        elif isinstance(module, nn.SiLU):
            module.inplace = False  # in place, autograd first copies the input
