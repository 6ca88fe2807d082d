# California's 2020 NAIP campaign, on forest, shrub and grass. See docs/california.md.
#   treecensus plan dead-trees --config california.yaml
# Remote imagery is copied into the store, which for the whole state takes terabytes.
imagery: naip
year: 2020
aoi: s3://my-bucket/inputs/california.geojson
store: s3://my-bucket/treecensus
name: ca-2020
landcover: worldcover
naip:
  provider: planetary-computer

# The remaining keys are optional, and can be added later without rerunning inference.
zones: s3://my-bucket/inputs/national-forests.gpkg
analysis:
  surveys: s3://my-bucket/inputs/aerial-surveys.gdb.zip
  survey_points: s3://my-bucket/inputs/aerial-surveys.gdb.zip
  fires: s3://my-bucket/inputs/fire-perimeters.gpkg
  forest_types: s3://my-bucket/inputs/forest-type-groups.tif
  live_trees: s3://my-bucket/inputs/live-trees-2011.tif
  live_trees_per: acre
  hansen: s3://my-bucket/inputs/hansen/
