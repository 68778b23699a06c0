#!/usr/bin/env bash
# Runs the kernel tests on the GPU under compute-sanitizer: tests/sanitize.sh [TOOLS [FILE ...]], by default all four.
# A run under pytest-xdist stalls, so the files are dealt out to processes, whose logs go to build/sanitize. One runs on
# each core, whatever OMP_NUM_THREADS says.
set -uo pipefail
cd "$(dirname "$0")/.."

export KERNEL_PREFIX=tw_ FOUND_ERRORS=99

# API errors are off because cuda-bindings, as it loads, asks the driver for functions that may be newer than it.
sanitize() { compute-sanitizer --report-api-errors no --show-backtrace device --error-exitcode "$FOUND_ERRORS" "$@"; }

# racecheck reports hazards in some of cuBLAS's kernels, which PyTorch's references launch.
passed_but_for_cublas_races() {
  local races
  races=$(grep -c 'Race reported .* at nvjet' "$1") &&
    grep -qE "RACECHECK SUMMARY: $races hazards? displayed \($races errors?, 0 warnings\)" "$1" &&
    grep -qE '^=+ [0-9]+ passed(, [0-9]+ (skipped|deselected|warnings?))* in ' "$1" &&
    ! grep -qE 'Target application returned an error|KeyboardInterrupt' "$1"
}

check() {
  local tool=$1 log="build/sanitize/$1-$2.log" status verdict=clean start=$SECONDS options=(--exact-allocations)
  shift 2
  # Left out: tests that start other processes, that launch so much that the sanitizer would take hours, or whose time
  # goes to NumPy or to PyTorch's compiler.
  local skipped="demo or nobody_waited or above_2 or larger_than or report_slots or in_flight or every_pair_of_types"
  skipped+=" or ordered or large_sorts or inductor or many_lengths or opcheck"
  # Only our kernels are instrumented, unless a tool needs more.
  local filter=(--kernel-name "kns=$KERNEL_PREFIX") most=$((1 << 26))
  case $tool in
    racecheck)
      # It takes two atomic stores to one place for a race, as it does the repeated rank that a kernel refuses.
      skipped+=" or scatter_to_atomic or must_be_a_permutation"
      skipped+=" or (many_tiles and 264)"  # racecheck needs 100 GB of host memory for this case of test_moe.py
      filter+=(--kernel-name kns=nvjet)  # cuBLAS's products crash it if they are left out
      most=$((1 << 22))                  # one larger launch can hold the GPU for minutes
      ;;
    initcheck)
      filter=() options+=(--fill-tma-outputs)  # it must see what PyTorch's kernels write, and cannot see TMA
      skipped+=" or their_functions"           # the option does not reach this test's child process
      ;;
  esac
  sanitize --tool "$tool" "${filter[@]}" \
    python -m pytest -v -m gpu "${options[@]}" --most-elements "$most" -k "not ($skipped)" "$@" >"$log" 2>&1
  status=$?
  case $status in
    0 | 5) grep -q ' passed' "$log" || verdict=empty ;;  # with 5, pytest found no test for the GPU
    "$FOUND_ERRORS") passed_but_for_cublas_races "$log" && verdict="clean but for cuBLAS" || verdict=FAILED ;;
    *) verdict=FAILED ;;
  esac
  ! grep -q " at $KERNEL_PREFIX" "$log" || verdict=FAILED
  echo "$verdict $log, $((SECONDS - start)) s: $(grep -E ' passed| failed|SUMMARY' "$log" | tr -d = | tr '\n' ' ')"
  [ "$verdict" != FAILED ]
}
export -f sanitize passed_but_for_cublas_races check

files=("${@:2}")
[ "${#files[@]}" != 0 ] || files=(
  tests/{ops,backend,tensor_ops,dtypes,generated,gradients,language,frontend,safety,launch,array_api}/test_*.py
  tests/test_{examples,thread_examples,limits}.py tests/runtime/test_graphs.py tests/tensors/test_{tensor,numpy_habits}.py
)
cores=$(env -u OMP_NUM_THREADS nproc) shares=()
for i in "${!files[@]}"; do shares[i % (2 * cores)]+=" ${files[i]}"; done

mkdir -p build/sanitize
export TILEWRIGHT_CACHE=${TILEWRIGHT_CACHE:-$PWD/build/sanitize/cache}  # so that only the first tool waits for NVRTC

# If the filter matched none of our kernels, every log would be clean.
sanitize --tool memcheck --kernel-name "kns=$KERNEL_PREFIX" python tests/stray_read.py >build/sanitize/stray_read.log 2>&1
if ! grep -q "at ${KERNEL_PREFIX}stray_read" build/sanitize/stray_read.log; then
  echo "FAILED build/sanitize/stray_read.log: memcheck did not report a planted read out of bounds"
  exit 1
fi

for tool in ${1:-racecheck initcheck memcheck synccheck}; do
  for i in "${!shares[@]}"; do echo "$tool $i${shares[i]}"; done
done | xargs -P "$cores" -L 1 bash -c 'check "$@"' check | tee build/sanitize/verdicts &&
  grep -q ^clean build/sanitize/verdicts  # or no test ran
