# shellcheck shell=bash
# Makes .env-bare, the Python on which install.wheel builds its environments. Sourced by launch/test.

make_environment .env-bare "${root:?}/tests/python/bare/environment.yml"
