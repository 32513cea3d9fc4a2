use crate::refused::refused;
use crate::{SERVICE, build, plan};
use brood_dockerfile::{Action, Base, Ignore};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

#[test]
fn each_limit_holds() {
    refused(&"#".repeat((512 << 10) + 1), None, "512 KiB");
    refused(&format!("FROM a\n{}", "RUN x\n".repeat(1025)), Some(1026), "1024 steps");
    refused(&"FROM a\n".repeat(129), Some(129), "128 stages");
    let copies: String = (0..64).map(|number| format!("COPY --from=i{number} a b\n")).collect();
    refused(&format!("FROM a\n{copies}"), Some(65), "64 images");
    let nested = |depth| format!("FROM a\nUSER {}x{}", "${A:-".repeat(depth), "}".repeat(depth));
    assert_eq!(plan(&nested(32)).stages[0].config.user, "x");
    refused(&nested(33), Some(2), "32 deep");
    refused(&nested(80_000), Some(2), "32 deep");
    refused(&format!("FROM a\nRUN {}", "x".repeat(129 << 10)), Some(2), "128 KiB");
    refused("FROM a\nEXPOSE 1-65535", Some(2), "64 KiB");

    // After 18 lines, A is 64 KiB.
    let large = |rest: &str| format!("FROM a\nENV A=x\n{}{rest}", "ENV A=$A$A\n".repeat(16));
    refused(&large("ENV A=$A$A\nENV A=$A$A"), Some(20), "128 KiB");
    refused(&large("ENV A=${A//x/$A}"), Some(19), "128 KiB");
    refused(&large("WORKDIR $A\nWORKDIR $A"), Some(20), "128 KiB");
    refused(&large("LABEL a=$A"), Some(19), "64 KiB");
    refused(&large("ENV B=${A//*x*x*x*y/z}"), Some(19), "too long to match");
    for line in ["RUN x\n", "ARG B=$A\n"] {
        assert!(build(&large(&line.repeat(600)), &[], None).unwrap_err().message.contains("32 MiB"));
    }
}

#[test]
fn the_largest_files_are_planned() {
    let variables: String = (0..50_000).map(|number| format!(" v{number}=1")).collect();
    assert_eq!(plan(&format!("FROM a\nENV{variables}")).stages[0].config.env.len(), 50_002);
    let step = plan(&format!("FROM a\nRUN {}", "é\\\n".repeat(60_000))).stages[0].steps.remove(0);
    assert!(step.text.len() <= 200 && step.text.ends_with("é..."));
    let chain: String =
        (1..128).map(|n| format!("FROM s{0} AS s{n}\nCOPY --from=s{0} a b\n", n - 1)).collect();
    assert_eq!(plan(&format!("FROM a AS s0\n{chain}")).stages.len(), 128);
}

const PIECES: &str = "\nFROM |\nRUN |\nCOPY |\nADD |\nENV |\nARG |\nLABEL |\nEXPOSE |\nWORKDIR |\nCMD |\nVOLUME |\
                      \nHEALTHCHECK |\nEOF\n|<<EOF|<<-|<<|--from=|--|base|UID|$|${|${PATH|}|:-|:?|#|%|/|*|**|?|!|\
                      [|]|\"|'|\\|`|=|,|-|.|..| | |\t|\n|\r|é|\u{a0}|\u{feff}|0|a";

fn noise() -> impl Strategy<Value = String> {
    let piece = select(PIECES.split('|').map(String::from).collect::<Vec<_>>());
    vec(prop_oneof![20 => piece, 1 => any::<char>().prop_map(String::from)], 0..12)
        .prop_map(|all| all.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 4000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_text_gives_a_sound_plan_or_an_error(at in 0..=SERVICE.len(), noise in noise(), cut: bool) {
        let text = [&SERVICE[..at], &noise, if cut { "" } else { &SERVICE[at..] }].concat();
        let lines = 1..=text.split(['\n', '\r']).count();
        match build(&text, &[], None) {
            Err(error) => prop_assert!(error.line.is_none_or(|line| lines.contains(&line))),
            Ok(plan) => for (index, stage) in plan.stages.iter().enumerate() {
                let earlier = |base: &Base| !matches!(base, Base::Stage(other) if *other >= index);
                prop_assert!(earlier(&stage.base));
                for step in &stage.steps {
                    prop_assert!(step.text.len() <= 200 && lines.contains(&step.line));
                    if let Action::Copy(copy) = &step.action {
                        prop_assert!(copy.from.iter().all(earlier) && copy.destination.starts_with('/'));
                        let mut parts = copy.sources.iter().flat_map(|source| source.split('/'));
                        prop_assert!(parts.all(|part| !matches!(part, "" | "..")));
                    }
                }
            },
        }
    }

    #[test]
    fn a_folder_that_is_not_walked_holds_nothing_wanted(
        lines in vec("!?(a|b|/|\\*|\\*\\*|\\?|\\[ab\\]){1,4}", 0..5),
        noise in noise(),
        folder in "[ab]{1,2}(/[ab])?",
        below in "[ab]{1,2}(/[ab])?",
    ) {
        prop_assert!(Ignore::parse(&noise).err().is_none_or(|error| error.starts_with("line ")));
        let ignore = Ignore::parse(&lines.join("\n")).unwrap();
        let skipped = ignore.excludes(&folder) && !ignore.may_include_below(&folder);
let path = folder + "/" + &below;
        prop_assert!(!skipped || ignore.excludes(&path));
    }
}
