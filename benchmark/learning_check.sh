#!/usr/bin/env bash
# Shows on a CPU that each script learns starpilot. Usage: learning_check.sh [FLAGS FOR EVERY RUN]
# It resumes where it stopped. Two halves run side by side, on one thread each, and the last run takes both.
set -euo pipefail
cd "$(dirname "$0")/.."
out=${OUT:-runs/learning_check}
extra=("$@")

train() {
  python "$2" --env-id starpilot --num-evals 1 --eval-episodes 400 --num-threads 1 --run-dir "$out/$1" \
    "${@:3}" "${extra[@]}"
}

# The settings behind OpenAI's published curves.
openai=(--encoder impala --width 1 --gamma 0.999 --learning-rate 5e-4 --clip-vloss)
{
  grep -qs '"total_timesteps": 655360' "$out/openai/config.json" ||
    train openai ppo_procgen_hd.py "${openai[@]}" --total-timesteps 524288
  train openai ppo_procgen_hd.py "${openai[@]}" --total-timesteps 655360
} &

small=(--resolution 32 --width 1 --num-steps 64 --total-timesteps 262144)
train impoola ppo_procgen_hd.py "${small[@]}"
train softmoe softmoe_procgen.py "${small[@]}"
train vsop vsop_3d.py --preset vsop "${small[@]}"
train vsop-3d vsop_3d.py --preset vsop-3d --num-frames 4 "${small[@]}"
wait $!
train openai-seed2 ppo_procgen_hd.py "${openai[@]}" --total-timesteps 524288 --seed 2 --num-threads 2

python benchmark/learning_summary.py "$out"
