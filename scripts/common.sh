# Sourced by the scripts beside it: finds or installs what a build needs, and builds.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
build_dir=${BUILD_DIR:-$root/build}

say() { echo "${0##*/}: $*" >&2; }
has_program() { command -v "$1" >/dev/null; }

# Looks where the compiler looks, and beside a program that a cluster's modules may have loaded.
has_header() {
  local header=$1 beside=${2:-}
  if [[ $beside ]] && has_program "$beside" &&
    [[ -e $(dirname "$(command -v "$beside")")/../include/$header ]]; then
    return 0
  fi
  has_program "${CXX:-c++}" && "${CXX:-c++}" -E -x c++ - <<<"#include <$header>" &>/dev/null
}

# Installs Debian or Ubuntu packages. Fails, without asking for a password in a batch job, if it may not.
install_packages() {
  local as_root=()
  has_program apt-get || return 1
  if ((EUID != 0)); then
    has_program sudo && { sudo -n true 2>/dev/null || { [[ -t 0 ]] && sudo -v; }; } || return 1
    as_root=(sudo)
  fi
  say "installing $*"
  "${as_root[@]}" apt-get update -qq >&2 &&
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq -y --no-install-recommends "$@" >/dev/null
}

# Usage: install_dependencies tools|tests
install_dependencies() {
  local needed=() useful=()
  has_program "${CXX:-c++}" || needed+=(g++)
  has_program make || needed+=(make)
  has_program cmake || needed+=(cmake)
  has_program mpicc || needed+=(libopenmpi-dev openmpi-bin)
  has_header ucp/api/ucp.h ucx_info || useful+=(libucx-dev)
  has_header infiniband/verbs.h || useful+=(libibverbs-dev ibverbs-providers)
  if [[ $1 == tests ]]; then
    has_header gtest/gtest.h || needed+=(libgtest-dev)
    has_program "${FC:-gfortran}" || useful+=(gfortran)
    has_program python3 || needed+=(python3)
  fi
  ((${#needed[@]} + ${#useful[@]} > 0)) || return 0
  install_packages "${needed[@]}" "${useful[@]}" && return 0
  if ((${#needed[@]} > 0)); then
    say "cannot install what is missing. Load the modules, or ask for the packages: ${needed[*]} ${useful[*]}"
    exit 1
  fi
  say "cannot install ${useful[*]}; building without the parts that need them"
}

# Usage: [CMAKE_OPTIONS="-D..."] build TARGET. Prints to stderr, so that a tool's output can be piped.
build() {
  local target=$1 options
  read -ra options <<<"${CMAKE_OPTIONS:-}"
  cmake -S "$root" -B "$build_dir" "${options[@]}" | sed -un 's/^-- gpuwire: /  /p' >&2
  cmake --build "$build_dir" --parallel "$(nproc)" --target "$target" |
    sed -u '/Built target\|Entering dir\|Leaving dir/d' >&2
}

# Lets Open MPI start in a container, and on a machine with fewer cores than ranks.
allow_mpirun() {
  export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  export OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
}
