"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

from arcray.core.compute import Device
from arcray.core.fast_paths import Precision as PrecisionName

Recipe = Annotated[str, Argument(metavar="RECIPE", help="A name from `arcray recipes`, or a YAML file.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A run or model folder, timm:NAME or open_clip:NAME/TAG.")]
Queries = Annotated[str, Argument(metavar="QUERIES", help="The queries' embeddings.")]
_DATA = Option("--data", metavar="[NAME=]PATH", help="Folders, a table[#label=HEADER], shards or a benchmark. Repeats.")
Data = Annotated[list[str], _DATA]
OptionalData = Annotated[list[str] | None, _DATA]
OutFolder = Annotated[str, Option("--out", metavar="DIR", help="The folder to write.")]
Overrides = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a recipe setting. Repeats.")]
Workers = Annotated[int | None, Option(help="By default one for each GPU, or for each node on CPUs.")]
On = Annotated[Device, Option("--device", help="auto takes GPUs where there are some.")]
Precision = Annotated[PrecisionName, Option(help="auto takes the fastest that agrees with fp32 on this device.")]
AllowRemoval = Annotated[bool, Option("--allow-removal", help="Let an update remove over a tenth of the images.")]
Wait = Annotated[float, Option(help="Seconds to wait for a cluster to provide the workers.")]
Photos = Annotated[int, Option(help="The most training photos to fit on.")]
Seed = Annotated[int, Option(help="Fixes the random choices.")]
Size = Annotated[int | None, Option(help="The input's side in pixels, in place of the model's own.")]
Scales = Annotated[list[float] | None, Option(help="Repeat to average over several multiples of the size.")]


def check_found(data: list[str]) -> None:
    """Refuse a mistyped path before the command imports torch, which takes seconds."""
    from arcray.datasets.sources import find_data

    for spec in data:
        find_data(spec)
