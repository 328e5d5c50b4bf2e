# weightcast with CUDA 13.0, NCCL and a CUDA build of torch. No Docker engine has built this.
#
#   docker build -f docker/cuda.Dockerfile -t weightcast:cuda .
#   docker run --rm --gpus all --shm-size 1g weightcast:cuda
FROM nvidia/cuda:13.0.0-base-ubuntu24.04

RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl iproute2 \
 && rm -rf /var/lib/apt/lists/*

WORKDIR /weightcast
COPY . .
# No GPU is visible during the build, so the architectures are named.
ENV WEIGHTCAST_CUDA=ON WEIGHTCAST_TORCH=cuda CUDAARCHS="80-real;90-real;100"
RUN launch/env true && rm -rf .launch /root/.cache

ENTRYPOINT ["/weightcast/launch/env"]
CMD ["/weightcast/launch/quickstart"]
