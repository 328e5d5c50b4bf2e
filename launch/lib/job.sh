# shellcheck shell=bash disable=SC2034
# The command line that launch/mpirun and launch/slurm share. They read the variables that it sets.

lib=$(dirname "${BASH_SOURCE[0]}")
# shellcheck source=launch/lib/script.sh
source "$lib/script.sh"

ranks_per_node=8
ranks_per_gpu=1
launcher_options=()
rank_command=()

require_count() {
  [[ $2 =~ ^[1-9][0-9]{0,5}$ ]] || die "$1 is '$2', and must be a positive whole number"
}

# Sets the variables above. Until `--`, whatever it does not know is the launcher's.
parse_job() {
  while (($# > 0)) && [[ $1 != -- ]]; do
    case $1 in
      -h | --help) show_help && exit ;;
      --no-gpu) ranks_per_gpu= ;;
      --ranks-per-node=* | --ranks-per-gpu=*) set -- "${1%%=*}" "${1#*=}" "${@:2}" && continue ;;
      --ranks-per-node) require_count "$1" "${2:-}" && ranks_per_node=$2 && shift ;;
      --ranks-per-gpu) require_count "$1" "${2:-}" && ranks_per_gpu=$2 && shift ;;
      *) launcher_options+=("$1") ;;
    esac
    shift
  done
  (($# > 1)) || die "put -- and a command at the end; see --help"
  if [[ -n $ranks_per_gpu ]]; then
    rank_command=("$lib/on-gpu" "$ranks_per_gpu" "${@:2}")
  else
    rank_command=(env CUDA_VISIBLE_DEVICES= "${@:2}")
  fi
}
