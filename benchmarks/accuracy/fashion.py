"""Trains three small networks on Fashion-MNIST. Needs PyTorch."""

from pathlib import Path

import torch
from torch import nn

from benchmarks.accuracy.datasets import fashion

EPOCHS = 2
BATCH = 128


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def head(channels: int) -> list[nn.Module]:
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10)]


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*unit(inputs, outputs, 3, stride), nn.ReLU(), *unit(outputs, outputs, 3))
        self.skip = nn.Sequential(*unit(inputs, outputs, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.body(x) + self.skip(x))


class Inverted(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        wide = 4 * inputs
        self.skips = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            *unit(inputs, wide, 1), nn.ReLU6(), *unit(wide, wide, 3, stride, wide), nn.ReLU6(), *unit(wide, outputs, 1)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x) if self.skips else self.body(x)


def plain() -> nn.Module:
    return nn.Sequential(
        *[*unit(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2)],
        *[*unit(16, 32, 3), nn.ReLU(), *unit(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)],
        *[nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10)],
    )


def residual() -> nn.Module:
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 32, 1), Residual(32, 64, 2)]
    return nn.Sequential(*unit(1, 16, 3, 2), nn.ReLU(), *blocks, *head(64))


def mobile() -> nn.Module:
    blocks = [Inverted(*sizes) for sizes in ((16, 16, 1), (16, 24, 2), (24, 24, 1), (24, 32, 2), (32, 32, 1))]
    return nn.Sequential(*unit(1, 16, 3, 2), nn.ReLU6(), *blocks, *unit(32, 128, 1), nn.ReLU6(), *head(128))


NETWORKS = {"fashion_plain": plain, "fashion_residual": residual, "fashion_mobile": mobile}


def train(name: str, path: Path) -> None:
    torch.manual_seed(0)
    images, labels = map(torch.from_numpy, fashion("train"))
    network = NETWORKS[name]().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(len(images)).split(BATCH)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    network = network.to(memory_format=torch.contiguous_format).eval()
    names = {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(network, (images[:1],), path, opset_version=17, dynamo=False, **names)
