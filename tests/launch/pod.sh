#!/bin/sh
# pod.sh HOST [FOLDER MOUNT_PATH]... -- COMMAND...
# Stands in for a container engine: runs the command on a host of cluster.sh, with those volumes.
set -eu
if [ -z "${POD_ROOT:-}" ]; then
  POD_ROOT=/run/pod-$1 exec ip netns exec "$1" unshare --uts --ipc --mount sh "$0" "$@"
fi
hostname "$1"
shift
mkdir -p "$POD_ROOT"
mount -t tmpfs none "$POD_ROOT"
for folder in /*/; do
  mkdir "$POD_ROOT$folder"
  mount --rbind "$folder" "$POD_ROOT$folder"
done
while [ "$1" != -- ]; do
  mkdir -p "$POD_ROOT$2"
  mount --bind "$1" "$POD_ROOT$2"
  shift 2
done
shift
exec chroot "$POD_ROOT" "$@"
