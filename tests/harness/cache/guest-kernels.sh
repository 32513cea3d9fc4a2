# shellcheck shell=bash
# The guests' kernels, by the recipe in guest-kernels/.

# Unpacking is slow, so the builds and the recipe's test share one tree.
need_linux_source() {
  local version
  version=$(tool_versions linux-source-6.12)
  cached linux-source "$(digest "$version")" "the guest kernel's source tree" unpack_linux_source
}

unpack_linux_source() { in_tools tar -C "$1" --strip-components=1 -xf /usr/src/linux-source-6.12.tar.xz; }

# kernel_key PROFILE
kernel_key() {
  local profiles=$REPO/guest-kernels/profiles fragments versions
  mapfile -t fragments < <(sed -n "s|^\.|$profiles/.|p" "$profiles/$1")
  versions=$(tool_versions linux-source-6.12 gcc-14 binutils)
  digest "$REPO/guest-kernels/build.sh" "${fragments[@]}" "$versions"
}

# need_vmlinux NAME PROFILE FOLDER: prints the kernel that is built with the source tree at FOLDER.
need_vmlinux() {
  local key entry
  key=$(kernel_key "$2")
  entry=$(cached "$1" "$key" "the $2 guest kernel in $3, about 4 minutes" build_kernel "$2" "$3")
  echo "$entry/vmlinux"
}

# build_kernel OUT PROFILE FOLDER
build_kernel() {
  local source
  source=$(need_linux_source)
  in_tools --ro-bind "$source" "$3" guest-kernels/build.sh "$3" "guest-kernels/profiles/$2" "$1"
}

need_kernel() { need_vmlinux kernel minimal /tmp/linux; }

need_full_kernel() { need_vmlinux full-kernel full /tmp/linux; }

# rename_kernel KERNEL OUT: makes a second kernel without compiling one. A guest tells the two apart by the name of
# their builder, which is in /proc/version.
rename_kernel() {
  LC_ALL=C sed 's/(brood@brood)/(brood@other)/g' "$1" >"$2"
  if cmp -s "$1" "$2"; then die "$1 does not name its builder as brood@brood"; fi
}
