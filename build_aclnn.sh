#!/usr/bin/env bash
# Builds the operators and their launcher for an NPU. docs/source/npu-build.md is the manual.
set -euo pipefail

readonly USAGE="usage: build_aclnn.sh [--prefix FOLDER] [a3] [a5]
  --prefix  the Python package to install into; by default vllm_ascend_k3 in this checkout
  a3, a5    the chips; by default VLLM_ASCEND_K3_SOC, or else SOC_VERSION, or else both
PYTHON names the interpreter that has torch_npu; by default python3.
MAX_JOBS limits the compilers that run at once; by default there is one for each core."
# The exit status for a machine that is not meant to have the operators. setup.py goes on after it.
readonly NOT_APPLICABLE=3

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
build=$root/build/npu
prefix=$root/vllm_ascend_k3
python=${PYTHON:-python3}
chips=()
caveat=

stop() {
  echo "build_aclnn.sh: $2" >&2
  exit "$1"
}

add_chip() {
  local chip
  case ${1,,} in
    a3 | ascend910_93*) chip=a3 ;;
    a5 | ascend950*) chip=a5 ;;
    *) return 1 ;;
  esac
  [[ " ${chips[*]} " == *" $chip "* ]] || chips+=("$chip")
}

read_arguments() {
  while (($#)); do
    case $1 in
      -h | --help) echo "$USAGE" && exit ;;
      --prefix)
        [[ -d ${2:-} ]] || stop 2 "--prefix: got '${2:-}', expected a folder"
        prefix=$(realpath -- "$2")
        shift
        ;;
      *) add_chip "$1" || stop 2 "unknown argument '$1'"$'\n'"$USAGE" ;;
    esac
    shift
  done
  # nproc obeys OMP_NUM_THREADS, which vllm-ascend's images set to 1.
  jobs=${MAX_JOBS:-$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)}
  [[ $jobs =~ ^[1-9][0-9]{0,3}$ ]] || stop 2 "MAX_JOBS: got '$jobs', expected a number from 1 to 9999"
  ((${#chips[@]} == 0)) || return 0
  local chip=${VLLM_ASCEND_K3_SOC:-${SOC_VERSION:-}}
  if [[ -z $chip ]]; then
    chips=(a3 a5)
  else
    add_chip "$chip" || stop $NOT_APPLICABLE "the operators are for A3 and A5, and the environment names '$chip'"
  fi
}

load_cann() {
  local home=${ASCEND_HOME_PATH:-/usr/local/Ascend/cann} version
  [[ -f $home/compiler/version.info ]] || stop $NOT_APPLICABLE \
    "no CANN toolkit in $home. Install CANN 9 and source its set_env.sh. The CPU twin needs neither."
  version=$(sed -n 's/^Version=//p' "$home/compiler/version.info")
  [[ $version =~ ^([0-9]+)\. ]] && ((BASH_REMATCH[1] >= 9)) ||
    stop $NOT_APPLICABLE "$home holds CANN '$version', and the operators need CANN 9"
  export ASCEND_HOME_PATH=$home
  # Even if the caller did so: pip replaces PYTHONPATH, on which CANN's kernel compiler lies.
  if [[ -f $home/set_env.sh ]]; then
    set +eu
    source "$home/set_env.sh"
    set -eu
  fi
  # CANN's runtime needs the driver's library even to load. This folder has a stub, for a machine without one.
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$home/$(uname -m)-linux/devlib
}

check_tools() {
  # CANN's build scripts put these paths into commands unquoted.
  local path tool
  for path in "$root" "$ASCEND_HOME_PATH"; do
    [[ $path =~ ^[[:alnum:]/._+-]+$ ]] || stop 1 "CANN cannot build with '$path': use only letters, digits and ._+-"
  done
  for tool in cmake make "$python"; do
    command -v "$tool" >/dev/null || stop 1 "$tool is not installed"
  done
  # CANN's scripts call python3, which must be this one.
  python=$("$python" -c 'import sys; print(sys.executable)')
  cmake=$(command -v cmake)
  PATH=$(dirname "$python"):$PATH
}

build_operators() {
  "$python" "$root/cmake/npu_operators/build.py" --folder "$build" --staged "$build/staged" --cmake "$cmake" \
    --jobs "$jobs" "${chips[@]}"
}

# Prints nothing if the module is absent. Importing torch_npu would need a driver.
folder_of() {
  "$python" -c 'import importlib.util as u, sys
if spec := u.find_spec(sys.argv[1]): print(spec.submodule_search_locations[0])' "$1"
}

build_launcher() {
  local torch torch_npu
  torch=$(folder_of torch)
  torch_npu=$(folder_of torch_npu)
  if [[ -z $torch || -z $torch_npu ]]; then
    caveat="WARNING: $python has no torch_npu, so Python cannot call these operators yet."
    return
  fi
  "$cmake" -S "$root/cmake/npu_launcher" -B "$build/launcher" -G "Unix Makefiles" -DCMAKE_BUILD_TYPE=Release \
    -DTORCH_DIR="$torch" -DTORCH_NPU_DIR="$torch_npu" \
    -DPYTHON_INCLUDE_DIR="$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')"
  "$cmake" --build "$build/launcher" -j "$jobs"
  "$cmake" --install "$build/launcher" --prefix "$build/staged"
  "$python" -c 'import importlib.metadata as m; print(m.version("torch_npu"))' >"$build/staged/torch_npu.version"
}

# The old installation stays until the new one is whole and beside it.
install_staged() {
  rm -rf "$prefix/_npu.new"
  mv "$build/staged" "$prefix/_npu.new"
  # A package from CANN's own installer has a read-only folder.
  [[ ! -d $prefix/_npu ]] || chmod -R u+w "$prefix/_npu"
  rm -rf "$prefix/_npu"
  mv "$prefix/_npu.new" "$prefix/_npu"
  echo "Installed $prefix/_npu"
  [[ -z $caveat ]] || echo "$caveat" >>"$build/summary.txt"
  cat "$build/summary.txt"
}

read_arguments "$@"
load_cann
check_tools
# CANN's rules miss a changed kernel header, so every build starts afresh.
rm -rf "$build"
mkdir -p "$build/staged"
# No operator is of use without the launcher, so it fails first.
build_launcher
build_operators
install_staged
