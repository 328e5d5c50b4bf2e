# shellcheck shell=bash
# Makes virtual environments that add PyPI's packages to .env, and so use its torch and the
# checkout's build. Sourced by the prepare.sh of a folder here.

# uv does not see the packages of .env, so it is told to leave torch out. It compiles no bytecode.
fill_with_uv() {
  local install=("${environment:?}/bin/uv" pip install --quiet --system-certs --python "$1/bin/python")
  "$environment/bin/python" -I -m venv --system-site-packages --without-pip "$1" &&
    "${install[@]}" --requirements <(grep -v '# alone$' "$2") --excludes <(echo torch) &&
    if grep -q '# alone$' "$2"; then
      "${install[@]}" --no-deps --requirements <(grep '# alone$' "$2")
    fi
}

# Makes .env-$1 from $1/requirements.txt, if it is stale or the further arguments have changed.
# A requirement that is marked "# alone" is installed without its dependencies.
make_uv_venv() {
  make_stamped fill_with_uv ".env-$1" "${root:?}/tests/python/$1/requirements.txt" "${@:2}" \
    "${environment:?}"/conda-meta/*.json
}
