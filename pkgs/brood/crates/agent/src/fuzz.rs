//! The check that a property test and a fuzz target share.

use crate::user::resolve;
use brood_tape::Tape;

const PASSWD: &str = "root:x:0:0:root:/root:/bin/sh\nann:x:1000:100::/home/ann:/bin/sh\nbob:x:7:7:::\n";
const GROUP: &str = "users:x:100:\nwheel:x:10:bob,ann\n";
const WORDS: &[&str] =
    &["ann", "root", "wheel", "0", "1000", "4294967295", "4294967296", "-1", ":", ",", "\r\n", "\u{feff}"];

/// Whatever passwd and group say, a command gets the ids that were asked for, and never -1.
pub fn users(tape: &mut Tape) -> bool {
    let text = |bytes: Vec<u8>| String::from_utf8_lossy(&bytes).into_owned();
    let passwd = text(tape.damage(PASSWD, WORDS));
    let group = text(tape.damage(GROUP, WORDS));
    let spec = tape.pick(&["ann", "bob", "", "1000", "ann:wheel", "7:8"]);
    let spec = if tape.one_in(2) { text(tape.damage(spec, WORDS)) } else { spec.into() };
    let Ok(user) = resolve(&spec, &passwd, &group) else { return false };

    assert!(user.uid != u32::MAX && !user.groups.contains(&u32::MAX));
    assert!(user.groups.contains(&user.gid) && user.groups.len() <= group.lines().count() + 1);
    assert!(!user.home.is_empty() && !user.home.contains([':', '\n']));
    let (who, wanted_group) = spec.split_once(':').unwrap_or((&spec, ""));
    let number = |text: &str| text.parse::<u32>().ok().filter(|id| *id != u32::MAX);
    match number(who) {
        Some(uid) => assert_eq!(user.uid, uid),
        None if who.is_empty() => assert_eq!(user.uid, 0),
        None => assert!(who == "root" || passwd.contains(&format!("{who}:")), "a stranger became {user:?}"),
    }
    assert!(number(wanted_group).is_none_or(|gid| gid == user.gid));
    assert!(wanted_group.is_empty() || user.groups == [user.gid]);
    true
}

#[test]
fn a_user_has_the_ids_that_were_asked_for() {
    brood_tape::property(2000, users);
}
