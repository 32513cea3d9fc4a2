# shellcheck shell=bash
# The lab's image of the template code-interpreter-v1: that of `base`, with the interpreter and its libraries on top.

# The lab's Python is the tools root's too. The emulator would take minutes to compile the bytecode.
interpreter_site() { echo usr/local/lib/python3.13/dist-packages; }

# Prints a layer with the libraries that the interpreter is tested with.
need_interpreter_libraries() {
  local requirements=$REPO/tests/interpreter/libraries.txt entry
  entry=$(cached interpreter-libraries "$(digest "$requirements" "$(declare -f build_interpreter_libraries make_python_layer)")" \
    "the code interpreter's libraries, about 1 minute" build_interpreter_libraries "$requirements")
  echo "$entry/layer.tar"
}

# build_interpreter_libraries OUT REQUIREMENTS
build_interpreter_libraries() {
  local site
  site=$1/root/$(interpreter_site)
  python3 -m venv "$1/venv"
  "$1/venv/bin/python" -m pip install --no-compile --target "$site" --only-binary :all: --python-version 3.13 \
    --platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 -r "$2"
  rm -r "$1/venv" "${site:?}/bin" "$site"/{pandas,matplotlib}/tests
  make_python_layer "$1"
}

# make_python_layer FOLDER: turns FOLDER/root into FOLDER/layer.tar. As in `base`, /usr/local belongs to `user`.
make_python_layer() {
  in_tools --chdir "$1" sh -ec 'python3 -m compileall -q -j 0 --invalidation-mode unchecked-hash -s root -p / root
    tar --create --file layer.tar --owner 1000 --group 1000 --mode a+rX,go-w --directory root usr/local
    rm -r root'
}

# The image is an OCI layout in the folder oci/.
need_interpreter_image() {
  local base_image libraries key
  base_image=$(need_base_image)
  libraries=$(need_interpreter_libraries)
  key=$(digest "${base_image#"$CACHE/"}" "${libraries#"$CACHE/"}" "$REPO/pkgs/brood-interpreter" \
    "$(declare -f build_interpreter_image)")
  cached interpreter-image "$key" "the code interpreter's image" build_interpreter_image "$base_image" "$libraries"
}

# build_interpreter_image OUT BASE-IMAGE LIBRARIES
build_interpreter_image() {
  local site
  site=$1/root/$(interpreter_site)
  mkdir -p "$site"
  rsync --recursive --exclude __pycache__ "$REPO/pkgs/brood-interpreter/brood_interpreter" "$site"
  make_python_layer "$1"
  # The blobs never change, so they are shared. umoci replaces the index by a rename.
  as_root cp -al "$2/oci" "$1"
  # shellcheck disable=SC2016 # The inner shell expands it.
  in_tools --chdir "$1" sh -ec 'umoci raw add-layer --image oci:latest "$1"
    umoci raw add-layer --image oci:latest layer.tar
    umoci gc --layout oci
    chmod -R a+rX oci
    rm layer.tar' - "$3"
}
