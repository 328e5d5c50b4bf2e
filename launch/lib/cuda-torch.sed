# Turns environment.yml into one with a CUDA torch. That brings an nvcc without headers, which would
# shadow the machine's, so the whole toolkit comes too.
s/^  - pytorch=\*=cpu\*$/  - pytorch=*=cuda13*\n  - cuda-libraries-dev\n  - cuda-nvcc\n  - cuda-nvtx-dev\n  - nccl/
