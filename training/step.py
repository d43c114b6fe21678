"""One optimiser step. Nothing here waits for the device."""

import gc
from contextlib import nullcontext

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from arcray.models import collectives
from arcray.models.acceleration import accelerate_training, has_kernels
from arcray.models.backbone import repeated_blocks
from arcray.models.cpu_attention import wide_attention
from arcray.models.head import MarginHead
from arcray.models.network import Network
from arcray.models.precision import autocast_dtype
from arcray.recipes.schema import Runtime, Stage
from arcray.training.graphs import graphed
from arcray.training.optimizer import Optimizer

# A larger network keeps a GPU busy without graphs, and gains from sending gradients while the backward pass runs.
_MOST_GRAPHED_PARAMETERS = 200_000_000


def configure(network: Network, stage: Stage) -> None:
    """Put `network` in the training mode that the stage asks for."""
    network.set_trainable([part for part in stage.train if part != "head"], stage.last_blocks)
    network.set_checkpointing(stage.activation_checkpointing)
    network.train()


class Embed(nn.Module):
    """The network over a feed's batch: uint8 (N, S, S, 3) pixels, or (N, W) cached features."""

    def __init__(self, network: Network, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.network, self._dtype = network, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, self._dtype, enabled=self._dtype is not None):
            # The permuted view is already channels-last, so the pixels are never rearranged.
            features = self.network.features(inputs.permute(0, 3, 1, 2)) if inputs.ndim == 4 else inputs
            return self.network.project(features)


class _StatisticsGuard:
    """Undoes what a non-finite step did to BatchNorm's running statistics."""

    def __init__(self, network: Network) -> None:
        moving = [module for module in network.modules() if module.training]
        self._buffers = [b for module in moving for name, b in module.named_buffers(recurse=False) if "running" in name]
        self._sizes = [buffer.numel() for buffer in self._buffers]

    def snapshot(self) -> Tensor | None:
        return torch.cat(self._buffers) if self._buffers else None

    def restore(self, before: Tensor | None, skipped: Tensor) -> None:
        if before is not None:
            after = torch.cat(self._buffers)
            kept = torch.where(skipped | ~after.isfinite(), before, after)
            torch._foreach_copy_(self._buffers, kept.split(self._sizes))


class TrainStep:
    """Owns what a stage trains. Its tallies stay on the device until the loop asks for them."""

    def __init__(
        self, network: Network, head: MarginHead, stage: Stage, runtime: Runtime, *, accumulation: int, compiled: bool
    ) -> None:
        device = head.centres.device
        self._accumulation, self._batch_size = accumulation, stage.batch_size
        synchronised = device.type == "cuda" and stage.sync_batch_norm and collectives.world_size() > 1
        if device.type == "cuda":
            gc.collect()  # the stage before may still hold its graphs and its head
            torch.backends.cudnn.benchmark = compiled  # its trials take longer than a short stage
            # The head stays in fp32: TF32 is as fast as bf16 there, without casting 500 MB of centres each step.
            torch.set_float32_matmul_precision("highest" if runtime.precision == "fp32" else "high")
        if synchronised:
            convert_sync_batchnorm(network)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        configure(network, stage)
        head.active.requires_grad_("head" in stage.train)
        self.network, self.head, self.optimizer = network, head, Optimizer(network, head, stage)
        self._guard = _StatisticsGuard(network)
        dtype = autocast_dtype(device, network, training=True, precision=runtime.precision)
        self._plain = Embed(network, dtype)
        self._embed: nn.Module | None = None
        widens = device.type == "cpu" and dtype is not None and not compiled
        self._wide_blocks = repeated_blocks(network.backbone) if widens else []
        small = sum(parameter.numel() for parameter in network.parameters()) <= _MOST_GRAPHED_PARAMETERS
        capturable = device.type == "cuda" and not synchronised and not stage.activation_checkpointing
        self._graphs = compiled and small and capturable
        if compiled:
            torch.compiler.reset()  # or each stage would count against the limit on recompiling
            accelerate_training(network, kernels=has_kernels(device) and dtype is not None)
            head.shard_terms = torch.compile(head.shard_terms, dynamic=False)  # type: ignore[method-assign]
        self.tallies = torch.zeros(3, device=device)
        """Since they were last zeroed: the sum of finite losses, steps skipped, and steps where this worker's own
        embeddings were not finite."""

    def _wrapped(self, example: Tensor) -> nn.Module:
        embed: nn.Module = self._plain
        if not any(parameter.requires_grad for parameter in embed.parameters()):
            return embed
        if self._graphs:
            embed = graphed(embed, example, accumulates=self._accumulation > 1)
        if collectives.world_size() > 1:
            embed = DistributedDataParallel(embed, broadcast_buffers=False, gradient_as_bucket_view=True)
        return embed

    def __call__(self, inputs: Tensor, targets: Tensor, rate_factor: float) -> None:
        """Train on this worker's share of one global batch."""
        statistics = self._guard.snapshot()
        total, own = self.tallies.new_zeros(()), self.tallies.new_zeros(())
        pieces = list(zip(inputs.chunk(self._accumulation), targets.chunk(self._accumulation), strict=True))
        if self._embed is None:
            self._embed = self._wrapped(pieces[0][0])
        with self.optimizer.classes_for(targets), wide_attention(self._wide_blocks):
            for count, (piece, piece_targets) in enumerate(pieces, 1):
                waits = count < len(pieces) and isinstance(self._embed, DistributedDataParallel)
                with self._embed.no_sync() if waits else nullcontext():  # type: ignore[operator]
                    embeddings = self._embed(piece)
                    loss = self.head(embeddings, piece_targets)
                    # By the full batch size, so that an epoch's short last batch weighs each image the same.
                    (loss / self._batch_size).backward()
                total, own = total + loss.detach(), own + embeddings.detach().sum()
            skipped = self.optimizer.step(rate_factor, total)
        self._guard.restore(statistics, skipped)
        self.tallies += torch.stack([torch.where(skipped, 0.0, total), skipped.float(), (~own.isfinite()).float()])
