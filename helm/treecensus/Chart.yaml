apiVersion: v2
name: treecensus
description: Map every tree, living or dead, across a state or a continent, on Argo Workflows.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
