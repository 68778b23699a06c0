#!/usr/bin/env bash
# Runs the kernel tests on the GPU under compute-sanitizer: tests/sanitize.sh [TOOLS [FILE ...]], by default all four.
# A run under pytest-xdist stalls, so the files are dealt out to processes, whose logs go to build/sanitize. One runs on
# each core, whatever OMP_NUM_THREADS says.
set -uo pipefail
cd "$(dirname "$0")/.."

check() {
  local tool=$1 log="build/sanitize/$1-$2.log" status verdict=clean start=$SECONDS options=(--exact-allocations)
  shift 2
  # Left out: tests that start other processes, that launch so much that the sanitizer would take hours, or whose time
  # goes to NumPy or to PyTorch's compiler.
  local skipped="demo or nobody_waited or above_2 or larger_than or report_slots or in_flight or every_pair_of_types"
  skipped+=" or ordered or large_sorts or inductor or many_lengths or opcheck"
  # Only our kernels are instrumented, except that initcheck must see what PyTorch's write.
  local filter=(--kernel-name kns=tw_) most=$((1 << 26))
  case $tool in
    racecheck)
      # It takes two atomic stores to one place for a race, as it does the repeated rank that a kernel refuses.
      skipped+=" or scatter_to_atomic or must_be_a_permutation"
      filter+=(--kernel-name kns=nvjet)  # cuBLAS's products seem to crash it if they are left out
      most=$((1 << 22))                  # one larger launch can hold the GPU for minutes
      ;;
    initcheck) filter=() options+=(--fill-tma-outputs) ;;
  esac
  # API errors are off because cuda-bindings, as it loads, asks the driver for functions that may be newer than it.
  compute-sanitizer --tool "$tool" "${filter[@]}" --report-api-errors no --show-backtrace device --error-exitcode 1 \
    python -m pytest -v -m gpu "${options[@]}" --most-elements "$most" -k "not ($skipped)" "$@" >"$log" 2>&1
  status=$?
  [ "$status" = 0 ] || [ "$status" = 5 ] || verdict=FAILED  # with 5, pytest found no test for the GPU
  echo "$verdict $log, $((SECONDS - start)) s: $(grep -E ' passed| failed|SUMMARY' "$log" | tr -d = | tr '\n' ' ')"
  [ "$verdict" = clean ]
}
export -f check

files=("${@:2}")
[ "${#files[@]}" != 0 ] || files=(
  tests/{ops,backend,tensor_ops,dtypes,generated,gradients}/test_*.py tests/test_{examples,thread_examples,limits}.py
  tests/language/test_{arrays,atomics,coop,groups,numbers,sorting,subscripts,tables,tiles,views}.py tests/frontend/test_python.py
  tests/safety/test_{bounds,races,divergence}.py tests/runtime/test_graphs.py tests/launch/test_{splits,rows}.py
)
cores=$(env -u OMP_NUM_THREADS nproc) shares=()
for i in "${!files[@]}"; do shares[i % (2 * cores)]+=" ${files[i]}"; done

mkdir -p build/sanitize
export TILEWRIGHT_CACHE=${TILEWRIGHT_CACHE:-$PWD/build/sanitize/cache}  # so that only the first tool waits for NVRTC
for tool in ${1:-racecheck initcheck memcheck synccheck}; do
  for i in "${!shares[@]}"; do echo "$tool $i${shares[i]}"; done
done | xargs -P "$cores" -L 1 bash -c 'check "$@"' check
