# Its guests can run containers and FUSE.
{ pkgs, ... }:

{
  services.brood.kernel = pkgs.guest-kernel-full;
}
