# shellcheck shell=bash
# Where the scripts keep things. Sourced by the other scripts, and by you to use what they built.
#
# The Python environment, models and the installed build live under DD_WORK: outside the home and
# /tmp, which the test hosts replace with their own.

DD_SOURCE=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DD_WORK=${DD_WORK:-/var/tmp/ddlaunch-$(id -u)}
DD_PREFIX=$DD_WORK/prefix-$(printf %s "$DD_SOURCE" | cksum | cut -d' ' -f1)
export DD_SOURCE DD_WORK DD_PREFIX
export DD_MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
export HF_HOME=$DD_WORK/hf
export PATH=$DD_PREFIX/bin:$DD_WORK/venv/bin:$PATH

# We run programs from there, so it must be ours.
[[ -e $DD_WORK ]] || mkdir -m 755 "$DD_WORK"
if [[ -L $DD_WORK || ! -O $DD_WORK ]]; then
  echo "$DD_WORK belongs to someone else: set DD_WORK to another folder" >&2
  return 1
fi
