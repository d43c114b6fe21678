"""One optimiser step. Nothing here waits for the device."""

from contextlib import nullcontext

import torch
from timm.layers.norm_act import convert_sync_batchnorm
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from arcray.core.fast_paths import Form, forms_from
from arcray.models import collectives
from arcray.models.acceleration import compiled_forms
from arcray.models.backbone import repeated_blocks
from arcray.models.cpu_attention import wide_attention
from arcray.models.gpu import gpu_settings, release_gpu_memory
from arcray.models.head import MarginHead
from arcray.models.network import Network
from arcray.models.precision import autocast_dtype
from arcray.recipes.schema import Runtime, Stage
from arcray.training.forms import Embed, FormChooser, Observer
from arcray.training.optimizer import Optimizer

# A larger network keeps a GPU busy without graphs, and gains from sending gradients while the backward pass runs.
_MOST_GRAPHED_PARAMETERS = 200_000_000


def configure(network: Network, stage: Stage) -> None:
    """Put `network` in the training mode that the stage asks for."""
    network.set_trainable([part for part in stage.train if part != "head"], stage.last_blocks)
    network.set_checkpointing(stage.activation_checkpointing)
    network.train()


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


def _possible_forms(network: Network, stage: Stage, device: torch.device, dtype: torch.dtype | None) -> list[Form]:
    """The fast forms that suit this stage and device, fastest first."""
    if any(isinstance(module, nn.SyncBatchNorm) for module in network.modules()):
        return []  # its layers are collectives, in which the others would wait for a worker whose fast form failed
    parameters = list(network.parameters())
    capturable = (
        device.type == "cuda"
        and not stage.activation_checkpointing
        and any(parameter.requires_grad for parameter in parameters)
        and sum(parameter.numel() for parameter in parameters) <= _MOST_GRAPHED_PARAMETERS
    )
    compiled = compiled_forms(device, half_precision=dtype is not None)
    return ["graphs", *compiled] if capturable else compiled


class TrainStep:
    """Owns what a stage trains. Its tallies stay on the device until the loop asks for them.

    The first call chooses the network's form, which is `fastest` at best. All workers make each call together.
    """

    def __init__(
        self,
        network: Network,
        head: MarginHead,
        stage: Stage,
        runtime: Runtime,
        *,
        accumulation: int,
        fastest: Form,
        observer: Observer | None = None,
    ) -> None:
        device = self._device = head.centres.device
        self._accumulation, self._batch_size = accumulation, stage.batch_size
        release_gpu_memory()  # the stage before may still hold its graphs and its head
        if device.type == "cuda" and stage.sync_batch_norm and collectives.world_size() > 1:
            convert_sync_batchnorm(network)
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        configure(network, stage)
        head.active.requires_grad_("head" in stage.train)
        self.network, self.head, self.optimizer = network, head, Optimizer(network, head, stage)
        self._guard = _StatisticsGuard(network)
        dtype = autocast_dtype(device, network, training=True, precision=runtime.precision)
        # The head stays in fp32: TF32 is as fast as bf16 there, without casting 500 MB of centres each step.
        self._tf32 = runtime.precision != "fp32"
        self._benchmark = fastest != "eager"  # cuDNN's trials take longer than a short stage
        forms = [form for form in _possible_forms(network, stage, device, dtype) if form in forms_from(fastest)]
        self._chooser = FormChooser(
            Embed(network, dtype), head, forms, observer or Observer(), accumulates=accumulation > 1, tf32=self._tf32
        )
        self.choice = self._chooser.choice
        self._embed: nn.Module | None = None
        self._wide_blocks = repeated_blocks(network.backbone) if device.type == "cpu" and dtype is not None else []
        self.tallies = torch.zeros(3, device=device)
        """Since they were last zeroed: the sum of finite losses, steps skipped, and steps where this worker's own
        embeddings were not finite."""

    def _wrapped(self, example: Tensor) -> nn.Module:
        embed = self._chooser.module_for(example)
        if collectives.world_size() > 1 and any(parameter.requires_grad for parameter in embed.parameters()):
            return DistributedDataParallel(embed, broadcast_buffers=False, gradient_as_bucket_view=True)
        return embed

    def make_room(self) -> None:
        """Let other work have the activations' GPU memory. Graphs keep theirs reserved, so where too little is free
        beside them, they are dropped, and captured again at the next step."""
        if self.choice.form != "graphs":
            return
        torch.cuda.empty_cache()
        held_by_graphs = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        if any(collectives.gather_objects(torch.cuda.mem_get_info()[0] < held_by_graphs / 2)):
            self._embed = None
            self._chooser.drop_graphs()
            release_gpu_memory()

    def __call__(self, inputs: Tensor, targets: Tensor, rate_factor: float) -> None:
        """Train on this worker's share of one global batch."""
        pieces = list(zip(inputs.chunk(self._accumulation), targets.chunk(self._accumulation), strict=True))
        with gpu_settings(self._device, tf32=self._tf32, benchmark=self._benchmark):
            if self._embed is None:
                self._embed = self._wrapped(pieces[0][0])
            with self.optimizer.classes_for(targets), wide_attention(self._wide_blocks):
                self._train(self._embed, pieces, rate_factor)

    def _train(self, embed: nn.Module, pieces: list[tuple[Tensor, Tensor]], rate_factor: float) -> None:
        statistics = self._guard.snapshot()
        total, own = self.tallies.new_zeros(()), self.tallies.new_zeros(())
        for count, (piece, piece_targets) in enumerate(pieces, 1):
            waits = count < len(pieces) and isinstance(embed, DistributedDataParallel)
            with embed.no_sync() if waits else nullcontext():  # type: ignore[operator]
                embeddings = embed(piece)
                loss = self.head(embeddings, piece_targets)
                # By the full batch size, so that an epoch's short last batch weighs each image the same.
                (loss / self._batch_size).backward()
            total, own = total + loss.detach(), own + embeddings.detach().sum()
        skipped = self.optimizer.step(rate_factor, total)
        self._guard.restore(statistics, skipped)
        self.tallies += torch.stack([torch.where(skipped, 0.0, total), skipped.float(), (~own.isfinite()).float()])
