# shellcheck shell=bash
# The OCI images that tests use.

# The image of the template `base`, as an OCI layout in the folder oci/. It offers what the appliance's does, and
# tests/scenarios/test_base.py checks both.
need_base_image() {
  cached base-image "$(digest "$(declare -f build_base_image pack_root)")" 'the image of base, about 3 minutes' \
    build_base_image
}

build_base_image() {
  local packages=(
    python3 python3-dev python3-pip python3-venv python-is-python3 nodejs npm git gcc g++ make pkgconf
    passwd sudo mount bsdextrautils procps psmisc iproute2 netbase ca-certificates curl wget openssh-client
    gawk perl jq less file patch unzip zip xz-utils bzip2
  )
  # Debian's pip installs nothing outside a venv while it finds that marker. Packages of pip and npm go to /usr/local.
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap trixie "$1/root.tar" --variant=apt --include="${packages[*]}" \
    --dpkgopt='path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash user' \
    --customize-hook='echo "user ALL=(ALL:ALL) NOPASSWD: ALL" | install -m 440 /dev/stdin "$1/etc/sudoers.d/user"' \
    --customize-hook='chroot "$1" chown -R user: /usr/local'
  pack_root "$1"
}

# Debian with only bash, Python, pip, curl and `user`. The benchmark's figures are of this image.
need_small_image() {
  cached small-image "$(digest "$(declare -f build_small_image pack_root)")" \
    'a small Debian image with Python, about 1 minute' build_small_image
}

build_small_image() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap trixie "$1/root.tar" --variant=apt --include='python3 python3-pip curl ca-certificates passwd' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash user'
  pack_root "$1"
}

# Debian with the programs of the stage `programs`. It lacks Chromium's setuid helper, so Chromium needs namespaces.
need_programs_image() {
  cached programs-image "$(digest "$(declare -f build_programs_image pack_root)")" \
    'an image with Chromium and PostgreSQL, about 3 minutes' build_programs_image
}

build_programs_image() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap trixie "$1/root.tar" --variant=apt --include='chromium-headless-shell fonts-dejavu-core postgresql bubblewrap' \
    --customize-hook='chroot "$1" useradd --create-home user'
  pack_root "$1"
}

# pack_root FOLDER: turns FOLDER/root.tar into the OCI layout FOLDER/oci.
pack_root() {
  in_tools --chdir "$1" sh -ec 'umoci init --layout oci
    umoci new --image oci:latest
    umoci raw add-layer --image oci:latest root.tar
    umoci config --image oci:latest --config.cmd bash --config.env LANG=C.UTF-8
    umoci gc --layout oci
    chmod -R a+rX oci
    rm root.tar'
}

# The images python, redis and podman. They are an entry of their own, since they need downloads.
need_debian_images() {
  cached debian-images "$(digest "$REPO/tests/fixtures/debian.sh" "$(declare -f build_debian_images)")" \
    'images of Python, Redis and Podman, about half a minute' build_debian_images
}

build_debian_images() {
  bootstrap trixie "$1/root" --variant=extract \
    --include='base-files python3 python3-redis redis-server podman crun netavark nftables'
  in_tools tests/fixtures/debian.sh "$1" "$1/root"
  as_root rm -r --one-file-system "$1/root"
}

# All the images and programs that scenarios use.
need_test_images() {
  local debian_images
  debian_images=$(need_debian_images)
  cached test-images "$(digest "$REPO/tests/fixtures" "$(basename "$debian_images")")" "the scenarios' images" \
    build_test_images "$debian_images"
}

# build_test_images OUT DEBIAN-IMAGES
build_test_images() {
  in_tools tests/fixtures/build.sh "$1"
  in_tools tests/fixtures/ordinary.sh "$1"
  as_root cp -al "$2"/* "$1"
}
