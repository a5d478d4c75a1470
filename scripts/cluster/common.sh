# Sourced by the check-* scripts. Each works in a scratch folder, which is kept only if the check fails.
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
python=${PYTHON:-$checkout/.venv/bin/python}
graphher=("$python" -m graphher_cli)

pass() { echo "ok: $*"; }
fail() {
  echo "FAILED: $*" >&2
  exit 1
}

require() {
  for program in "$@"; do
    command -v "$program" >/dev/null || fail "$program is not installed. docs/experiments.md lists what each check needs."
  done
}

[[ $(id -u) == 0 ]] || fail "this check makes namespaces, so run it as root."
scratch=$(mktemp --directory --tmpdir graphher.XXXXXX)
chmod 755 "$scratch" # munge insists

# at_exit COMMAND: runs it when the script ends, the latest first.
clean_ups=()
at_exit() { clean_ups=("$1" "${clean_ups[@]}"); }
stop_background_jobs() { jobs -pr | xargs --no-run-if-empty kill; }
clean_up() {
  local status=$?
  for command in "${clean_ups[@]}"; do eval "$command" 2>/dev/null || true; done
  if ((status)); then echo "The files are in $scratch" >&2; else rm -rf "$scratch"; fi
}
trap clean_up EXIT
trap 'exit 130' INT TERM

# within SECONDS COMMAND...: waits until the command succeeds.
within() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || fail "timed out waiting for: $*"
    sleep 0.2
  done
}

run_info() { python3 -c "import json, sys; print(json.load(open(sys.argv[1]))$2)" "$1/run.json"; }
has_trained() { [[ -f $1/episodes.csv && $(wc -l <"$1/episodes.csv") -gt 1 ]]; }

# Sets `inside` to a prefix that runs a command in a new network namespace with nothing but loopback.
private_network() {
  require ip nsenter
  local name=graphher-$$
  ip netns add "$name"
  at_exit "ip netns delete $name"
  ip -n "$name" link set lo up
  ip -n "$name" address add 127.0.0.2/8 dev lo # getaddrinfo wants an address besides 127.0.0.1
  inside=(nsenter "--net=/run/netns/$name")    # unlike `ip netns exec`, it leaves slurmd its cgroups
}

# The sweep that the checks run: long enough to be interrupted, and it learns, so a lost update would show.
seeds=(0 1 2)
job=(env=bit_flip buffer=her env.kwargs.n_bits=8 "total_steps=${STEPS:-10000}" eval.episodes=5)

# same_as_local_runs SWEEP
same_as_local_runs() {
  for seed in "${seeds[@]}"; do
    "${graphher[@]}" train "${job[@]}" "seed=$seed" "run_dir=$scratch/local/$seed" 2>/dev/null
    cmp "$1/$seed/episodes.csv" "$scratch/local/$seed/episodes.csv" || fail "seed $seed differs from its local run"
    pass "seed $seed has the same $(($(wc -l <"$1/$seed/episodes.csv") - 1)) episodes as its local run"
  done
}
