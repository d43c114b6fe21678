"""A stage's fused optimiser, with its state laid out for checkpoints and for class sampling."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from arcray.models import collectives
from arcray.models.head import MarginHead
from arcray.models.network import Network
from arcray.recipes.schema import Part, Stage


def _peak_rates(stage: Stage) -> dict[Part, float]:
    backbone, neck = stage.lr * stage.backbone_lr_ratio, stage.lr * stage.neck_lr_ratio
    return {"cnn": backbone, "backbone": backbone, "pooling": neck, "neck": neck}


class Optimizer:
    def __init__(self, network: Network, head: MarginHead, stage: Stage) -> None:
        self._head, self._clip_norm = head, stage.clip_norm
        self._named = {name: p for name, p in network.named_parameters() if p.requires_grad}
        groups = [(network.part_parameters(part), rate) for part, rate in _peak_rates(stage).items()]
        groups = [([p for p in group if p.requires_grad], rate) for group, rate in [*groups, ([head.active], stage.lr)]]
        settings = [{"params": group, "lr": rate, "peak": rate} for group, rate in groups if group]
        self._inner: torch.optim.Optimizer
        if stage.optimizer == "sgd":
            self._inner = torch.optim.SGD(
                settings, momentum=stage.momentum, weight_decay=stage.weight_decay, fused=True
            )
            self._moments = ["momentum_buffer"] if stage.momentum else []
        else:
            kind = torch.optim.AdamW if stage.optimizer == "adamw" else torch.optim.Adam
            self._inner = kind(settings, weight_decay=stage.weight_decay, fused=True)
            self._moments = ["exp_avg", "exp_avg_sq"]
        # State is made now, not at the first step, so that a checkpoint can be copied straight into it.
        for group, _ in groups:
            for parameter in group:
                self._inner.state[parameter] = {name: torch.zeros_like(parameter) for name in self._moments}
                if stage.optimizer != "sgd":
                    self._inner.state[parameter]["step"] = torch.zeros((), device=parameter.device)
        self._head_state: dict[str, Tensor] = self._inner.state.get(head.active, {})
        self.class_state = {
            name: torch.zeros_like(head.centres) if head.samples else value
            for name, value in self._head_state.items()
            if name in self._moments
        }
        """State with one row for each class of the head's shard."""

    @property
    def shared_state(self) -> dict[str, Tensor]:
        """State that is the same on every worker."""
        state = {
            f"{name}/{key}": value for name, p in self._named.items() for key, value in self._inner.state[p].items()
        }
        return state | {f"head/{key}": value for key, value in self._head_state.items() if key not in self._moments}

    @contextmanager
    def classes_for(self, targets: Tensor) -> Iterator[None]:
        """With class sampling, swap one step's classes in and out, so that momentum and decay touch no others."""
        if self._head.loss.class_sampling < 1:
            targets = torch.cat(collectives.gather(targets))
        if not self._head.samples:
            yield
            return
        rows = self._head.sample(targets)
        for name, whole in self.class_state.items():
            self._head_state[name].copy_(whole[rows])
        yield
        self._head.centres[rows] = self._head.active.detach()
        for name, whole in self.class_state.items():
            whole[rows] = self._head_state[name]

    def _gradient_norm(self) -> Tensor:
        def squared(parameters: list[nn.Parameter]) -> Tensor:
            gradients = [p.grad for p in parameters if p.grad is not None]
            return nn.utils.get_total_norm(gradients).square() if gradients else self._head.centres.new_zeros(())

        return (squared(list(self._named.values())) + collectives.total(squared([self._head.active]))).sqrt()

    def step(self, rate_factor: float, loss: Tensor) -> Tensor:
        """Update, unless the loss or a gradient is not finite; return whether it was skipped, still on the device."""
        for group in self._inner.param_groups:
            group["lr"] = group["peak"] * rate_factor
        norm = self._gradient_norm()
        skipped = ~(norm + loss).isfinite()
        # Fused optimisers read GradScaler's two attributes inside their kernel: no extra pass, no host wait.
        vars(self._inner)["found_inf"] = skipped.float()
        if self._clip_norm is not None:
            vars(self._inner)["grad_scale"] = (norm / self._clip_norm).clamp_min(1.0)
        self._inner.step()
        self._inner.zero_grad()
        return skipped
