"""timm CNNs as backbones: whole, or as the two feature levels that DOLG reads."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arcray.core.errors import UserError
from arcray.models.backbone import Backbone
from arcray.models.timm_source import at_input_size, description
from arcray.recipes.schema import Geometry

_USUAL_STRIDES = (16, 32, 64)


class Stem:
    """The stride trick: a CNN's first convolution keeps its weights and stops halving the image."""

    def __init__(self, name: str, body: nn.Module) -> None:
        self._name = name
        self._conv = next((module for module in body.modules() if isinstance(module, nn.Conv2d)), None)
        self._halves = self._conv is not None and self._conv.stride == (2, 2)

    def set_stride(self, stride: int | None) -> None:
        if self._conv is not None and self._halves:
            self._conv.stride = (stride or 2, stride or 2)
        elif stride is not None:
            raise UserError(f"stem_stride {stride} needs a stem of stride 2, which {self._name} lacks. Set it to null.")


class _Convolutional(Backbone):
    def __init__(self, name: str, body: Any, *, summary: bool, width: int) -> None:
        super().__init__(name, body, summary=summary, width=width, **description(body))
        self._stem = Stem(name, body)
        self._fixed = bool(body.pretrained_cfg.get("fixed_input_size"))
        self._built_for = self.published_size
        self._works_at = {self.published_size: True}

    def accepts(self, size: int) -> bool:
        return not self._fixed or size == self._built_for

    def require_size(self, size: int) -> None:
        if not self._can_take(size):
            super().require_size(size)

    def size_rule(self) -> str:
        return "timm cannot build it for that size"

    def nearest_size(self, size: float) -> int:
        if not self._fixed:
            return super().nearest_size(size)
        # Each try builds the model, so only the likely sizes get one.
        likely = {step * max(1, round(size / step)) for step in _USUAL_STRIDES} | {self.published_size}
        return next(filter(self._can_take, sorted(likely, key=lambda candidate: (abs(candidate - size), candidate))))

    def set_geometry(self, geometry: Geometry) -> None:
        self.refuse(geometry, "patch_stride", *(["stem_stride"] if self._fixed else []))
        self.require_size(geometry.size)
        if self._fixed and geometry.size != self._built_for:
            self.body = at_input_size(self.body, geometry.size)
            self._built_for = geometry.size
            self._stem = Stem(self.name, self.body)
        self._stem.set_stride(geometry.stem_stride)

    def _can_take(self, size: int) -> bool:
        """Whether it works at `size`, if need be once timm has built it again."""
        if not self.accepts(size) and size not in self._works_at:
            self._works_at[size] = self._try_size(size)
        return self.accepts(size) or self._works_at[size]

    def _try_size(self, size: int) -> bool:
        """Build and run a copy that has no memory for weights or activations."""
        shapes = {id(weight): nn.Parameter(weight.to("meta")) for weight in self.parameters()}
        trial = copy.deepcopy(self, shapes).to("meta")
        try:
            with torch.device("meta"), torch.no_grad():
                trial.body = at_input_size(trial.body, size)
                trial.eval()(torch.empty(1, 3, size, size))
        except (AssertionError, AttributeError, RuntimeError, TypeError, ValueError):
            return False
        return True


class Cnn(_Convolutional):
    """A CNN, or any other timm model that is neither a plain ViT nor a Swin."""

    def __init__(self, name: str, body: Any, *, summary: bool) -> None:
        super().__init__(name, body, summary=summary, width=body.head_hidden_size if summary else body.num_features)
        self._channels_last = getattr(body, "output_fmt", None) == "NHWC"
        if not summary:
            self._drop_unread_parameters()

    def forward(self, images: Tensor) -> Tensor:
        features = self.body.forward_features(images)
        if self.summary:
            features = self.body.forward_head(features, pre_logits=True)
        elif not isinstance(features, Tensor):
            raise UserError(
                f"pooling 'gem' and 'mean' need one feature map, and {self.name} gives several. "
                "Set model.pooling to token."
            )
        elif features.ndim == 3:
            features = features[:, getattr(self.body, "num_prefix_tokens", 0) :].transpose(1, 2).unsqueeze(-1)
        elif self._channels_last:
            features = features.permute(0, 3, 1, 2)
        return cast(Tensor, features)

    def _drop_unread_parameters(self) -> None:
        """Some families keep layers after their own pooling, under no common name. DDP would wait for them."""
        size = self.published_size if self._fixed else min(self.published_size, 224)
        with torch.no_grad(), _Reads() as reads:
            self.eval()(torch.zeros(1, 3, size, size))
        self.train()
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                if id(parameter) not in reads.ids:
                    setattr(module, name, None)


class Levels(_Convolutional):
    """The last two feature levels of a CNN, finer first."""

    def __init__(self, name: str, body: Any) -> None:
        fine, coarse = body.feature_info.reduction()
        if fine == coarse or getattr(body, "output_fmt", None) == "NHWC":
            raise UserError(f"pooling 'dolg' needs a CNN, and {name} is a transformer. Use gem, mean or token.")
        fine_width, width = body.feature_info.channels()
        super().__init__(name, body, summary=False, width=width)
        self.fine_width: int = fine_width

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        fine, coarse = self.body(images)
        return fine, coarse


class _Reads(TorchFunctionMode):
    """Notes which tensors are passed to torch, alone or in a list."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for argument in (*args, *kwargs.values()):
            self.ids.update(map(id, argument if isinstance(argument, list | tuple) else [argument]))
        return func(*args, **kwargs)
