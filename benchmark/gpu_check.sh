#!/usr/bin/env bash
# Checks the CUDA paths, in parts meant to take under ten minutes each. Usage: gpu_check.sh [PART...]
set -euo pipefail
cd "$(dirname "$0")/.."
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "error: torch sees no CUDA device")'
fast="--precision bf16 --compile"
out=${OUT:-runs/gpu_check}

speed() {
  python benchmark/train_speed.py --only "$@"
  python benchmark/train_speed.py --only "$@" --flags="$fast"
}

parts=("$@")
[ $# -gt 0 ] || parts=(test-ppo test-softmoe test-vsop speed-ppo speed-large speed-softmoe speed-vsop learning)
for part in "${parts[@]}"; do
  case $part in
    test-*) python -m pytest -n 4 -m cuda -k "${part#test-}" ;;
    speed-ppo) speed impoola-2-64 impala-1-64 ;;
    speed-large) speed impoola-3-112 ;;
    speed-softmoe) speed softmoe-3-64 ;;
    speed-vsop) speed vsop3d-1-64 ;;
    learning)
      run=(python ppo_procgen_hd.py --total-timesteps 1048576 --num-evals 1 --eval-episodes 400)
      "${run[@]}" --run-dir "$out/plain"
      "${run[@]}" --run-dir "$out/fast" $fast
      python benchmark/learning_summary.py "$out"
      ;;
    *) echo "error: there is no part called $part" >&2; exit 2 ;;
  esac
done
