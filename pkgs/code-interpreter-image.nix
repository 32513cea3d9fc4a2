# The image of the template `code-interpreter-v1`: that of `base`, with the interpreter and its libraries.
{
  lib,
  callPackage,
  python3,
  runCommand,

  extraPackages ? [ ],
  extraPythonPackages ? _: [ ],
}:

let
  source = lib.fileset.toSource {
    root = ./brood-interpreter;
    fileset = lib.fileset.fileFilter (file: !file.hasExt "pyc") ./brood-interpreter/brood_interpreter;
  };

  interpreter = runCommand "brood-interpreter" { } ''
    site=$out/${python3.sitePackages}
    mkdir -p $site
    cp -r --no-preserve=mode ${source}/brood_interpreter $site
    # Bytecode that goes by the source's time would be stale in an image, where all times are the same.
    ${python3.interpreter} -m compileall -q --invalidation-mode=unchecked-hash $site
  '';
in
callPackage ./base-image.nix {
  name = "brood-code-interpreter";
  inherit extraPackages;
  extraPythonPackages =
    packages:
    [
      (packages.toPythonModule interpreter)
      packages.ipython
      packages.matplotlib
      packages.matplotlib-inline
      packages.numpy
      packages.pandas
    ]
    ++ extraPythonPackages packages;
}
