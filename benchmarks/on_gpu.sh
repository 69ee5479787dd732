#!/usr/bin/env bash
# The gpu tests and the GPU benchmarks, with the packages that are installed and without a network.
# With --rehearse it needs no GPU: the device tests run on the CPU, and the benchmarks at tiny sizes.
set -uo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
python=${PYTHON:-python3} status=0 table=

if [ "${1:-}" = --rehearse ]; then
    tests=(-k cpu -m "not gpu") workers=2 short=(--rehearse) sizes=(--rehearse --rounds 2)
    peers=(--dit small --encoder tiny --batch-size 1 --rounds 2)
else
    "$python" -c "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)" || exit 2
    tests=(-m gpu) workers=$(($(nproc) < 10 ? $(nproc) : 10)) short=() sizes=()
    peers=(--dit xl --encoder large --batch-size 32)
fi

part() {
    local name=$1 began=$SECONDS outcome=passed
    shift
    "$@" || outcome=FAILED status=1
    table+=$(printf '\n%-14s %-7s %4d s' "$name" $outcome $((SECONDS - began)))
}

# The other test files need packages that a GPU machine may lack.
files=$(grep -rlE --include='test_*.py' 'mark\.gpu|@devices' tests)
part tests env OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 "$python" -m pytest -q -n $workers "${tests[@]}" $files
part same_losses "$python" benchmarks/same_losses.py "${short[@]}"
part utilisation "$python" benchmarks/utilisation.py "${sizes[@]}"
part motion_update "$python" benchmarks/motion_update.py "${sizes[@]}"
part peer_networks "$python" benchmarks/peer_networks.py "${peers[@]}"
echo "$table"
exit $status
