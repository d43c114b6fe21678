"""Chooses how a stage's network runs: in the fastest form that agrees with the plain one on every worker."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from arcray.core.fast_paths import FORM_NAMES, Form, describe_failure, step_down_notice
from arcray.core.progress import say
from arcray.models import collectives
from arcray.models.acceleration import accelerate_training
from arcray.models.gpu import release_gpu_memory
from arcray.models.head import MarginHead
from arcray.models.network import Network
from arcray.training.comparison import block_pairs, head_pair, undisturbed
from arcray.training.graphs import graphed


class Embed(nn.Module):
    """The network over a feed's batch: uint8 (N, S, S, 3) pixels, or (N, W) cached features."""

    def __init__(self, network: Network, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.network, self.dtype = network, dtype

    def forward(self, inputs: Tensor) -> Tensor:
        with torch.autocast(inputs.device.type, self.dtype, enabled=self.dtype is not None):
            # The permuted view is already channels-last, so the pixels are never rearranged.
            features = self.network.features(inputs.permute(0, 3, 1, 2)) if inputs.ndim == 4 else inputs
            return self.network.project(features)


@dataclass(frozen=True)
class Observer:
    """Hears of each form before it is tried, and gets the messages for the user."""

    trying: Callable[[Form], None] = lambda form: None
    tell: Callable[[str], None] = say


@dataclass
class Choice:
    """The form in use, and what the comparisons found on the way to it."""

    form: Form = "eager"
    failures: dict[Form, str] = field(default_factory=dict)
    closest_call: float = 0.0
    """The largest error that passed, as a share of its bound."""
    seconds: float = 0.0
    """Spent on comparing, without compiling the network."""


class FormChooser:
    """Tries `forms`, fastest first. All workers call its methods together, and end with the same form."""

    def __init__(
        self,
        plain: Embed,
        head: MarginHead,
        forms: Sequence[Form],
        observer: Observer,
        *,
        accumulates: bool,
        tf32: bool,
    ) -> None:
        self._plain, self._head, self._observer = plain, head, observer
        self._accumulates, self._tf32 = accumulates, tf32
        offers = collectives.gather_objects(list(forms))  # nodes can differ in their GPUs and compilers
        self._forms = [form for form in forms if all(form in offer for offer in offers)]
        self._compiled: Embed | None = None
        self._graphed: nn.Module | None = None
        self.choice = Choice()

    def module_for(self, example: Tensor) -> nn.Module:
        """The chosen form of the network, for inputs shaped like `example`. A later call only captures again."""
        first_call = self._compiled is None
        for form in [form for form in self._forms if form != "graphs"] if first_call else []:
            if self._attempt(form, partial(self._compile, form, example)):
                break
            self._compiled = None
            vars(self._head).pop("shard_terms", None)
        if "graphs" in self._forms and not self._attempt("graphs", partial(self._capture, example)):
            self._graphed = None
        self._observer.trying(self.choice.form)
        if first_call and self.choice.form != "eager":
            self._observer.tell(
                f"Training runs on {FORM_NAMES[self.choice.form]}, which agree with eager PyTorch "
                f"(checked in {self.choice.seconds:.1f} s)."
            )
        return self._graphed or self._compiled or self._plain

    def drop_graphs(self) -> None:
        self._graphed = None

    def _attempt(self, form: Form, build: Callable[[], None]) -> bool:
        """Whether `build` succeeds on every worker. If not, `form` and all faster ones are given up."""
        self._observer.trying(form)
        failure = None
        try:
            build()
        except Exception as error:
            failure = describe_failure(error)
        release_gpu_memory()
        failures = {rank: cause for rank, cause in enumerate(collectives.gather_objects(failure)) if cause}
        if not failures:
            self.choice.form = form
            return True
        rank, cause = min(failures.items())
        self.choice.failures[form] = f"on worker {rank}, {cause}" if collectives.world_size() > 1 else cause
        self._forms = self._forms[self._forms.index(form) + 1 :]
        self.choice.form = self._forms[0] if self._forms else "eager"
        failed, instead = FORM_NAMES[form], FORM_NAMES[self.choice.form]
        self._observer.tell(step_down_notice("Training", failed, instead, self.choice.failures[form]))
        return False

    def _compile(self, form: Form, example: Tensor) -> None:
        torch.compiler.reset()  # or each stage would count against the limit on recompiling
        network, head, dtype = self._plain.network, self._head, self._plain.dtype
        fast = self._compiled = Embed(accelerate_training(network, kernels=form == "kernels"), dtype)
        terms = vars(head)["shard_terms"] = torch.compile(head.shard_terms, dynamic=False)
        learns = any(parameter.requires_grad for parameter in network.parameters())
        with undisturbed(fast, example.device):
            pairs = block_pairs(fast.network, network, partial(fast, example), dtype)
            head_check = head_pair(head, terms, len(example) * collectives.world_size(), through=learns)
            started = time.monotonic()
            shares = [pair.check(tf32=self._tf32) for pair in pairs]
            self.choice.seconds += time.monotonic() - started
            shares.append(head_check.check(tf32=self._tf32))  # its time is all compiling
        self.choice.closest_call = max(shares)

    def _capture(self, example: Tensor) -> None:
        assert self._compiled is not None
        started = time.monotonic()
        self._graphed, share = graphed(self._compiled, example, accumulates=self._accumulates)
        self.choice.seconds += time.monotonic() - started
        self.choice.closest_call = max(self.choice.closest_call, share)
