# Its guests can run containers.
{ pkgs, ... }:

{
  services.brood.kernel = pkgs.guest-kernel-full;
}
