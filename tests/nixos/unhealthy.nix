# A generation whose check needs /bin/sh in an image that has none.
{ pkgs, ... }:

{
  services.brood = {
    appliance = {
      healthTemplate = "hollow";
      healthSeconds = 10;
    };
    templates.hollow.image = pkgs.dockerTools.buildLayeredImage {
      name = "hollow";
      contents = [ pkgs.hello ];
    };
  };
}
