# shellcheck shell=bash
# What the launch scripts share: the environment, the build, and the lock around both.

# shellcheck source=launch/lib/script.sh
source "$(dirname "${BASH_SOURCE[0]}")/script.sh"

root=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
state=$root/.launch
build=$root/build
environment_name=.env
variant=() # further CMake settings, from a script that has a build folder of its own

cores() { env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc; }
parallel_jobs() { echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$(cores)}"; }

# shellcheck source=launch/lib/conda.sh
source "$root/launch/lib/conda.sh"

[[ $root != *[:\;]* ]] || die "PATH and CMake cannot hold '$root'; move it to a path without : or ;"
environment=$(prefix_of "$environment_name")

use_cuda_torch() {
  build=$root/build-gpu
  environment_name=.env-gpu
  environment=$(prefix_of "$environment_name")
}
case ${WEIGHTCAST_TORCH:-cpu} in
  cpu) ;;
  cuda) use_cuda_torch ;;
  *) die "WEIGHTCAST_TORCH is '$WEIGHTCAST_TORCH'; it must be cpu or cuda" ;;
esac

# Runs a function under the checkout's lock, away from the caller's standard input and output.
locked() (
  { mkdir -p "$state" && touch "$state/lock"; } ||
    die "cannot write to $root, which is where the environment and the build go"
  exec 9>"$state/lock" </dev/null >&2
  if ! flock --nonblock 9; then
    say "waiting for another command that is preparing this checkout"
    flock 9
  fi
  "$@" 9>&-
)

# Runs a build tool without the caller's compilers, flags and search paths, which belong to some
# other toolchain. Only what locates CUDA and NCCL is kept.
with_toolchain() {
  local name kept=()
  for name in HOME TERM TMPDIR CUDA_HOME CUDA_PATH CUDAARCHS CUDACXX CUDAToolkit_ROOT NCCL_ROOT \
    TORCH_CUDA_ARCH_LIST; do
    [[ ! -v $name ]] || kept+=("$name=${!name}")
  done
  env -i "${kept[@]}" PATH="$environment/bin:$PATH" CONDA_PREFIX="$environment" "$@"
}

# Makes the environment and configures the build, if either is stale. Call it with the lock held.
configure() {
  local cuda=${WEIGHTCAST_CUDA:-AUTO}
  [[ $cuda =~ ^(AUTO|ON|OFF)$ ]] || die "WEIGHTCAST_CUDA is '$cuda'; it must be AUTO, ON or OFF"
  local file=$root/environment.yml
  if [[ $environment_name == .env-gpu ]]; then
    file=$state/environment-gpu.yml
    sed --file "$root/launch/lib/cuda-torch.sed" "$root/environment.yml" >"$file"
  fi
  make_environment "$environment_name" "$file"

  # Packages keep the dates that they were built with, so Ninja cannot see that one has changed.
  local packages
  packages=$(printf '%s\n' "$environment"/conda-meta/*.json)
  if [[ -f $build/.packages && $(<"$build/.packages") != "$packages" ]]; then
    say "the environment has changed, so building afresh"
    rm -rf "$build"
  fi

  local settings=(
    -S "$root" -B "$build" -G Ninja
    -DCMAKE_CXX_COMPILER="$environment/bin/g++" -DCMAKE_PREFIX_PATH="$environment"
    -DWEIGHTCAST_CUDA="$cuda" -DWEIGHTCAST_TESTS=ON "${variant[@]}"
  )
  if [[ -f $build/.settings && $(<"$build/.settings") == "${settings[*]}" ]]; then
    return
  fi
  say "configuring $build"
  rm -f "$build/.settings"
  with_toolchain cmake --fresh "${settings[@]}"
  echo "$packages" >"$build/.packages"
  echo "${settings[*]}" >"$build/.settings"
}

# Brings the given Ninja targets up to date, in silence if they are. Call it with the lock held.
build_targets() {
  configure
  if [[ $(with_toolchain ninja -C "$build" -n "$@" 2>&1) != *"no work to do"* ]]; then
    with_toolchain ninja -C "$build" -j "$(parallel_jobs)" "$@"
  fi
}

# Prints the flags with which clang reads the headers and libraries of the environment's g++.
clang_flags() {
  local gxx=$environment/bin/g++
  echo "--gcc-install-dir=$(dirname "$("$gxx" -print-libgcc-file-name)")"
  echo "--sysroot=$("$gxx" -print-sysroot)"
  echo "-idirafter$environment/include"
}

# Prints a regular expression that matches the plain text $1.
literal() { sed -E 's/[^[:alnum:]_]/\\&/g' <<<"$1"; }

fill_with_pip() {
  "$environment/bin/python" -I -m venv --system-site-packages "$1" &&
    "$1/bin/python" -I -m pip install --quiet --requirement "$2"
}

# Like make_environment, for a pip environment that adds the requirements in the file $2 to .env.
make_venv() {
  make_stamped fill_with_pip "$1" "$2" "$environment"/conda-meta/*.json
}

# Sets the Open MPI parameter $1 to $2, unless the user's variables or files set it.
mpi_default() {
  local files=("${HOME:-}"/.{openmpi,prte}/mca-params.conf)
  if [[ ! -v $1 ]] && ! grep -qs "^\s*${1#*_MCA_}\s*=" "${files[@]}"; then
    export "$1=$2"
  fi
}

# Puts the build and the environment before whatever Python, conda or MPI the caller has.
activate() {
  unset PYTHONHOME OPAL_PREFIX PMIX_PREFIX PRTE_PREFIX
  export PATH=$build/bin:$environment/bin:$PATH CONDA_PREFIX=$environment
  export PYTHONPATH=$build/python PYTHONNOUSERSITE=1
  export OMPI_ALLOW_RUN_AS_ROOT=${OMPI_ALLOW_RUN_AS_ROOT:-1}
  export OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=${OMPI_ALLOW_RUN_AS_ROOT_CONFIRM:-1}
  # Ranks may outnumber cores, and each has two busy threads.
  mpi_default PRTE_MCA_rmaps_default_mapping_policy :oversubscribe
  mpi_default PRTE_MCA_hwloc_default_binding_policy none
  mpi_default OMPI_MCA_mpi_yield_when_idle 1
  # The netlink component warns, for each pair of ranks on one host, that TCP cannot join them.
  mpi_default OMPI_MCA_reachable ^netlink
}
