# Turns environment.yml into one with PyPI's torch, which is built for CUDA 13.0, and that toolkit.
/^  - libtorch/d
/^  - pytorch=/c\
  - cuda-libraries-dev\
  - cuda-nvcc\
  - cuda-nvtx-dev\
  - cuda-version=13.0\
  - pytest-xdist\
  - pip:\
      - nvidia-cuda-sanitizer-api==13.0.*\
      - torch==2.14.*
