#!/usr/bin/env bash
# The `run` of a kit that scripts/pack-gpu-cxi has made. It uses the simulated cxi with this machine's
# NVIDIA GPU, and no simulated ROCm. With arguments, it runs that command in place of the tests.
set -euo pipefail
kit=$(cd "$(dirname "$0")" && pwd)
cxi=$kit/cxi

# libfabric opens CUDA's runtime by its bare name, which only a toolkit has.
cudart=$(find "${CUDA_HOME:-/usr/local/cuda}/" /opt /usr/local /usr/lib -name 'libcudart.so.*' -print -quit 2>/dev/null || true)
[ -n "$cudart" ] || { echo "error: found no libcudart; set CUDA_HOME" >&2 && exit 1; }
ln -sf "$cudart" "$kit/lib/libcudart.so"
export LD_LIBRARY_PATH=$kit/lib:$cxi/provider${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} PATH=$kit/bin:$PATH
# shellcheck source=tests/sim/cxi/job.sh
. "$kit/job.sh"
[ $# = 0 ] || exec "$@"

status=0
SIM_CXI_CLOSE_WAIT_MS=100 cuda-tests || status=1
report=$(slingrail selftest --memory host,gpu,vmm) || status=1
echo "$report"
for memory in gpu vmm; do
  rows=$(grep -E "^(default|cxi[0-9]) +$memory " <<<"$report" || true)
  if [ -z "$rows" ] || grep -qvE "$memory +ok +ok +direct " <<<"$rows"; then
    echo "error: $memory memory did not take the path direct on every rail" >&2
    status=1
  fi
done
exit $status
