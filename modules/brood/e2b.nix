# What the E2B SDKs expect of a domain: HTTPS on its usual port, at api.DOMAIN and PORT-ID.DOMAIN.
{ config, lib, ... }:

let
  inherit (config.services.brood.e2b) domain;
in
{
  services.brood = {
    api = lib.mkIf (domain != null) (
      lib.mapAttrs (_: lib.mkDefault) {
        enable = true;
        address = "[::]";
        port = 443;
        openFirewall = true;
      }
    );
    previewUrl = lib.mkIf (domain != null) (lib.mkDefault "https://${domain}");
  };
}
