# shellcheck shell=bash
# How every launch script fails and speaks.

set -euo pipefail
shopt -s inherit_errexit

say() { echo "${0##*/}: $*" >&2; }
die() {
  say "$@"
  exit 1
}
has() { type -P "$1" >/dev/null; }

# Jobs need a secret, and tests leave the one in the home folder alone.
use_test_secret() {
  read -r WEIGHTCAST_SECRET </proc/sys/kernel/random/uuid
  export WEIGHTCAST_SECRET
}

# Prints the comment at the top of the running script.
show_help() { sed -n '2,/^$/s/^# \?//p' "$0"; }
