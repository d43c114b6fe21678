"""The typed form of a recipe. Each field's docstring is its entry in docs/settings.md."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from arcray.recipes.chain import check_setting
from arcray.recipes.yaml_text import unquoted

Count = Annotated[int, Field(gt=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")]
Description = Annotated[str, BeforeValidator(lambda text: "" if text is None else str(text))]

Part = Literal["cnn", "backbone", "pooling", "neck", "head"]
Rerank = Annotated[str, AfterValidator(check_setting)]
Combine = Literal["concat", "mean", "soup"]

_OF_MEMBERS = ("model", "loss", "augment", "validation")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="wrap")
    @classmethod
    def _perhaps_quoted(cls, value: object, check: ValidatorFunctionWrapHandler) -> object:
        """Where text is not allowed, `'0.0003'` is the number and `'true'` the boolean."""
        try:
            return check(value)
        except ValidationError:
            with suppress(ValidationError):
                return check(unquoted(value))
            raise


class Model(Section):
    backbone: str = "timm:vit_small_patch14_dinov2.lvd142m"
    """`timm:NAME`, `open_clip:NAME/TAG`, or `python:MODULE:NAME` for [your own module](python.md#your-own-backbone)."""
    pretrained: bool = True
    """Start from the published weights; false draws random ones."""
    weights: str | None = None
    """A local file to take the backbone's weights from, in place of the model hub."""
    cnn: str | None = None
    """`timm:NAME` of the EfficientNet that a stage's `cnn_level` grafts onto a Swin backbone."""
    pooling: Literal["gem", "mean", "token", "dolg"] = "gem"
    """How a feature map becomes one vector. `token` is the backbone's own summary, such as a ViT's class token."""
    gem_p: Annotated[float, Field(ge=1)] = 3.0
    """GeM's exponent, in DOLG's global branch too."""
    learn_gem_p: bool = True
    """Train the exponent."""
    dilations: Annotated[list[Count], Field(min_length=1)] = [3, 6, 9]
    """DOLG's atrous rates."""
    dolg_width: Annotated[int, Field(gt=0, multiple_of=2)] = 1024
    """Channels in each of DOLG's two branches; an atrous convolution has half as many."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Stochastic depth in the backbone."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Dropout between pooling and the neck."""
    neck: Literal["none", "linear", "linear-bn", "linear-bn-prelu", "linear-silu"] = "linear-bn-prelu"
    """The layers from the pooled vector to the embedding."""
    neck_init: Literal["random", "orthogonal"] = "random"
    """`orthogonal` starts the linear layer as a rotation without bias, which keeps the backbone's own geometry."""
    dim: Count = 512
    """Embedding width. Without a neck it is the backbone's own."""


class Loss(Section):
    kind: Literal["arcface", "cosface"] = "arcface"
    """Whether the margin is added to the angle or taken from the cosine."""
    scale: Positive = 45.0
    """The factor from cosines to logits."""
    margin: Annotated[float, Field(ge=0, le=1.5)] = 0.5
    """The margin of the rarest class, or of every class if `min_margin` is null."""
    min_margin: Annotated[float, Field(ge=0, le=1.5)] | None = 0.05
    """The margin of the largest class. Classes between follow size^(-1/4)."""
    sub_centers: Count = 3
    """Centres for each class; the nearest one counts."""
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the target that is spread over all classes."""
    class_sampling: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of classes in each step's softmax (Partial FC). The batch's own classes are always in."""
    centre_init: Literal["random", "embedding"] = "random"
    """`embedding` starts a new class's centres at the embedding of its first photos."""

    @model_validator(mode="after")
    def _margins_in_order(self) -> Self:
        if self.min_margin is not None and self.min_margin > self.margin:
            raise ValueError(f"min_margin {self.min_margin} is above margin {self.margin}; lower it or set it to null")
        return self


class Transform(Section):
    name: str
    """An albumentations class, such as `ColorJitter`."""
    args: dict[str, Any] = {}
    """Its arguments."""


class Augment(Section):
    flip: Share = 0.5
    """Probability of a horizontal flip."""
    warp: Share = 0.7
    """Probability of the shift, scale and rotation below."""
    shift: Share = 0.2
    """Largest shift, as a share of width and height."""
    scale: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """Largest change of scale."""
    rotate: Annotated[float, Field(ge=0, le=180)] = 10.0
    """Largest rotation, in degrees."""
    cutout: Share = 0.5
    """Probability of one black square."""
    cutout_size: Share = 0.4
    """The square's side, as a share of the image's."""
    transforms: list[Transform] = []
    """albumentations transforms, applied in order after the resize and before the black square."""


class Geometry(Section):
    """The stage settings that shape the network."""

    size: Annotated[int, Field(ge=16, le=4096)] = 224
    """Side of the square input, in pixels."""
    stem_stride: Literal[1] | None = None
    """1 is the stride trick: the CNN's first convolution stops halving the image."""
    patch_stride: Count | None = None
    """A ViT's step between patches; below the patch size they overlap."""
    cnn_level: Annotated[int, Field(ge=0, le=4)] | None = None
    """The feature level of `model.cnn` that replaces Swin's patch embedding."""


class Stage(Geometry):
    data: dict[str, Positive] = {}
    """`NAME` or `NAME/SUBSET`, a list of them, or a map to the passes over each in an epoch. Empty means all sets."""
    holdout: bool = True
    """Keep the validation photos out. False trains on them too, so this stage and later ones are not validated."""
    balance: Share = 0.0
    """A class's share of its set follows size^(1 - balance): 0 draws photos alike, and 1 draws classes alike."""
    min_photos: Count = 1
    """Leave out the classes that have fewer photos in this stage."""
    epochs: Count = 10
    """Length of the schedule."""
    min_steps: Count | None = None
    """If the schedule would have fewer steps, each epoch repeats photos until it has about this many."""
    max_steps: Count | None = None
    """If the schedule would have more steps, each epoch draws a share of the photos so that it has about this many."""
    stop_after: Count | None = None
    """End after this many epochs, cutting the schedule short."""
    batch_size: Count = 64
    """Images in one optimiser step, over all workers."""
    worker_batch: Count | None = None
    """Most images on one worker at a time; larger shares are accumulated."""
    train: Annotated[list[Part], Field(min_length=1)] = ["cnn", "backbone", "pooling", "neck", "head"]
    """The parts that learn. The others are frozen, with their BatchNorm statistics."""
    last_blocks: Count | None = None
    """Of the backbone, train only this many final blocks and what follows them."""
    new_head: bool = False
    """Forget the class centres of earlier stages."""
    margin: Annotated[float, Field(ge=0, le=1.5)] | None = None
    """One margin for all classes in this stage, in place of `loss.margin` and `loss.min_margin`."""
    cached_views: Count | None = None
    """Train on this many augmented views of each image, passed through the frozen backbone once."""
    optimizer: Literal["adam", "adamw", "sgd"] = "adam"
    """A fresh one starts with each stage."""
    lr: Positive = 1e-4
    """Peak learning rate."""
    backbone_lr_ratio: Positive = 1.0
    """The rate of `backbone` and `cnn`, as a multiple of `lr`."""
    neck_lr_ratio: Positive = 1.0
    """The rate of `pooling` and `neck`, as a multiple of `lr`."""
    weight_decay: NonNegative = 0.0
    """Applied to every trained parameter."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """SGD's momentum."""
    schedule: Literal["cosine", "step", "constant"] = "cosine"
    """How the rate falls after the warm-up."""
    warmup_epochs: NonNegative = 0.0
    """Length of the linear rise to the peak."""
    drop_epochs: list[Count] = []
    """With `step`: the epochs after which the rate drops to a tenth."""
    clip_norm: Positive | None = None
    """Largest norm of the whole gradient."""
    activation_checkpointing: bool = False
    """Recompute the backbone's activations in the backward pass, to save memory."""
    sync_batch_norm: bool = False
    """Take BatchNorm statistics over all GPUs. CPU workers always use their own."""

    @field_validator("data", mode="before")
    @classmethod
    def _once_each(cls, value: object) -> object:
        names = [value] if isinstance(value, str) else value
        return dict.fromkeys(map(str, names), 1.0) if isinstance(names, list) else value

    @property
    def geometry(self) -> Geometry:
        return Geometry(**{name: getattr(self, name) for name in Geometry.model_fields})

    @property
    def epochs_run(self) -> int:
        return min(self.epochs, self.stop_after or self.epochs)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.cached_views and not set(self.train) <= {"neck", "head"}:
            raise ValueError("cached_views needs a frozen backbone; set train to [neck, head], or cached_views to null")
        if self.min_steps and self.max_steps and self.min_steps > self.max_steps:
            raise ValueError(f"min_steps {self.min_steps} is above max_steps {self.max_steps}; change one of them")
        if self.max_steps and self.max_steps < self.epochs:
            raise ValueError(
                f"max_steps {self.max_steps} is less than a step for each of {self.epochs} epochs; raise it"
            )
        if self.drop_epochs and self.schedule != "step":
            raise ValueError(f"drop_epochs does nothing under schedule '{self.schedule}'; use 'step', or set it to []")
        return self


class Validation(Section):
    photos: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of training photos to hold out from classes that stay in training."""
    classes: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of classes to hold out whole."""
    max_images: Count = 4000
    """A cap on all held-out photos together."""
    log_benchmark: bool = False
    """Also log the score on the data's own queries each epoch. It selects nothing."""


class Search(Section):
    k: Count = 100
    """Results for each query."""
    rerank: Rerank = "auto"
    """`auto` (chosen on validation photos), `none`, `soft`, `hard`, or a [chain](reranking.md) such as `qe+diffuse`."""
    scales: Annotated[list[Positive], Field(min_length=1)] = [1.0]
    """Embed at these multiples of the model's size and average the unit vectors."""
    train_subset: str | None = None
    """The subset of training photos, such as `clean`, whose labels re-ranking uses. Null means all."""
    score_untrained: bool = True
    """Also score the backbone before training, which takes one more pass over queries and gallery."""


class Runtime(Section):
    """How the work is done. These may change when a run is continued."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`auto` is [half precision](gpus.md#precision) where it is safe and pays. `fp32` also turns off TF32."""
    compile: Literal["auto", "always", "never"] = "auto"
    """`auto` [compiles](gpus.md#fast-paths) a stage on GPUs if it is long enough to repay the wait."""
    checkpoint_minutes: Positive = 10.0
    """Time between checkpoints within an epoch. One is also written when each epoch ends."""
    restarts: Annotated[int, Field(ge=0)] = 3
    """How often in a row training starts again after a fault without having reached a new checkpoint."""
    min_workers: Annotated[int, Field(ge=1)] | None = None
    """Go on with as few workers as this while a cluster lacks nodes. Null means to wait for all of them."""
    photos_moved: bool = False
    """Continue a run although its photos have new paths or times. Their ids, labels and sizes must be the same."""
    cache_dir: str | None = None
    """Where `cached_views` are kept. Null means `~/.cache/arcray`, or the run folder on a cluster."""


class Member(Section):
    recipe: str | None = None
    """The recipe that trains this member. Null means the member's own name."""
    model: str | None = None
    """A finished run or model folder to take in place of training."""
    overrides: list[str] = []
    """`KEY=VALUE` settings for that recipe, as `--set` takes them."""
    weight: Positive = 1.0
    """Its factor in the combination."""


class Recipe(Section):
    description: Description = ""
    """One line for `arcray recipes`."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Fixes the validation split, the initial weights, the order and the augmentation."""
    init: str | None = None
    """A finished run or model folder to start from, in place of the published weights. A run's centres carry over."""
    model: Model = Model()
    loss: Loss = Loss()
    augment: Augment = Augment()
    stages: dict[Name, Stage] = {}
    """The stages by name, in the order that they run."""
    members: dict[Name, Member] = {}
    """An ensemble's members by name. They take its `seed` and `runtime`; it has no stages."""
    combine: Combine = "concat"
    """How an ensemble joins its members."""
    validation: Validation = Validation()
    search: Search = Search()
    runtime: Runtime = Runtime()

    def as_yaml(self) -> str:
        """Every setting, as a file that loads back to the same recipe."""
        return yaml.safe_dump(self.model_dump(), sort_keys=False, allow_unicode=True)

    @model_validator(mode="after")
    def _stages_or_members(self) -> Self:
        if bool(self.stages) == bool(self.members):
            raise ValueError("a recipe needs either stages or members, and not both")
        if own := [key for key in _OF_MEMBERS if self.members and getattr(self, key).model_dump(exclude_defaults=True)]:
            raise ValueError(f"an ensemble has no '{own[0]}' of its own; set it in members.*.overrides")
        if self.members and self.init is not None:
            raise ValueError("an ensemble has no 'init' of its own; set it in members.*.overrides")
        held = [stage.holdout for stage in self.stages.values()]
        if held != sorted(held, reverse=True):
            raise ValueError("once a stage has trained on the validation photos, later ones need holdout: false too")
        return self
