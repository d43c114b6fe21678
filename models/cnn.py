"""timm CNNs as backbones: whole, or as the two feature levels that DOLG reads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from arcray.core.errors import UserError
from arcray.models.backbone import Backbone
from arcray.models.timm_source import description
from arcray.recipes.schema import Geometry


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

    def accepts(self, size: int) -> bool:
        return not self._fixed or size == self.published_size

    def size_rule(self) -> str:
        return "its input size is fixed"

    def set_geometry(self, geometry: Geometry) -> None:
        self.refuse(geometry, "patch_stride", *(["stem_stride"] if self._fixed else []))
        self.require_size(geometry.size)
        self._stem.set_stride(geometry.stem_stride)


class Cnn(_Convolutional):
    """A CNN, or any other timm model that is neither a plain ViT nor a Swin."""

    def __init__(self, name: str, body: Any, *, summary: bool) -> None:
        super().__init__(name, body, summary=summary, width=body.head_hidden_size if summary else body.num_features)
        self._channels_last = getattr(body, "output_fmt", None) == "NHWC"
        if not summary:
            self._drop_unread_parameters()

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.body.forward_features(images)
        if self.summary:
            features = self.body.forward_head(features, pre_logits=True)
        elif features.ndim == 3:
            features = features[:, getattr(self.body, "num_prefix_tokens", 0) :].transpose(1, 2).unsqueeze(-1)
        elif self._channels_last:
            features = features.permute(0, 3, 1, 2)
        return features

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
