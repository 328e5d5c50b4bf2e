name: weightcast-bare
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - libnuma # vLLM's CPU kernels link to it
