"""Arguments and options shared by several commands."""

from collections.abc import Callable
from pkgutil import iter_modules
from typing import Annotated, Any

from typer import Argument, Context, Option
from typer.core import TyperArgument, TyperCommand, TyperOption

from treecensus import products

_INPUT_PANEL, _COMPUTE_PANEL, _CLUSTER_PANEL = "Imagery metadata", "Hardware", "Clusters"
PRODUCT_PANEL = "Product-specific settings"
# Each product is a package named after it. Importing the registry would slow down `--help`.
_PRODUCT_NAMES = [
    module.name.replace("_", "-") for module in iter_modules(products.__path__) if module.ispkg
]

Product = Annotated[
    str, Argument(help=f"The product: {' or '.join(_PRODUCT_NAMES)}.", show_default=False)
]
Config = Annotated[str | None, Option(help="A YAML file of settings. Flags override it.")]
Store = Annotated[str, Option(help="The directory or bucket of the run.")]
Name = Annotated[str, Option(help="The run's name.")]
Tiles = Annotated[
    list[str] | None, Option(help="A tile, such as N36W119; repeatable. Default: all.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Overwrite = Annotated[
    bool,
    Option("--overwrite", help="Replace files that are not unmodified outputs of this command."),
]
Model = Annotated[str | None, Option(help="A model file. Default: the bundled one.")]
ForestModel = Annotated[
    str | None, Option(help="A second model, for closed forest.", rich_help_panel=PRODUCT_PANEL)
]
Chm = Annotated[
    str | None,
    Option(
        help="A canopy height file or directory, instead of labels.", rich_help_panel=PRODUCT_PANEL
    ),
]
MinHeight = Annotated[
    float | None,
    Option(help="The minimum tree height, in metres. Default: 5.", rich_help_panel=PRODUCT_PANEL),
]
Files = Annotated[str | None, Option(help="An imagery file or directory, local or s3://.")]
Labels = Annotated[
    str | None, Option(help="Crown polygons, with an `areas` layer of the fully labelled areas.")
]
Areas = Annotated[str | None, Option(help="The labelled areas, if they are in a separate file.")]
MergeTouching = Annotated[
    bool | None,
    Option("--merge-touching", help="Merge touching crowns, as in labels derived from masks."),
]
Bands = Annotated[
    str | None,
    Option(help="The band order, such as blue,green,red,nir.", rich_help_panel=_INPUT_PANEL),
]
Scale = Annotated[
    float | None,
    Option(help="The full-scale pixel value, such as 10000.", rich_help_panel=_INPUT_PANEL),
]
_SCENES_PANEL = "Satellite scenes"
Dates = Annotated[
    str | None,
    Option(
        help="A fixed date range, such as 2019-10-01/2019-11-15.", rich_help_panel=_SCENES_PANEL
    ),
]
Phenology = Annotated[
    str | None,
    Option(help="MODIS MCD12Q2 files, for per-tile date windows.", rich_help_panel=_SCENES_PANEL),
]
ForestType = Annotated[
    str | None, Option(help="Copernicus forest type files.", rich_help_panel=_SCENES_PANEL)
]
Reference = Annotated[
    str | None,
    Option(
        help="The histogram matching reference: landsat, scenes, none, or files.",
        rich_help_panel=_SCENES_PANEL,
    ),
]
BudgetKm2 = Annotated[
    float | None,
    Option(help="The maximum Planet quota for the run, in km².", rich_help_panel=_SCENES_PANEL),
]
Device = Annotated[
    str | None, Option(help="auto, cpu, cuda or cuda:N.", rich_help_panel=_COMPUTE_PANEL)
]
Precision = Annotated[
    str | None, Option(help="auto, fp32, bf16 or fp16.", rich_help_panel=_COMPUTE_PANEL)
]
Threads = Annotated[
    int | None, Option(help="Threads per step. Default: all cores.", rich_help_panel=_COMPUTE_PANEL)
]
Workers = Annotated[
    int | None,
    Option(help="Tiles to process concurrently. Default: 2.", rich_help_panel=_COMPUTE_PANEL),
]
WindowPx = Annotated[
    int | None, Option(help="The inference window size, in pixels.", rich_help_panel=_COMPUTE_PANEL)
]
Runner = Annotated[
    str | None,
    Option(help="Where the steps run: local, dask or argo.", rich_help_panel=_CLUSTER_PANEL),
]
Cluster = Annotated[
    str | None,
    Option(
        help="For dask: a scheduler's address, or `kubernetes`. For argo: the Argo Server's URL.",
        rich_help_panel=_CLUSTER_PANEL,
    ),
]
Namespace = Annotated[
    str | None,
    Option(help="The Kubernetes namespace of the chart.", rich_help_panel=_CLUSTER_PANEL),
]


def get_values(context: Context, names: str) -> dict[str, Any]:
    """Return the values of the options in space-separated `names`; None for an unset option."""
    return {name: context.params[name] for name in names.split()}


def defer_help(parameter_name: str, build_help: Callable[[], str]) -> type[TyperCommand]:
    """Create a command class that calls `build_help`, and its imports, only for its own --help."""

    class DeferredHelpCommand(TyperCommand):
        def format_help(self, *args: Any, **kwargs: Any) -> None:
            parameter = next(item for item in self.params if item.name == parameter_name)
            assert isinstance(parameter, TyperArgument | TyperOption)
            parameter.help = build_help()
            super().format_help(*args, **kwargs)

    return DeferredHelpCommand
