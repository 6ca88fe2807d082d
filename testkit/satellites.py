"""A synthetic landscape, and satellite scenes of it in their providers' formats."""

import datetime as dt
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pystac
import rasterio
import rasterio.features
import rasterio.warp
import shapely
from rasterio.transform import Affine
from scipy import ndimage

from testkit.imagery import write_scene

CRS = "EPSG:32633"
# Near the centre of tile N10E015, aligned to both Planet's grid and the 30 m grid.
LEFT, TOP = 550_020, 1_160_010
# Blue, green, red and near infrared.
SOIL, CROWN = np.array([0.09, 0.14, 0.2, 0.3]), np.array([0.025, 0.055, 0.035, 0.38])
RGBN = [2, 1, 0, 3]


def to_lonlat(shape, crs=CRS):
    return shapely.geometry.shape(rasterio.warp.transform_geom(crs, "EPSG:4326", shape))


def from_lonlat(shape, crs=CRS):
    return shapely.geometry.shape(rasterio.warp.transform_geom("EPSG:4326", crs, shape))


def make_offset_box(west, north, east, south):
    """Return a box given in metres east and south of the landscape's top-left corner."""
    return shapely.box(LEFT + west, TOP - south, LEFT + east, TOP - north)


def to_aoi_string(shape):
    return ",".join(map(str, to_lonlat(shape).bounds))


