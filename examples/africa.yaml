# Africa's tree cover in 2019, each tile at the end of its own growing season. See docs/africa.md.
#   treecensus plan tree-cover --config africa.yaml
# No imagery is ordered until `budget_km2` is set.
imagery: planet
year: 2019
aoi: s3://my-bucket/inputs/africa.geojson
phenology: s3://my-bucket/inputs/MCD12Q2/2019
forest_type: s3://my-bucket/inputs/copernicus-forest-type-2019.tif
store: s3://my-bucket/treecensus
name: africa-2019
# The bundled model was not trained on satellite imagery.
model: s3://my-bucket/inputs/africa.safetensors
planet:
  min_clip_km2: 100 # the minimum clip area in your Planet contract

# The remaining keys are optional, and can be added later without rerunning inference.
zones: s3://my-bucket/inputs/countries.gpkg
zone_field: NAME
analysis:
  region_field: SUBREGION
  canopy_height: s3://my-bucket/inputs/canopy-height/
  rainfall: s3://my-bucket/inputs/chirps-monthly/
  landcover: worldcover
  hansen: s3://my-bucket/inputs/hansen/
  reported: s3://my-bucket/inputs/fao-forest-area.csv
