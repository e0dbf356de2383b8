#!/usr/bin/env bash
# Installs this checkout on every host of a Cloud TPU slice, or runs a qwen3vl command on all of them.
#
#   scripts/launch_tpu.sh NAME ZONE install
#   scripts/launch_tpu.sh NAME ZONE evaluate --data gs://BUCKET/OCRBench.tsv --output gs://BUCKET/runs/ocrbench
#   scripts/launch_tpu.sh NAME ZONE stop
#
# The project is gcloud's default, or CLOUDSDK_CORE_PROJECT. JAX_COMPILATION_CACHE_DIR is passed on to the hosts.
set -euo pipefail

if (($# < 3)); then
  echo "Usage: $0 NAME ZONE install | stop | evaluate FLAGS..." >&2
  exit 2
fi
name=$1 zone=$2
shift 2

on_all_hosts() {
  gcloud compute tpus tpu-vm ssh "$name" --zone="$zone" --worker=all --command="$1"
}

if [[ $1 == install ]]; then
  scratch=$(mktemp -d)
  trap 'rm -r "$scratch"' EXIT
  tar -C "$(dirname "$0")/.." --exclude=__pycache__ -czf "$scratch/qwen3vl.tar.gz" \
    pyproject.toml README.md LICENSE qwen3vl_jax
  gcloud compute tpus tpu-vm scp "$scratch/qwen3vl.tar.gz" "$name:" --zone="$zone" --worker=all
  # uv brings its own Python, since an image's may be older than 3.11.
  on_all_hosts 'set -e
    source=$(mktemp -d)
    tar -C "$source" -xzf ~/qwen3vl.tar.gz
    python3 -m pip install --quiet --upgrade --target "$source/uv" uv
    "$source/uv/bin/uv" venv --quiet --allow-existing --python 3.12 ~/qwen3vl-env
    "$source/uv/bin/uv" pip install --quiet --python ~/qwen3vl-env --reinstall-package qwen3vl_jax "$source[tpu,eval]"
    rm -r "$source"'
  exit
fi

# A command outlives its SSH session, and gcloud starts it again when a connection breaks. A job therefore holds a lock.
if [[ $1 == stop ]]; then
  on_all_hosts 'flock -n ~/qwen3vl.lock true || kill "$(cat ~/qwen3vl.pid)"'
  exit
fi
command='exec 9>> ~/qwen3vl.lock
  flock -n 9 || { echo "A job is still running on this host." >&2; exit 2; }
  echo $$ > ~/qwen3vl.pid
  '
# The hosts' shells read the command again, so each word is quoted for them.
if [[ -n ${JAX_COMPILATION_CACHE_DIR:-} ]]; then
  command+="JAX_COMPILATION_CACHE_DIR=$(printf '%q' "$JAX_COMPILATION_CACHE_DIR") "
fi
on_all_hosts "${command}exec ~/qwen3vl-env/bin/qwen3vl $(printf '%q ' "$@")--coordinator auto" || {
  status=$?
  echo "The job failed, or its connection did. To end what still runs: $0 $name $zone stop" >&2
  echo "If the slice was preempted, create it again and install. Then repeat this command." >&2
  exit $status
}
