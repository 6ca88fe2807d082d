# Training config of the bundled dead-tree model. Run from the directory that contains the three datasets:
#   treecensus train dead-trees --config train-bundled-model.yaml --out dead-trees.safetensors
imagery: naip-dead-trees/train/images
labels: naip-dead-trees/train/labels.gpkg
merge_touching: true # these labels were traced from masks
controls:
  - imagery: naip-urban/2016
  - imagery: naip-urban/2018
  - imagery: naip-canopy/train/images
    exclude: naip-canopy/train/labels.gpkg # the canopy contains unlabelled dead trees
split: {block_m: 1200, validation: 0.12, test: 0} # naip-dead-trees/val is the test set
network: resnet-s
steps: 15000
min_confidence: 0.5 # no threshold, as in the paper: a fitted one undercounts in other counties
card:
  name: dead-trees-naip-1
  training_data: >-
    The training scenes of the NAIP dead-tree set of Ahishali, Rahman, Heinaro and Junttila 2025
    (arXiv:2504.04271), labelled by their forest-health experts: 0.6 m, contrast-stretched, from
    Arkansas, Missouri, New Mexico, Oregon, Texas and Washington. The licence of those labels is
    unverified. Controls without dead trees: raw NAIP of four southern Californian cities in 2016
    and 2018 (Ventura et al. 2024, CC BY 4.0), and the land outside the canopy in raw NAIP of Ohio
    (yinx111 2025; no licence stated for its canopy outlines). Imagery: USDA NAIP, public domain.
    The encoder started from timm's ImageNet weights resnet18.a1_in1k (Apache-2.0).
  limits: >-
    Untested against labelled dead trees in California, in raw (unstretched) NAIP, in burn scars,
    in leaf-off imagery, from other sensors, and against field plots. Its labels merge touching
    crowns, so how it divides a cluster into trees is unvalidated, and counts in dense dead stands
    may be low. It sees colour only relative to the 86 m around a pixel, so it may miss stands in
    which every tree is dead. Sunlit gaps and tracks in a canopy can pass for dead crowns. On
    held-out counties its dead-class IoU is about 0.4, and a single county's count can be off by
    tens of percent.
