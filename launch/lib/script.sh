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

# Prints the comment at the top of the running script.
show_help() { sed -n '2,/^$/s/^# \?//p' "$0"; }
