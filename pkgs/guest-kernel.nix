{
  stdenv,
  linux_6_12,
  bc,
  bison,
  elfutils,
  flex,
  perl,
  profile,
}:

stdenv.mkDerivation {
  pname = "brood-guest-kernel-${profile}";
  inherit (linux_6_12) src version;

  nativeBuildInputs = [
    bc
    bison
    elfutils
    flex
    perl
  ];

  # The kernel picks its own compiler flags, and the recipe strips the result.
  hardeningDisable = [ "all" ];
  dontConfigure = true;
  dontInstall = true;
  dontFixup = true;

  postPatch = "patchShebangs scripts";

  buildPhase = ''
    runHook preBuild
    bash ${../guest-kernels}/build.sh . ${../guest-kernels}/profiles/${profile} $out
    runHook postBuild
  '';

  meta = {
    description = "The ${profile} guest kernel of brood";
    platforms = [ "x86_64-linux" ];
  };
}
