# From the project's root:  docker build -f deploy/docker/Dockerfile --target cpu -t baton:cpu .     (or cuda)
# tests/deploy/image.py runs these steps without an engine, so keep to the instructions that it knows.

FROM mambaorg/micromamba:2 AS micromamba

FROM debian:12-slim AS toolchain
COPY deploy/packages /src/deploy/packages
RUN /src/deploy/packages

FROM toolchain AS package
COPY . /src
RUN /src/deploy/docker/build-package /out

FROM debian:12-slim AS cpu
COPY deploy/docker/install-package /tmp/install/
COPY --from=package /out/*.deb /tmp/install/
RUN /tmp/install/install-package
USER 10001:10001
ENV HOME=/tmp HF_HOME=/models BATON_HOST=0.0.0.0
EXPOSE 8000
CMD ["baton", "up"]

FROM toolchain AS cuda-toolchain
ARG CUDA_VERSION=13.0
COPY --from=micromamba /bin/micromamba /usr/local/bin/
COPY deploy/docker/fetch-cuda /src/deploy/docker/
RUN /src/deploy/docker/fetch-cuda "$CUDA_VERSION"

FROM cuda-toolchain AS cuda-module
# One compute capability, such as 90, for a quicker build. Empty means all.
ARG CUDA_ARCH=
COPY . /src
RUN /src/deploy/docker/build-cuda /out "$CUDA_ARCH"

FROM cpu AS cuda
COPY --from=cuda-toolchain /opt/gpu /opt/gpu
COPY --from=cuda-module /out/baton-cuda.so /usr/lib/baton/
USER 0:0
# The UCX in /opt/gpu takes the place of the package's, which has no RDMA.
RUN rm -r /usr/lib/baton/ucx && echo /opt/gpu/lib >/etc/ld.so.conf.d/00-gpu.conf && ldconfig
USER 10001:10001
# Where there is no NVIDIA container toolkit, as on GKE, the driver is mounted at /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
