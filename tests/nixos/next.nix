# Another release: the programs at other store paths, and another guest kernel.
{ pkgs, ... }:

let
  inherit (import ../../pkgs pkgs) brood guest-kernel-full;
in
{
  services.brood = {
    kernel = guest-kernel-full;
    # A copy restarts the same units as a new build would, and saves compiling one.
    package = pkgs.runCommand "brood-next" { meta.mainProgram = "brood"; } ''
      cp -r ${brood} $out
      chmod -R u+w $out
      substituteInPlace $out/lib/systemd/system/*.service --replace-fail ${brood} $out
    '';
  };
}
