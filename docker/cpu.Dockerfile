# weightcast without a GPU. No Docker engine has built this.
#
#   docker build -f docker/cpu.Dockerfile -t weightcast:cpu .
#   docker run --rm --shm-size 1g weightcast:cpu
FROM debian:12-slim

RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates curl iproute2 \
 && rm -rf /var/lib/apt/lists/*

WORKDIR /weightcast
COPY . .
ENV WEIGHTCAST_CUDA=OFF
RUN launch/env true && rm -rf .launch

ENTRYPOINT ["/weightcast/launch/env"]
CMD ["/weightcast/launch/quickstart"]
