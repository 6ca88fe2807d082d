# The programs of the local stack and of `make test-stack`. `make tools` installs them in .tools.
channels: [conda-forge]
dependencies:
  - actionlint
  - argo-cli=4.0
  - kubernetes-client
  - kubernetes-helm
  - opentofu
  - postgis
  - postgresql=17
  - prometheus
  - seaweedfs=4.18
  - terraform-provider-aws=6
  - terraform-provider-helm=3
  - terraform-provider-kubernetes=3
