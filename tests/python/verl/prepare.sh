# shellcheck shell=bash
# Makes .env-verl, which adds verl to .env. Sourced by launch/test.

verl=verl==0.9.1

# verl asks for a Python before 3.13, but its checkpoint engines run on later ones.
fill_with_verl() {
  fill_with_pip "$@" &&
    "$1/bin/python" -I -m pip install --quiet --no-deps --ignore-requires-python "$verl"
}

make_stamped fill_with_verl .env-verl "${root:?}/tests/python/verl/requirements.txt" "$verl" \
  "${environment:?}"/conda-meta/*.json
