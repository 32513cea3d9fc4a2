# The lab's registries as services.brood.registries, so that no test ever asks a real one.
lib:

let
  optionNames = {
    mirrors_only = "mirrorsOnly";
    ca_file = "caFile";
    for_all_keys = "forAllKeys";
  };
  options = lib.mapAttrs' (key: lib.nameValuePair (optionNames.${key} or key));
in
lib.mapAttrs (_: options) (lib.importTOML ../harness/lab/guest/config.toml).registries
