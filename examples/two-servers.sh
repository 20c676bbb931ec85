#!/bin/sh
# One job on two servers, with no ssh between them. Run the same line on both:
#
#   DDLAUNCH_SECRET=... examples/two-servers.sh gpu1 train.py --lr 1e-4
#
# gpu1 is either server's name or address. IMAGE is built by the Dockerfile, on a base that has
# what the program needs. With ssh to both, one command does all this:
#
#   ddlaunch -w gpu1,gpu2 --image IMAGE train.py --lr 1e-4
set -eu
first=$1
shift
cache=${HF_HOME:-$HOME/.cache/huggingface}
mkdir -p "$cache"

devices=
[ ! -d /dev/infiniband ] || devices='--device /dev/infiniband --ulimit memlock=-1'
# Or a `systemctl daemon-reload` could take the GPUs from the running container.
for file in /dev/nvidia[0-9]* /dev/nvidiactl /dev/nvidia-uvm; do
  [ ! -e "$file" ] || devices="$devices --device $file"
done

# shellcheck disable=SC2086
exec docker run --rm --gpus all --network host --shm-size 16g $devices --stop-timeout 40 \
  --user "$(id -u):$(id -g)" --env USER --env HOME=/tmp --volume "$PWD:/work" \
  --volume "$cache:/hf" --env HF_HOME=/hf --env DDLAUNCH_SECRET \
  "${IMAGE:-ddlaunch}" --nnodes 2 --nproc-per-node gpu --rdzv-endpoint "$first:29400" "$@"
