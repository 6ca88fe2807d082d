# Builds the three images, checks them, and publishes them: `main` from that branch, and X.Y.Z from
# the tag vX.Y.Z. Pull requests only build and check.
name: images

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
    paths: [containers/**, requirements.lock, .python-version, .dockerignore, .github/workflows/images.yaml]

permissions:
  contents: read

jobs:
  image:
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      fail-fast: false
      matrix:
        target: [services, cpu, gpu]
    env:
      TARGET: ${{ matrix.target }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - name: Free disk space for CUDA
        if: matrix.target == 'gpu'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache

      - name: Build
        run: |
          docker build --file containers/Dockerfile --target "$TARGET" --tag image \
            --build-arg "BASE=python:$(cat .python-version)-slim-trixie" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
            --label "org.opencontainers.image.revision=$GITHUB_SHA" .

      - name: Smoke-test with the cluster's security restrictions
        run: |
          if [ "$TARGET" = services ]; then command=--version; else command=demo; fi
          docker run --read-only --tmpfs /tmp:exec --network none --cap-drop ALL image "$command"

      - name: Publish
        if: github.event_name == 'push'
        env:
          TOKEN: ${{ github.token }}
        run: |
          name="ghcr.io/${GITHUB_REPOSITORY,,}-$TARGET:${GITHUB_REF_NAME#v}"
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
          docker tag image "$name"
          docker push "$name"
