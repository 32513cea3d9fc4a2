# The host of each idempotency key, as a map for HAProxy from ranges of a 28-bit hash to names.
#
# It is consistent hashing on the hosts' ids, so a host that joins or leaves moves only its own share of the keys.
# HAProxy's own would also move keys whenever a host was down or changed its weight, and a retry would then miss.
hosts:

let
  inherit (builtins)
    attrNames
    concatMap
    concatStringsSep
    elemAt
    genList
    hashString
    length
    sort
    substring
    ;

  point = name: index: {
    inherit name;
    inherit (fromTOML "at = 0x${substring 0 7 (hashString "sha256" "${hosts.${name}.id} ${toString index}")}") at;
  };
  # With this many each, shares differ by about a tenth.
  points = sort (a: b: a.at < b.at) (concatMap (name: genList (point name) 128) (attrNames hosts));
  wrapped = if points == [ ] then [ ] else points ++ [ (elemAt points 0 // { at = 268435455; }) ];
  range = index: "0:${toString (elemAt wrapped index).at} ${(elemAt wrapped index).name}\n";
in
# The first line that matches counts.
concatStringsSep "" (genList range (length wrapped))
