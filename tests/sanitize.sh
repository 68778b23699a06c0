#!/usr/bin/env bash
# Runs the kernel tests on the GPU under compute-sanitizer: tests/sanitize.sh [TOOLS [FILE ...]], by default all four.
# A run under pytest-xdist stalls, so the files are dealt out to processes, whose logs go to build/sanitize. One runs on
# each core, whatever OMP_NUM_THREADS says.
set -uo pipefail
cd "$(dirname "$0")/.."

export OURS=tw_ REPORTED=99  # how our kernels' names start, and the sanitizer's status when it has found something

# API errors are off because cuda-bindings, as it loads, asks the driver for functions that may be newer than it.
sanitize() { compute-sanitizer --report-api-errors no --show-backtrace device --error-exitcode "$REPORTED" "$@"; }

# racecheck reports hazards in some of cuBLAS's kernels, which PyTorch's references launch.
only_cublas_is_at_fault() {
  grep -qE '^=+ [0-9]+ passed(, [0-9]+ (skipped|deselected|warnings?))* in ' "$1" &&
    grep -q "RACECHECK SUMMARY: $(grep -c 'Race reported .* at nvjet' "$1") hazard" "$1"
}

check() {
  local tool=$1 log="build/sanitize/$1-$2.log" status verdict=clean start=$SECONDS options=(--exact-allocations)
  shift 2
  # Left out: tests that start other processes, that launch so much that the sanitizer would take hours, or whose time
  # goes to NumPy or to PyTorch's compiler.
  local skipped="demo or nobody_waited or above_2 or larger_than or report_slots or in_flight or every_pair_of_types"
  skipped+=" or ordered or large_sorts or inductor or many_lengths or opcheck or their_functions"
  # Only our kernels are instrumented, except that initcheck must see what PyTorch's write.
  local filter=(--kernel-name "kns=$OURS") most=$((1 << 26))
  case $tool in
    racecheck)
      # It takes two atomic stores to one place for a race, as it does the repeated rank that a kernel refuses.
      skipped+=" or scatter_to_atomic or must_be_a_permutation"
      skipped+=" or (many_tiles and 264)"  # it takes 100 GB of host memory
      filter+=(--kernel-name kns=nvjet)  # cuBLAS's products crash it if they are left out
      most=$((1 << 22))                  # one larger launch can hold the GPU for minutes
      ;;
    initcheck) filter=() options+=(--fill-tma-outputs) ;;
  esac
  sanitize --tool "$tool" "${filter[@]}" \
    python -m pytest -v -m gpu "${options[@]}" --most-elements "$most" -k "not ($skipped)" "$@" >"$log" 2>&1
  status=$?
  case $status in
    0 | 5) ;;  # with 5, pytest found no test for the GPU
    "$REPORTED") only_cublas_is_at_fault "$log" || verdict=FAILED ;;
    *) verdict=FAILED ;;
  esac
  echo "$verdict $log, $((SECONDS - start)) s: $(grep -E ' passed| failed|SUMMARY' "$log" | tr -d = | tr '\n' ' ')"
  [ "$verdict" = clean ]
}
export -f sanitize only_cublas_is_at_fault check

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
sanitize --tool memcheck --kernel-name "kns=$OURS" python tests/stray_read.py >build/sanitize/stray_read.log 2>&1
if ! grep -q "at ${OURS}stray_read" build/sanitize/stray_read.log; then
  echo "FAILED build/sanitize/stray_read.log: memcheck did not report a planted read out of bounds"
  exit 1
fi

for tool in ${1:-racecheck initcheck memcheck synccheck}; do
  for i in "${!shares[@]}"; do echo "$tool $i${shares[i]}"; done
done | xargs -P "$cores" -L 1 bash -c 'check "$@"' check
