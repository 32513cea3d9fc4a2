{
  lib,
  rustPlatform,
  glibc,
}:

rustPlatform.buildRustPackage (
  import ./workspace.nix lib
  // {
    pname = "brood-agent";

    cargoBuildFlags = [ "--package=brood-agent" ];
    cargoTestFlags = [ "--package=brood-agent" ];

    # These set xattrs, which Nix forbids in a build. `./dev test unit` runs them.
    checkFlags = map (test: "--skip=tasks::write_tests::${test}") [
      "a_file_keeps_its_inode_and_is_changed_only_by_a_whole_write"
      "a_running_program_is_replaced_and_its_successor_has_its_mode_and_xattrs"
      "a_watch_has_told_every_change_when_it_has_caught_up"
      "metadata_is_replaced_as_a_whole_and_other_xattrs_stay"
      "writers_that_race_leave_the_content_and_the_metadata_of_one"
    ];

    # Static glibc, as in the lab. It is not a build input, because build scripts would link it too.
    env.RUSTFLAGS = "-C target-feature=+crt-static -L ${glibc.static}/lib";

    meta = {
      description = "PID 1 of every brood sandbox";
      mainProgram = "brood-agent";
      platforms = [ "x86_64-linux" ];
    };
  }
)
