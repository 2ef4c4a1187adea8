"""The PyTorch baseline: the same networks and losses, channels-last, without augmentation."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, relu

from benchmarks.speed.baseline_imports import load_torchreid_module
from benchmarks.speed.step_config import StepConfig

CAMERA_COUNT = 4
_RESNETS = {  # Blocks in each stage, whether they are bottlenecks, and the stem's channels.
    "resnet_tiny": ((1, 1, 1, 1), False, 16),
    "resnet18": ((2, 2, 2, 2), False, 64),
    "resnet50": ((3, 4, 6, 3), True, 64),
}


def _build_conv_norm(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        bottleneck_shapes = [(inputs, width, 1), (width, width, 3, stride), (width, 4 * width, 1)]
        shapes = (
            bottleneck_shapes if bottleneck else [(inputs, width, 3, stride), (width, width, 3)]
        )
        layers = [layer for shape in shapes for layer in (_build_conv_norm(*shape), nn.ReLU(True))]
        self.body = nn.Sequential(*layers[:-1])
        self.outputs = shapes[-1][1]
        is_identity = (inputs, stride) == (self.outputs, 1)
        self.shortcut = (
            nn.Identity() if is_identity else _build_conv_norm(inputs, self.outputs, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return relu(self.body(x) + self.shortcut(x), True)


def build_backbone(name: str) -> tuple[nn.Sequential, int]:
    """Returns the same five stages as the JAX backbone, and the output channel count."""
    if name.startswith("osnet"):
        net = getattr(load_torchreid_module("reid/models/osnet.py"), name)(1, pretrained=False)
        stem = nn.Sequential(net.conv1, net.maxpool)
        stages = nn.Sequential(stem, net.conv2, net.conv3, net.conv4, net.conv5)
        return stages, net.fc[0].in_features
    counts, bottleneck, width = _RESNETS[name]
    stages = [nn.Sequential(_build_conv_norm(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))]
    channels = width
    for index, (count, stride) in enumerate(zip(counts, (1, 2, 2, 1), strict=True)):
        stages.append(nn.Sequential())
        for block_index in range(count):
            block = Block(channels, width << index, 1 if block_index else stride, bottleneck)
            stages[-1].append(block)
            channels = block.outputs
    return nn.Sequential(*stages), channels


class Network(nn.Module):
    def __init__(self, case: StepConfig) -> None:
        super().__init__()
        self.backbone, channels = build_backbone(case.backbone)
        has_linear_head = case.backbone.startswith("osnet") or case.recipe == "cefl"
        self.width = case.head_width if has_linear_head else channels
        self.heads = nn.ModuleList(
            nn.Sequential(
                nn.Linear(channels, self.width) if has_linear_head else nn.Identity(),
                nn.BatchNorm1d(self.width),
            )
            for _ in range(2 if case.recipe == "cefl" else 1)
        )
        self.backbone[: case.frozen_stages].eval().requires_grad_(False)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = self.backbone(images)
        views = maps, maps[:, :, maps.shape[2] // 3 :]
        return [
            normalize(head(x.mean((2, 3))).float())
            for head, x in zip(self.heads, views, strict=False)
        ]


def compute_cefl_loss(heads: list[Tensor], indices: Tensor, bank: Tensor) -> tuple[Tensor, Tensor]:
    def compute_distance(a: Tensor, b: Tensor) -> Tensor:
        return ((a - b).square().sum(1) + 1e-12).sqrt()

    whole, positives = heads[0].chunk(2)
    erased = heads[1].chunk(2)[0]
    distances = torch.diag(torch.full_like(whole[:, 0], torch.inf)) - (whole @ whole.T).detach()
    ranks = distances.argsort(1).argsort(1)
    first, second = whole[
        distances.masked_fill(ranks.T < 10, torch.inf).topk(2, largest=False)[1].T
    ]
    positive_distance = compute_distance(whole, positives)
    negative_distance = compute_distance(whole, first)
    hinges = relu(positive_distance - negative_distance + 0.2) + relu(
        positive_distance - compute_distance(first, second) + 0.1
    )
    hinges = hinges + relu(compute_distance(whole, erased) - negative_distance + 0.2)
    logits = (10 * (2 * erased @ bank.T - bank.square().sum(1))).scatter(1, indices[:, None], -1e9)
    return (hinges + logits.logsumexp(1) - logits.topk(25)[0].logsumexp(1)).mean(), erased


def compute_cluster_loss(
    heads: list[Tensor], indices: Tensor, bank: Tensor
) -> tuple[Tensor, Tensor]:
    """Bank entry `CAMERA_COUNT * c + i` is cluster c's proxy in camera i, so no lookup is timed."""
    features = heads[0]
    cameras = torch.arange(CAMERA_COUNT, device=indices.device)
    logits = features @ bank.T / 0.07
    probes = (0.15 * features.detach() + 0.85 * bank[indices]) @ bank.T
    best, cluster = probes.view(len(indices), -1, CAMERA_COUNT).max(1)
    online = (CAMERA_COUNT * cluster + cameras).gather(1, best.topk(3)[1])
    loss = 0
    for positives in (indices - indices % CAMERA_COUNT)[:, None] + cameras, online:
        negatives = logits.scatter(1, positives, -1e9).topk(50)[0]
        log_probabilities = torch.cat([logits.gather(1, positives), negatives], 1).log_softmax(1)
        loss = loss - log_probabilities[:, : positives.shape[1]].mean()
    return loss, features


def make_step(
    case: StepConfig, device: str = "cpu", compiled: bool = False
) -> Callable[..., float]:
    """Returns a function that runs `count` steps, in mixed precision on a GPU."""
    network = Network(case).to(device)
    optimiser = torch.optim.AdamW([x for x in network.parameters() if x.requires_grad], fused=True)
    shape = (case.batch_size * len(network.heads), 3, *case.size)
    images = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    bank = normalize(torch.randn(case.bank_size, network.width, device=device))
    indices = torch.arange(case.batch_size, device=device)

    def compute_loss() -> tuple[Tensor, Tensor]:
        with torch.autocast(device, torch.bfloat16, enabled=device != "cpu"):
            heads = network(images)
        return (compute_cefl_loss if case.recipe == "cefl" else compute_cluster_loss)(
            heads, indices, bank
        )

    objective = torch.compile(compute_loss) if compiled else compute_loss

    def run_steps(count: int = 1) -> float:
        for _ in range(count):
            loss, features = objective()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            bank[indices] = normalize(bank[indices].lerp(features.detach(), 0.8))
        return loss.item()

    return run_steps
