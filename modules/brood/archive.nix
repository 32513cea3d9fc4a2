# The docker archive of a template, whichever way it is declared.
pkgs: name: template:

let
  inherit (pkgs) lib;
  reference = lib.splitString "@" template.registry.reference;
in
if template.registry != null then
  pkgs.dockerTools.pullImage {
    # A tag before the digest says nothing more, and skopeo refuses to have both.
    imageName = lib.head (builtins.split ":[^/:]+$" (lib.head reference));
    imageDigest = lib.last reference;
    inherit (template.registry) hash;
    # Nix would take a stale hash for a new digest, were the store path's name the same.
    name = lib.strings.sanitizeDerivationName "brood-image-${lib.last reference}.tar";
  }
else if template.packages != null then
  pkgs.callPackage ../../pkgs/template-image.nix { inherit (template) packages; }
# streamLayeredImage gives a program that writes the archive. buildLayeredImage has run that `stream`
# already, yet inherits its `isExe`.
else if template.image.isExe or false && !template.image ? stream then
  pkgs.runCommand "brood-image-${name}.tar.gz" { } "${template.image} | gzip --no-name >$out"
else
  # With no source at all, an assertion says so.
  lib.defaultTo "" template.image
