# shellcheck shell=bash
# Makes the environment of launch/benchmark. Sourced by launch/test.

make_venv .env-benchmark "${root:?}/tests/benchmarks/bench/requirements.txt"
