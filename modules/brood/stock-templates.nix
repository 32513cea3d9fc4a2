# The templates that come with brood. Their images are in the system's closure, so a host needs no network for them.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (lib) mkDefault mkIf;
  inherit (config.services.brood) base codeInterpreter;
  ours = import ../../pkgs pkgs;

  # An operator may give such a template another image. The settings that suit ours then do not apply either.
  stockTemplate =
    image: settings:
    { config, ... }:
    let
      hasOtherSource = config.packages != null || config.registry != null || config.pull != null;
    in
    {
      config = lib.mkMerge [
        { image = mkIf (!hasOtherSource) (mkDefault image); }
        (mkIf (config.image == image) settings)
      ];
    };

  baseImage = ours.base-image.override { inherit (base) extraPackages extraPythonPackages; };

  interpreterImage = ours.code-interpreter-image.override {
    extraPackages = codeInterpreter.extraPackages ++ base.extraPackages;
    extraPythonPackages =
      python: codeInterpreter.extraPythonPackages python ++ base.extraPythonPackages python;
  };

  sizes = {
    memoryMiB = mkDefault 1024;
    # Room for what pip and npm install. The disk is sparse.
    diskMiB = mkDefault 8192;
  };

  interpreterCommand = action: [
    "python3"
    "-m"
    "brood_interpreter"
    action
  ];

  interpreterSettings = sizes // {
    vcpus = mkDefault 2;
    hot = mkDefault 1;
    rehearse = mkDefault [ (interpreterCommand "rehearse") ];
    startup = {
      command = mkDefault (interpreterCommand "serve");
      ready = mkDefault (interpreterCommand "ready");
      # Far more than the imports take, and half of what the appliance's check allows for all builds.
      timeout = mkDefault "5m";
    };
  };
in
{
  services.brood.templates = {
    base = mkIf base.enable (stockTemplate baseImage sizes);
    code-interpreter-v1 = mkIf codeInterpreter.enable (
      stockTemplate interpreterImage interpreterSettings
    );
  };
}