class ReflectanceLandscape:
    """Reflectance at 3 m: soil of varying brightness, with scattered crowns of 3 x 3 pixels."""

    def __init__(self, side_px=1200, seed=0):
        rng = np.random.default_rng(seed)
        brightness = ndimage.zoom(rng.uniform(0.7, 1.3, (side_px // 60,) * 2), 60, order=1)
        self.crown_mask = ndimage.maximum_filter(rng.random(brightness.shape) < 0.003, 3)
        self.bands = np.where(
            self.crown_mask, CROWN[:, None, None], SOIL[:, None, None] * brightness
        )
        self.transform = Affine(3, 0, LEFT, 0, -3, TOP)

    def rasterize_mask(self, shape):
        if shape.is_empty:
            return np.zeros(self.crown_mask.shape, bool)
        return ~rasterio.features.geometry_mask([shape], self.crown_mask.shape, self.transform)

    def read_truth(self, transform, shape):
        """Return the RGBN reflectance and crown mask under a raster aligned with this grid."""
        left, top = round((transform.c - LEFT) / 3), round((TOP - transform.f) / 3)
        rows, columns = (
            np.clip(np.arange(n) + start, 0, len(self.crown_mask) - 1)
            for n, start in zip(shape, (top, left), strict=True)
        )
        return self.bands[RGBN][:, rows][:, :, columns], self.crown_mask[rows][:, columns]

    def write_landsat(self, directory, day="20191010", cloud=None):
        """Write the landscape at 30 m as Landsat Collection 2 Level-2 files."""
        side_px = len(self.crown_mask) // 10
        means = self.bands.reshape(4, side_px, 10, side_px, 10).mean((2, 4))
        cloud_mask = self.rasterize_mask(cloud or shapely.Polygon())[5::10, 5::10]
        values = ((np.where(cloud_mask, 0.6, means) + 0.2) / 2.75e-5).round().astype(np.uint16)
        layers = {f"SR_B{band_number}": band for band_number, band in enumerate(values, start=2)}
        layers["QA_PIXEL"] = np.where(cloud_mask, 22280, 21824).astype(np.uint16)
        name, transform = f"LC08_L2SP_185053_{day}_20200825_02_T1", Affine(30, 0, LEFT, 0, -30, TOP)
        return {
            key: write_scene(directory / f"{name}_{key}.TIF", band[None], transform, CRS)
            for key, band in layers.items()
        }


@dataclass
class FakePlanetScene:
    """A PlanetScope scene with its own gain and haze. Geometries are in the landscape's CRS."""

    id: str
    footprint: shapely.Geometry
    gain: float = 1
    haze: float = 0
    cloud: shapely.Geometry = field(default_factory=shapely.Polygon)
    properties: dict = field(default_factory=dict)

    @property
    def item(self):
        cloud_pct = round(100 * (self.cloud & self.footprint).area / self.footprint.area)
        return {
            "type": "Feature",
            "id": self.id,
            "geometry": to_lonlat(self.footprint).__geo_interface__,
            "properties": {
                "acquired": f"{dt.date.fromisoformat(self.id[:8])}T09:00:00.5Z",
                "cloud_cover": cloud_pct / 100,
                "cloud_percent": cloud_pct,
                "clear_confidence_percent": 99,
                "instrument": "PSB.SD",
                "quality_category": "standard",
                "ground_control": True,
            }
            | self.properties,
        }

    def write_bundle(self, landscape, directory, clip=None):
        """Write the files of the analytic_sr_udm2 bundle, and return their paths by asset type."""
        footprint_mask = landscape.rasterize_mask(self.footprint & (clip or self.footprint))
        rows, columns = ndimage.find_objects(footprint_mask.view(np.uint8))[0]
        cloud_mask = landscape.rasterize_mask(self.cloud)
        reflectance = np.where(cloud_mask, 0.6, landscape.bands * self.gain + self.haze)
        values = (reflectance * 10_000 * footprint_mask).round().astype(np.uint16)[:, rows, columns]
        mask = np.zeros((8, *footprint_mask.shape), np.uint8)
        mask[0], mask[5], mask[7] = (
            footprint_mask & ~cloud_mask,
            footprint_mask & cloud_mask,
            ~footprint_mask,
        )
        transform = Affine(3, 0, LEFT + 3 * columns.start, 0, -3, TOP - 3 * rows.start)
        stem, suffix = directory / self.id, "_clip" if clip else ""
        files = {
            "ortho_analytic_4b_sr": (f"{stem}_3B_AnalyticMS_SR{suffix}.tif", values, 0),
            "ortho_udm2": (f"{stem}_3B_udm2{suffix}.tif", mask[:, rows, columns], None),
        }
        options = {"tiled": True, "compress": "lzw", "interleave": "band"}
        paths = {
            asset: write_scene(Path(name), bands, transform, CRS, nodata=nodata, **options)
            for asset, (name, bands, nodata) in files.items()
        }
        (metadata_path := Path(f"{stem}_metadata.json")).write_text(json.dumps(self.item))
        return paths | {None: metadata_path}


@dataclass
class PublishedMosaic:
    """A published mosaic, read only through the STAC catalog."""

    item: pystac.Item

    @classmethod
    def list_from_status(cls, status):
        run = pystac.Catalog.from_file(f"{status.store}/catalog.json").get_child(status.name)
        return [cls(item) for item in run.get_child(f"{status.name}:mosaic").get_items()]

    @classmethod
    def from_status(cls, status):
        assert not status.failures, status.failures
        (mosaic,) = cls.list_from_status(status)
        return mosaic

    @property
    def results(self):
        return self.item.properties["treecensus:results"]

    @property
    def scene_names(self):
        manifest = Path(self.item.assets["manifest"].get_absolute_href()).read_text()
        return [scene["name"] for scene in json.loads(manifest)["scenes"]]

    def get_asset_path(self, layer):
        (name,) = (name for name in self.item.assets if name.startswith(layer))
        return self.item.assets[name].get_absolute_href()

    def read(self, layer):
        with rasterio.open(self.get_asset_path(layer)) as dataset:
            return dataset.read(), dataset.transform

    def read_reflectance(self):
        values, transform = self.read("imagery")
        return (values / 255) ** 2, transform

    def compute_errors(self, landscape):
        """Return each observed pixel's maximum absolute reflectance error over all bands."""
        values, transform = self.read_reflectance()
        return np.abs(values - landscape.read_truth(transform, values.shape[1:])[0]).max(0)[
            values[0] > 0
        ]
