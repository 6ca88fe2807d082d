"""A run's provenance as labelled text fields."""

import json

from treecensus.analysis.report.context import ReportSource
from treecensus.analysis.report.formatting import format_heading, format_number
from treecensus.geo.grid.lonlat import parse_crs
from treecensus.geo.grid.tiles import Tile
from treecensus.pipeline.input_entries import ANCILLARY, get_asset_item_id

_SCORES = ("iou", "precision", "recall", "mae_per_ha", "bias_pct")


def format_period(source: ReportSource) -> str:
    summary = source.results.summary
    first_tile = source.reader.find_tiles(Tile.parse(source.reader.tile_names[0]).polygon.centroid)
    if not (source.plan.year or first_tile[0].years):
        # The catalog then has file modification times, not acquisition dates.
        return "unknown date"
    days = [f"{day:%Y-%m-%d}" for day in (summary.start, summary.end)]
    if days[0].endswith("-01-01") and days[1].endswith("-12-31"):
        days = [day[:4] for day in days]
    return " to ".join(dict.fromkeys(days))


def build_provenance(source: ReportSource) -> dict[str, str]:
    run, plan, summary = source.reader.run, source.plan, source.results.summary
    card, crs, properties = plan.card, parse_crs(plan.equal_area_crs), summary.properties
    settings = {
        name: getattr(card, name, None) if value is None else value
        for name, value in plan.method.items()
        if not isinstance(value, dict | str)
    }
    scores = [
        f"On its {role} plots: "
        + ", ".join(
            f"{format_heading(name)} {format_number(metrics[name])}"
            for name in _SCORES
            if name in metrics
        )
        for role, metrics in card.scores.items()
    ]
    fields = {
        "Run": f"{plan.name} ({plan.product}), plan {run.key}, map {source.reader.map_version}",
        "Imagery": f"Of {format_period(source)}; {format_number(plan.imagery_km2)} km², mapped at "
        f"{card.pixel_m:g} m. Scenes: {plan.expected_scenes:,}. Tiles: {len(plan.tiles):,}.",
        "Model": f"{card.name}, SHA-256 {str(plan.model.checksum)[4:]}",
        "Trained on": card.training_data,
        "Its scores": ". ".join(scores),
        "Its limits": card.limits,
        "Settings": _format_settings(settings | plan.rules),
        "Other layers": "; ".join(_read_layer_title(source, name) for name in plan.layers),
        "Grids": plan.equal_area_crs
        if crs.name == "unknown"
        else f"{crs.name} ({plan.equal_area_crs:.60})",
        "Software": f"treecensus {properties['processing:software']['treecensus']}, summarized "
        f"{properties['processing:datetime']}",
    }
    return {name: text for name, text in fields.items() if text}


def _format_settings(settings: dict[str, object]) -> str:
    return "; ".join(
        f"{name}: {json.dumps(value, ensure_ascii=False):.200}"
        for name, value in settings.items()
        if value
    )


def _read_layer_title(source: ReportSource, name: str) -> str:
    run = source.reader.run
    item = run.paths.get_item_path(ANCILLARY, get_asset_item_id(name, run.plan.layers[name]))
    return str(json.loads(run.store.read_required(item))["properties"]["title"])
