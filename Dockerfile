# ddlaunch, ddsh and ddtrain on a CUDA base, with ddlaunch as the entrypoint:
#
#   docker build -t ddlaunch .
#   docker build -t ddlaunch --build-arg BASE=my/pytorch-image .
#
# BASE is any Debian or Ubuntu image. For ddtrain's GPU backend it needs nvcc, cuDNN and NCCL.
# BUILDER may name an image that already has /opt/ddlaunch, which is then not built again.
ARG BASE=nvidia/cuda:13.0.1-cudnn-devel-ubuntu24.04
ARG BUILDER=${BASE}

FROM ${BUILDER} AS build
COPY . /source
RUN [ -d /opt/ddlaunch ] || /source/scripts/build-in-image /opt/ddlaunch

FROM ${BASE}
COPY --from=build /opt/ddlaunch /opt/ddlaunch
ENV PATH=/opt/ddlaunch/bin:$PATH
WORKDIR /work
ENTRYPOINT ["ddlaunch"]
CMD ["--help"]
