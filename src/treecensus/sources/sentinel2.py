"""Sentinel-2 surface reflectance from Planetary Computer or Earth Search."""

from shapely import Geometry

from treecensus.sources.config import ImageryConfig, SatelliteImageryConfig
from treecensus.sources.input_spec import InputSpec
from treecensus.sources.search import SceneSearch, StacCollection, build_search
from treecensus.sources.stac_collection import StacSource

_SENTINEL_COLLECTIONS = {
    "planetary-computer": "sentinel-2-l2a",
    "earth-search": "sentinel-2-c1-l2a",
}


class Sentinel2Source(StacSource):
    def search(self, options: ImageryConfig, area: Geometry | None, spec: InputSpec) -> SceneSearch:
        assert isinstance(options, SatelliteImageryConfig)
        stac = options.stac
        if "provider" in options.naip.model_fields_set:  # the flag --provider sets this field
            stac = stac.model_copy(update={"provider": options.naip.provider})
        collection = StacCollection.from_provider(
            _SENTINEL_COLLECTIONS[stac.provider], stac, options.mirror_url
        )
        return build_search(options, spec.bands, "landsat", collection=collection)
