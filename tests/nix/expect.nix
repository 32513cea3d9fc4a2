# Fails with the names of the expectations that are false.
lib: expectations:

let
  failed = lib.attrNames (lib.filterAttrs (_: holds: !holds) expectations);
in
assert lib.assertMsg (failed == [ ]) "untrue: ${lib.concatStringsSep "; " failed}";
"${toString (lib.length (lib.attrNames expectations))} passed, 0 failed\n"
