# shellcheck shell=bash
# The OCI images that tests use.

# The image of the template `base`, as an OCI layout in the folder oci/.
need_base_image() {
  cached base-image "$(digest "$(declare -f build_base_image)")" 'a Debian image with Python, about 1 minute' \
    build_base_image
}

build_base_image() {
  # shellcheck disable=SC2016 # mmdebstrap gives its hooks the root as $1.
  bootstrap trixie "$1/root.tar" --variant=apt --include='python3 python3-pip curl ca-certificates passwd' \
    --customize-hook='chroot "$1" useradd --create-home --shell /bin/bash user'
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
  as_root cp -al "$2"/* "$1"
}
