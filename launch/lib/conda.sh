# shellcheck shell=bash
# Makes conda-forge environments. Sourced by common.sh.

readonly micromamba_release=2.9.0-0

# Puts the pinned micromamba at $1.
fetch_micromamba() {
  local program=$1 platform checksum
  case $(uname -sm) in
    "Linux x86_64")
      platform=linux-64
      checksum=366cd9cd8be14df1ab8ed50352a82111082a36686b2d389fdb79a92c3fafb3e3
      ;;
    "Linux aarch64")
      platform=linux-aarch64
      checksum=9f93b974adcb4d166996af969b6cd371287d1a3e52733704727884d9b74cb7a7
      ;;
    *) die "no micromamba is pinned for $(uname -sm); install micromamba, mamba or conda" ;;
  esac
  local releases=https://github.com/mamba-org/micromamba-releases/releases/download
  local url=${WEIGHTCAST_MICROMAMBA_URL:-$releases/$micromamba_release/micromamba-$platform}
  local advice="install micromamba, mamba or conda, or set WEIGHTCAST_MICROMAMBA_URL to a mirror"

  say "found no micromamba, mamba or conda, so fetching $url"
  mkdir -p "$(dirname "$program")"
  if has curl; then
    curl --fail --location --silent --show-error --connect-timeout 30 --speed-time 60 \
      --output "$program.part" "$url"
  elif has wget; then
    wget --no-verbose --timeout=60 --tries=2 --output-document="$program.part" "$url"
  else
    die "fetching micromamba takes curl or wget; install one of them, or micromamba itself"
  fi || die "could not fetch $url; $advice"
  if [[ $(sha256sum <"$program.part") != "$checksum  -" ]]; then
    rm "$program.part"
    die "the checksum of $url is not that of micromamba $micromamba_release; $advice"
  fi
  chmod +x "$program.part"
  mv "$program.part" "$program"
}

# Makes an environment with whichever installer the machine has, or else one kept in the checkout.
# An installer that is a shell function leaves its path in MAMBA_EXE or CONDA_EXE.
install_packages() {
  local program
  for program in micromamba mamba "${MAMBA_EXE:-}"; do
    if has "$program"; then
      "$program" env create "$@"
      return
    fi
  done
  for program in conda "${CONDA_EXE:-}"; do
    if has "$program"; then
      "$program" env update "$@" # conda 26.7's `env create` takes `nodefaults` for a channel
      return
    fi
  done
  program=${state:?}/$micromamba_release/micromamba # it refuses any other file name
  [[ -x $program ]] || fetch_micromamba "$program"
  MAMBA_ROOT_PREFIX=$state/mamba "$program" env create "$@"
}

# conda writes an environment's path, unquoted, into scripts and compiler settings.
suits_conda() { [[ $1 != *[[:space:]\"\'\`\\\$\&\|\;:,\#%\(\)\<\>\*\?\[\]\{\}]* ]]; }

# Prints the real place of the environment named $1: in the checkout if its path allows.
prefix_of() {
  local prefix=${root:?}/$1
  if ! suits_conda "$prefix"; then
    local cache=${XDG_CACHE_HOME:-${HOME:-}/.cache}
    prefix=$cache/weightcast/$(sha256sum <<<"$root" | head -c 12)/$1
    suits_conda "$prefix" ||
      die "conda cannot work under '$root' or '$cache', whose paths have spaces or punctuation;" \
        "move the checkout, or set XDG_CACHE_HOME to a plain path"
  fi
  echo "$prefix"
}

# Has the function $1 make the environment named $2 from the file $3, unless it is whole and was made
# from that text in that place, with the same further arguments. Call it with the lock held.
make_stamped() {
  local fill=$1 link=$root/$2 file=$3 prefix recipe
  prefix=$(prefix_of "$2")
  recipe=$(printf '# %s\n' "$prefix" "${@:4}" && cat "$file")
  if [[ -f $link/.made-from && $(<"$link/.made-from") == "$recipe" ]]; then
    return
  fi
  local unfinished=${state:?}/making$2
  if [[ -f $link || (-d $link && ! -f $link/.made-from && ! -f $unfinished) ]]; then
    die "$link was not made by these scripts, and is where the environment goes; move it away"
  fi
  say "making the environment $prefix from ${file#"$root/"}"
  touch "$unfinished"
  [[ -L $link ]] || rm -f "$link/.made-from" # first, in case the rest is cut short
  rm -rf "$link" "$prefix"
  mkdir -p "$(dirname "$prefix")"
  (
    unset PYTHONHOME PYTHONPATH
    "$fill" "$prefix" "$file"
  ) || die "could not make the environment; the next run starts it again"
  [[ $prefix == "$link" ]] || ln -s "$prefix" "$link"
  echo "$recipe" >"$link/.made-from"
  rm "$unfinished"
}

# With --quiet, micromamba would not even say why it failed.
fill_with_conda() {
  CONDA_ALWAYS_YES=true MAMBA_ALWAYS_YES=true install_packages --prefix "$1" --file "$2"
}

# Makes the conda environment named $1 from the file $2, if it is stale.
make_environment() { make_stamped fill_with_conda "$1" "$2"; }
