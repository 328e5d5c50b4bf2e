# The linters have an environment of their own, so that a first run does not download them.
name: weightcast-lint
channels:
  - conda-forge
  - nodefaults
dependencies:
  - clang-22
  - clang-tools=22
  - mypy
  - ruff
  - shellcheck
