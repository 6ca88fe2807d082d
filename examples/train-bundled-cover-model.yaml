# Training config of the bundled tree-cover model. Run from the directory that contains the dataset:
#   treecensus train tree-cover --config train-bundled-cover-model.yaml --out tree-cover.safetensors
imagery: naip-canopy/train/images
labels: naip-canopy/train/labels.gpkg
split: {block_m: 500, validation: 0.08, test: 0} # naip-canopy/val is the test set
steps: 18000
batch_size: 8
upright_share: 0.75 # the labels include shadows, which in NAIP fall northwards
validations: 4
card:
  name: tree-cover-naip-1
  training_data: >-
    8-bit NAIP aerial imagery of Ohio farmland and woods, averaged to 3 m (USDA, public domain), with
    the canopy outlines of yinx111 2025 (no licence stated). No PlanetScope or other satellite imagery.
  limits: >-
    Trained and scored on 3 km² of one leaf-on NAIP campaign in Ohio. Untested on reflectance, in
    drylands, on conifers, in leaf-off imagery and against LiDAR. Its labels are generous: they take
    in shadows and small gaps, so its cover is higher than that of the crowns alone. It misses much
    of the forest in contrast-stretched imagery. On other blocks of that campaign its IoU is 0.83,
    and its total cover 6 % too high. In NAIP of Californian towns it misses most trees.
