{ lib, ... }:

let
  inherit (lib) mkOption types;

  enable =
    description:
    mkOption {
      type = types.bool;
      default = false;
      defaultText = lib.literalMD "`true` on the appliance, and otherwise `false`";
      inherit description;
    };

  extraPackages =
    description:
    mkOption {
      type = types.listOf types.package;
      default = [ ];
      example = lib.literalExpression "[ pkgs.ripgrep ]";
      inherit description;
    };

  extraPythonPackages =
    description:
    mkOption {
      type = types.functionTo (types.listOf types.package);
      default = _: [ ];
      defaultText = lib.literalExpression "_: [ ]";
      example = lib.literalExpression "python: [ python.requests ]";
      inherit description;
    };
in
{
  options.services.brood = {
    base = {
      enable = enable ''
        Whether to declare the template `base`, with Python, Node.js, git, a compiler, sudo and the usual tools.
        `templates.base` changes its sizes and its pool.
      '';
      extraPackages = extraPackages ''
        Further packages for `base` and the code interpreter. Their programs go on `PATH`, and the loader finds
        their libraries.
      '';
      extraPythonPackages = extraPythonPackages "Further Python packages for `base` and the code interpreter.";
    };

    codeInterpreter = {
      enable = enable ''
        Whether to declare the template `code-interpreter-v1`, which runs cells of code. It has all that `base` has,
        and IPython, numpy, pandas and matplotlib. `templates.code-interpreter-v1` changes its sizes and its pool.
      '';
      extraPackages = extraPackages "Further packages for the code interpreter alone.";
      extraPythonPackages = extraPythonPackages "Further Python packages for the code interpreter alone.";
    };
  };
}
