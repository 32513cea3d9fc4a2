# shellcheck shell=bash
# finish-image.sh IMAGE SETTINGS: adds the settings file to a raw image, and makes sure that machines flashed from that
# share no identity or secret.

offset() { echo $(($(partx --noheadings --output START --nr "$2" "$1") * 512)); }
boot="$1@@$(offset "$1" 1)"
root="$1?offset=$(offset "$1" 2)"
export MTOOLS_SKIP_CHECK=1

# bootctl leaves a seed as it installs. Each host writes its own when it boots.
if [[ $(mdir -a -b -i "$boot" ::/loader) == *random-seed* ]]; then
  mdel -i "$boot" ::/loader/random-seed
fi

# Through a pipe, since a copy of a file in the store would be read-only too.
mcopy -i "$boot" - ::/brood-settings.txt <"$2"

# debugfs succeeds whatever happens, and describes a file only if it is there.
exists() { [[ $(debugfs -R "stat $1" "$root" 2>/dev/null) == *Inode:* ]]; }

if ! exists /nix/var/nix/db/db.sqlite; then
  echo "cannot find the Nix database in the second partition of $1" >&2
  exit 1
fi
for file in /etc/machine-id /etc/ssh/ssh_host_{ed25519,rsa}_key /var/lib/systemd/{random-seed,credential.secret}; do
  if exists "$file"; then
    echo "$1 has $file, which all its hosts would share: make it at boot, not during activation" >&2
    exit 1
  fi
done
