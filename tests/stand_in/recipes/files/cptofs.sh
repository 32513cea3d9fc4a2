# shellcheck shell=bash
# cptofs -p -P PARTITION -t ext4 -i IMAGE FOLDER/* /: fills an empty file system, by making it again from FOLDER.
set -euo pipefail

while getopts pP:t:i: option; do
  case $option in
  P) partition=$OPTARG ;;
  i) image=$OPTARG ;;
  p | t) ;;
  *) exit 2 ;;
  esac
done
folder=$(dirname "${!OPTIND}")

read -r start sectors < <(partx --noheadings --output START,SECTORS --nr "$partition" "$image")
offset=$((start * 512))
label=$(e2label "$image?offset=$offset")
# In a user namespace, the builder's files are root's.
unshare --map-root-user mkfs.ext4 -q -F -b 4096 -L "$label" -E "offset=$offset" -d "$folder" "$image" "$((sectors / 2))K"
