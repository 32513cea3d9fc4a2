{ lib, ... }:

let
  inherit (lib) mkOption types;
  inherit (import ../common/options.nix lib) flag setting;
  quota = setting types.ints.u32;

  key.options = {
    sha256 = mkOption {
      type = types.strMatching "[0-9a-f]{64}" // {
        description = "64 lower-case hex digits";
      };
      description = "The hash of the key, which `brood key generate` prints beside it. It is no secret.";
    };
    admin = flag "Whether the key can do everything, to every key's sandboxes.";
    takeOver = flag "Whether the key gets what an earlier key of its name has left. A new `sha256` alone is a rotation, which does not need this option.";
    quotas = {
      sandboxes = quota "How many sandboxes the key runs at once on each host.";
      vcpus = quota "The vCPUs of the key's sandboxes together.";
      memoryMiB = quota "The memory of the key's sandboxes together.";
      storageMiB = quota "The size of the key's templates, uploads, volumes and sandboxes on each host.";
      templates = quota "How many templates the key has on each host.";
    };
  };
in
{
  options.services.brood.keys = mkOption {
    type = types.attrsOf (types.submodule key);
    default = { };
    description = ''
      API keys, which work on every host that declares them. Those from `brood key create` are left alone.
    '';
  };
}
