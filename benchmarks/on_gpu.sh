#!/usr/bin/env bash
# The gpu tests and the GPU benchmarks, with the packages that are installed and without a network.
# With --rehearse it needs no GPU: the device tests run on the CPU, and the benchmarks at tiny sizes.
set -uo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1
python=${PYTHON:-python3} status=0

if [ "${1:-}" = --rehearse ]; then
    tests=(-k cpu -m "not gpu") workers=2 sizes=(--rehearse --rounds 2)
    peers=(--dit small --encoder tiny --batch-size 1 --rounds 2)
else
    "$python" -c "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)" || exit 2
    tests=(-m gpu) workers=$(($(nproc) < 10 ? $(nproc) : 10)) sizes=()
    peers=(--dit xl --encoder large --batch-size 32)
fi

# The other test files need packages that a GPU machine may lack.
files=$(grep -rlE --include='test_*.py' 'mark\.gpu|@devices' tests)
OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1 "$python" -m pytest -q -n $workers "${tests[@]}" $files || status=1
"$python" benchmarks/utilisation.py "${sizes[@]}" || status=1
"$python" benchmarks/motion_update.py "${sizes[@]}" || status=1
"$python" benchmarks/peer_networks.py "${peers[@]}" || status=1
echo "took $SECONDS s"
exit $status
