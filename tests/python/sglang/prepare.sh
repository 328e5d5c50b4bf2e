# shellcheck shell=bash
# Makes .env-sglang, which adds SGLang to .env and so shares its torch. Sourced by launch/test.

fill_with_sglang() {
  fill_with_pip "$1" <(grep -v '# alone$' "$2") &&
    "$1/bin/python" -I -m pip install --quiet --no-deps --no-compile \
      --requirement <(grep '# alone$' "$2")
}

make_stamped fill_with_sglang .env-sglang "${root:?}/tests/python/sglang/requirements.txt" \
  "${environment:?}"/conda-meta/*.json
