# The scenarios' images, by the lab's own recipe. It unpacks device nodes and owners, so it needs a root.
{
  lib,
  callPackage,
  glibc,
  linkFarm,
  pkgsStatic,
  python3,
  runCommandCC,
  skopeo,
  umoci,
  vmTools,
}:

vmTools.runInLinuxVM (
  runCommandCC "brood-test-images"
    {
      nativeBuildInputs = [
        # Without its applets, which would hide coreutils.
        (linkFarm "busybox-alone" { "bin/busybox" = lib.getExe' pkgsStatic.busybox "busybox"; })
        python3
        skopeo
        umoci
      ];
      buildInputs = [ glibc.static ];
      # One of the programs is a kernel.
      hardeningDisable = [ "all" ];
    }
    ''
      mkdir -p /tmp/images /var/tmp $out
      HOME=/tmp bash ${../fixtures}/build.sh /tmp/images
      cp -r /tmp/images/. ${callPackage ./programs.nix { }}/* $out
      cp -r ${callPackage ./ordinary.nix { }}/* $out
    ''
)
