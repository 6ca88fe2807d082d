# Three images from one lock file. From the repository's root:
#   docker build --file containers/Dockerfile --target cpu --tag treecensus-cpu .
#
#   services  every command except inference and training: no torch
#   cpu       adds torch's CPU build
#   gpu       adds torch with CUDA; the node provides the driver
#
# BASE must have `python3.14` with pip, and CA certificates.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS python
# rasterio's wheel links to the system's expat.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends libexpat1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --no-create-home --home-dir /tmp treecensus
# /tmp is the only directory written to, so the root filesystem can be read-only.
ENV PATH=/opt/treecensus/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba PYTHONUNBUFFERED=1
WORKDIR /tmp

FROM python AS build-libraries
ENV SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    VIRTUAL_ENV=/opt/treecensus
RUN python3.14 -m pip install --no-cache-dir uv==0.14.1
COPY requirements.lock .
RUN grep --invert-match --extended-regexp '^(torch|triton|nvidia-|cuda-)' requirements.lock > no-torch.lock \
    && uv venv --python python3.14 /opt/treecensus \
    && uv pip install --no-deps --requirement no-torch.lock

FROM build-libraries AS build-cpu
RUN uv pip install --torch-backend cpu --constraint requirements.lock torch torchvision \
    && python -c "import sys, torch; sys.exit(torch.version.cuda)"

FROM build-libraries AS build-gpu
RUN uv pip install --no-deps --requirement requirements.lock

# A separate stage from the dependencies, so a treecensus update changes a layer of a few megabytes.
FROM build-libraries AS build-treecensus
COPY pyproject.toml README.md LICENSE source/
COPY src source/src
RUN uv venv --clear --python python3.14 /opt/treecensus && uv pip install --no-deps ./source

FROM python AS services
COPY --from=build-libraries /opt/treecensus /opt/treecensus
COPY --from=build-treecensus /opt/treecensus /opt/treecensus
USER 10001
ENTRYPOINT ["treecensus"]

FROM python AS cpu
COPY --from=build-cpu /opt/treecensus /opt/treecensus
COPY --from=build-treecensus /opt/treecensus /opt/treecensus
USER 10001
ENTRYPOINT ["treecensus"]

FROM python AS gpu
COPY --from=build-gpu /opt/treecensus /opt/treecensus
COPY --from=build-treecensus /opt/treecensus /opt/treecensus
# LD_LIBRARY_PATH is the directory where GKE mounts the driver.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
USER 10001
ENTRYPOINT ["treecensus"]
