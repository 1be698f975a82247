# From the repository's root: docker build -f deploy/Dockerfile -t commd:0.2.0 .
# The image holds the daemon, commctl, and the client for Python 3.10 and later, in /opt/commd.

# Only its toolkit is used. CUDA 13 needs driver 580 on the nodes; sm_100 and sm_120 need CUDA 12.8 or later.
ARG CUDA_IMAGE=docker.io/nvidia/cuda:13.0.1-devel-ubuntu22.04

FROM ${CUDA_IMAGE} AS cuda
FROM docker.io/library/python:3.10-slim-bookworm AS python310
FROM docker.io/library/python:3.12-slim-bookworm AS python312

FROM docker.io/library/debian:12-slim AS build
COPY deploy/install-deps /src/deploy/
RUN /src/deploy/install-deps build python
COPY --from=cuda /usr/local/cuda/ /usr/local/cuda/
COPY --from=python310 /usr/local/ /usr/local/
COPY --from=python312 /usr/local/ /usr/local/
RUN ldconfig
COPY . /src
# The wheels differ only in their extension module, so together they serve any of these Pythons.
RUN SKBUILD_CMAKE_DEFINE=COMMD_CUDA=ON /src/deploy/wheel python3.10 python3.11 python3.12 \
 && for wheel in /src/dist/*.whl; do python3.12 -m zipfile --extract "$wheel" /opt/commd; done \
 && chmod 755 /opt/commd/commd/bin/*
ARG NCCL_PACKAGE=nvidia-nccl-cu13==2.28.9
RUN python3.12 -m pip install --no-deps --target /opt/nccl "$NCCL_PACKAGE"

FROM docker.io/library/debian:12-slim
# For buffers that span nodes.
RUN apt-get update && apt-get install -y --no-install-recommends ibverbs-providers \
 && rm -rf /var/lib/apt/lists/*
COPY --from=build /opt/nccl/nvidia/nccl/lib/libnccl.so.2 /usr/lib/
COPY --from=build /opt/commd /opt/commd
RUN install -d -o 65532 -g 65532 /run/commd
# NVIDIA's container runtime adds the driver. Which GPUs it shows is left to the deployment.
ENV PATH=/opt/commd/commd/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 65532:65532
HEALTHCHECK CMD ["commctl", "health"]
ENTRYPOINT ["commd"]
