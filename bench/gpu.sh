#!/usr/bin/env bash
# The GPU's tests and benchmarks. Each stage ends within 8 minutes, and so does the default run.
# Needs no installation of anygrad.
#
#   bench/gpu.sh [OUTPUT_DIRECTORY [options of bench/run.py]]
#
# OUTPUT_DIRECTORY (default: gpu-results) gets a file for each stage, and summary.txt. A stage that
# fails or times out keeps its output, and the others still run.
#
#   STAGES        Stages to run: by default "graph replay benchmark". The others are memcheck and
#                 racecheck, which run concurrently with the tests; architectures, the benchmark
#                 of the full-size models; and profile, cold and routes.
#   TESTS         The tests of graph and replay. For all: TESTS=tests TEST_SECONDS=1800.
#   WORKLOADS     Workloads of benchmark, profile, cold and routes: by default the small ones.
#   ARCHITECTURES Workloads of architectures: by default all the full-size ones.
#   TEST_SECONDS, LIBRARY_SECONDS, PROFILE_SECONDS, COLD_SECONDS, ROUTES_SECONDS
#                 Timeouts: of the four test stages, which run concurrently; of each of the three
#                 libraries' benchmarks; and of the last three stages.
set -uo pipefail

mkdir -p "${1:-gpu-results}" && results=$(cd "${1:-gpu-results}" && pwd) || exit
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
backend=${BACKEND:-cupy} # With numpy, this script itself can be tested without a GPU.
stages=${STAGES:-graph replay benchmark}
export PYTHONPATH="$PWD:$PWD/backends${PYTHONPATH:+:$PYTHONPATH}"
export ANYGRAD_CUDA_GRAPH=1 ANYGRAD_CUDA_EXPERIMENTAL=1 ANYGRAD_TEST_BACKENDS=$backend

"$python" -c "import anygrad; anygrad.set_backend('$backend')" || exit
list_workloads() {
    "$python" -c "from bench.workloads import WORKLOADS
print(*(name for name, workload in WORKLOADS.items()
        if workload.runs_on_cpu is $1 and not name.endswith('-cpu')))"
}
read -ra workloads <<<"${WORKLOADS:-$(list_workloads True)}"
read -ra architectures <<<"${ARCHITECTURES:-$(list_workloads False)}"
: >"$results/summary.txt"

log_status() { echo "$1: $2" | tee -a "$results/summary.txt"; }
is_stage_enabled() { [[ " $stages " == *" $1 "* ]]; }

# run_stage NAME SECONDS COMMAND...
run_stage() {
    is_stage_enabled "$1" || return 0
    local start=$SECONDS status
    timeout --signal INT --kill-after 5 "$2" "${@:3}" >"$results/$1.txt" 2>&1
    case $? in
    0) status=passed ;;
    124 | 137) status="FAILED to finish" ;;
    *) status=FAILED ;;
    esac
    log_status "$1" "$status in $((SECONDS - start)) s"
}

# Kernel compilation dominates the test time, and parallelizes across processes.
pytest=("$python" -m pytest -q --tb short -p no:cacheprovider)
worker_count=$((($(nproc) + 2) / 3)) workers=()
if "$python" -c 'import xdist' 2>/dev/null; then workers=(--numprocesses "$worker_count"); fi
read -ra tests <<<"${TESTS:-tests/gpu tests/test_generated_kernels.py tests/compiler tests/backend \
    tests/ops/test_op_errors.py tests/core/test_sparse_input.py tests/training/test_fit_loop.py}"
sanitized=(tests/gpu/test_{launch_plans,tiles}.py tests/test_generated_kernels.py)
seconds=${TEST_SECONDS:-120}

run_stage graph "$seconds" "${pytest[@]}" "${workers[@]}" "${tests[@]}" &
run_stage replay "$seconds" env ANYGRAD_CUDA_GRAPH=0 "${pytest[@]}" "${workers[@]}" "${tests[@]}" &
for tool in memcheck racecheck; do
    if sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer); then
        # Libraries probe the driver with calls that fail, so those are not reported.
        run_stage $tool "$seconds" "$sanitizer" --tool $tool --error-exitcode 1 \
            --report-api-errors no --kernel-name 'regex=^kernel[0-9]+$' \
            "${pytest[@]}" "${sanitized[@]}" &
    elif is_stage_enabled $tool; then
        log_status $tool "skipped, since there is no compute-sanitizer"
    fi
done
precompiled=()
if is_stage_enabled benchmark; then precompiled+=("${workloads[@]}"); fi
if is_stage_enabled architectures; then precompiled+=("${architectures[@]}"); fi
if ((${#precompiled[@]})); then
    # Run sequentially, torch.compile's workloads would take minutes to compile. This fills its
    # disk cache meanwhile, slowest first. The benchmark compiles the remainder.
    printf '%s\n' "${precompiled[@]}" | tac | timeout "$seconds" xargs -n 1 -P "$worker_count" \
        "$python" bench/run.py --backend "$backend" --libraries torch --seconds 0 --workloads \
        >"$results/precompile.txt" 2>&1 &
fi
wait

# Timed stages run sequentially, on an otherwise idle GPU.
# run_benchmark STAGE SECONDS_PER_LIBRARY OPTIONS...
run_benchmark() {
    run_stage "$1" $((3 * $2 + 10)) "$python" bench/run.py --backend "$backend" --timeout "$2" \
        --output "$results/$1.md" "${@:3}"
}
run_benchmark benchmark "${LIBRARY_SECONDS:-110}" --workloads "${workloads[@]}" "${@:2}"
run_benchmark architectures "${LIBRARY_SECONDS:-155}" --workloads "${architectures[@]}" "${@:2}"
kernels=("$python" -m bench.kernels --backend "$backend" "${workloads[@]}")
run_stage profile "${PROFILE_SECONDS:-45}" "${kernels[@]}"
run_stage cold "${COLD_SECONDS:-75}" "${kernels[@]}" --cold
run_stage routes "${ROUTES_SECONDS:-180}" "${kernels[@]}" --routes

! grep -q FAILED "$results/summary.txt"
