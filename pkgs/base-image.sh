# shellcheck shell=bash
# What base-image.nix does under fakeroot, in the image's top layer and after template-image.sh.
#
# None of it rests on a variable, so it also holds under sudo, in a login shell and after `env -i`.

# add_system_files PATH
add_system_files() {
  local path=$1
  mkdir -p mnt opt run srv var/cache var/lib var/log var/mail
  ln -s /run var/run
  ln -s /proc/self/mounts etc/mtab
  sed -i 's|:/bin/sh$|:/bin/bash|' etc/passwd
  printf '%s\n' /bin/sh /bin/bash >etc/shells
  printf '%s\n' 'NAME=brood' 'ID=brood' 'PRETTY_NAME="brood sandbox, made of Nix packages"' >etc/os-release
  printf '%s\n' "ENV_PATH PATH=$path" "ENV_SUPATH PATH=$path" 'USERGROUPS_ENAB yes' >etc/login.defs
  cat >etc/profile <<'END'
# `pip install --user` and many installers put their programs there.
export PATH="$HOME/.local/bin:$PATH"
if [ -n "${PS1-}" ]; then PS1='\u@\h:\w\$ '; fi
END
}

# add_sudo PROGRAM PAM-MODULES PATH
add_sudo() {
  local program=$1 modules=$2 path=$3
  # Nothing in the store can be setuid, so this is a copy.
  rm -f usr/bin/sudo
  cp "$program" usr/bin/sudo
  chmod 4755 usr/bin/sudo

  mkdir -p etc/pam.d etc/sudoers.d
  cat >etc/sudoers <<END
Defaults secure_path="$path"
Defaults env_keep += "SSL_CERT_FILE TZDIR"
root ALL=(ALL:ALL) ALL
user ALL=(ALL:ALL) NOPASSWD: ALL
@includedir /etc/sudoers.d
END
  chmod 440 etc/sudoers

  cat >etc/pam.d/sudo <<END
auth required $modules/pam_unix.so
account required $modules/pam_permit.so
password required $modules/pam_unix.so
session required $modules/pam_permit.so
END
  # For su, useradd and the like, which must not ask root for a password.
  echo "auth sufficient $modules/pam_rootok.so" | cat - etc/pam.d/sudo >etc/pam.d/other
}

# add_loader GLIBC LDCONFIG FOLDER:FOLDER...: lets programs and wheels that were built for other systems find libraries.
add_loader() {
  local glibc=$1 ldconfig=$2 folders=$3
  mkdir -p lib64 usr/lib ".$glibc/etc"
  ln -s "$glibc/lib/ld-linux-x86-64.so.2" lib64/
  ln -s "$glibc/lib/locale" usr/lib/locale
  tr : '\n' <<<"$folders:/usr/local/lib" >etc/ld.so.conf
  "$ldconfig" -X --ignore-aux-cache -f "$PWD/etc/ld.so.conf" -C "$PWD/etc/ld.so.cache"
  # nixpkgs' glibc looks for both in its own store path, where it has none. A program's own library path still comes
  # before the cache, so Nix's programs keep the libraries that they were built with.
  ln -s /etc/ld.so.cache /etc/ld.so.conf ".$glibc/etc/"
}

# add_usr_local PYTHON PACKAGES SITE: makes the place where pip and `npm install -g` put things.
# PACKAGES has Nix's Python packages, in its folder SITE.
add_usr_local() {
  local python=$1 packages=$2 site=$3
  mkdir -p usr/local/{bin,include,lib/node_modules,sbin,share} "usr/local/$site"
  echo 'prefix=/usr/local' >etc/npmrc

  # As a virtual environment, since pip refuses to change nixpkgs' own Python. To upgrade one of Nix's packages, pip
  # then leaves that alone, and puts the new version before it.
  printf '%s\n' "home = ${python%/*}" 'include-system-site-packages = true' >usr/local/pyvenv.cfg
  local name
  for name in python python3 "${python##*/}"; do
    ln -s "$python" "usr/local/bin/$name"
  done
  # pip can hide a plain path from its isolated builds. The second line reads the packages' own .pth files.
  printf '%s\n' "$packages/$site" "import site; site.addsitedir('$packages/$site')" >"usr/local/$site/nix.pth"

  # So what `user` installs is there for root too, and on everybody's PATH. With sudo, it could write there anyway.
  chown -hR 1000:1000 usr/local
}
