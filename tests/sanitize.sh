#!/usr/bin/env bash
# Runs the kernel tests on the GPU under compute-sanitizer: tests/sanitize.sh [TOOLS [FILE ...]], by default all four.
# Each file gets a process of its own, because a run under pytest-xdist stalls. One runs on each core, whatever
# OMP_NUM_THREADS says.
set -uo pipefail
cd "$(dirname "$0")/.."

check() {
  local log status start=$SECONDS options=(--exact-allocations)
  [ "$1" != initcheck ] || options+=(--fill-tma-outputs)
  # Left out: tests that start other processes, or that launch so much that the sanitizer would take hours.
  local skipped="demo or nobody_waited or above_2 or larger_than or report_slots or in_flight or every_pair or cub or ordered"
  # racecheck takes two atomic stores to one place for a race, as it does the repeated rank that a kernel refuses.
  [ "$1" != racecheck ] || skipped+=" or scatter_to_atomic or must_be_a_permutation"
  # initcheck sees no store by TMA, and an output that PyTorch allocates is not zeroed first.
  [ "$1" != initcheck ] || skipped+=" or differentiates_through"
  # API errors are off because cuda-bindings, as it loads, asks the driver for functions that may be newer than it.
  log=$(compute-sanitizer --tool "$1" --report-api-errors no --error-exitcode 1 \
    python -m pytest -q -m gpu "${options[@]}" -k "not ($skipped)" "$2" 2>&1)
  status=$?
  echo "$1 $2, $((SECONDS - start)) s: $(grep -E ' passed| failed|SUMMARY' <<<"$log" | tr '\n' ' ')"
  [ "$status" != 5 ] || status=0  # pytest found no test for the GPU in this file
  [ "$status" = 0 ] || { head -n 40 <<<"$log"; return 1; }
}
export -f check

files=("${@:2}")
[ "${#files[@]}" != 0 ] || files=(
  tests/{ops,backend,tensor_ops,dtypes,generated,gradients}/test_*.py tests/test_{examples,thread_examples,limits}.py
  tests/language/test_{arrays,atomics,coop,groups,numbers,sorting,subscripts,tables,tiles,views}.py tests/frontend/test_python.py
  tests/safety/test_{bounds,races,divergence}.py tests/runtime/test_graphs.py tests/launch/test_{splits,rows}.py
)
for file in "${files[@]}"; do
  for tool in ${1:-racecheck initcheck memcheck synccheck}; do echo "$tool $file"; done
done | xargs -P "$(env -u OMP_NUM_THREADS nproc)" -L 1 bash -c 'check "$0" "$1"'
