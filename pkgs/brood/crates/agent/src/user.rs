//! Docker's rules for `USER`, read from the sandbox's own passwd and group files.

use brood_wire::command::UNKNOWN_USER;
use std::collections::BTreeMap;
use std::io::Read;

/// Only this much of each file is read.
const MAX_FILE: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct User {
    pub name: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

/// An image need not have either file.
fn read(path: &str) -> String {
    let mut bytes = Vec::new();
    let _ = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn look_up(spec: &str) -> Result<User, String> {
    resolve(spec, &read("/etc/passwd"), &read("/etc/group"))
}

/// The first name of each id in a passwd or group file.
pub fn names(path: &str) -> BTreeMap<u32, String> {
    let mut names = BTreeMap::new();
    records(&read(path)).for_each(|(name, id, _)| _ = names.entry(id).or_insert_with(|| name.into()));
    names
}

/// Each line's name, id and later fields.
fn records(file: &str) -> impl Iterator<Item = (&str, u32, std::str::Split<'_, char>)> {
    file.trim_start_matches('\u{feff}').lines().filter_map(|line| {
        let mut fields = line.split(':');
        Some((fields.next()?, fields.nth(1)?.parse().ok()?, fields))
    })
}

/// -1 is no id: the kernel takes it to mean "stay root".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

pub fn resolve(spec: &str, passwd: &str, group: &str) -> Result<User, String> {
    let (who, wanted_group) = spec.split_once(':').unwrap_or((spec, ""));
    let uid = if who.is_empty() { Some(0) } else { number(who) };
    let entry = records(passwd).find(|(name, id, _)| uid.map_or(*name == who, |uid| uid == *id));
    let mut user = match (entry, uid.or((who == "root").then_some(0))) {
        (Some((name, uid, mut rest)), _) if uid != u32::MAX => {
            let gid = rest.next().and_then(number).unwrap_or(0);
            let home = rest.nth(1).filter(|home| !home.is_empty()).unwrap_or("/").into();
            User { name: Some(name.into()), uid, gid, groups: Vec::new(), home }
        }
        (None, Some(uid)) => User { name: None, uid, gid: 0, groups: Vec::new(), home: "/".into() },
        _ => return Err(format!("the sandbox's {UNKNOWN_USER} {who:?}")),
    };
    if wanted_group.is_empty() {
        let name = user.name.as_deref();
        for (_, gid, mut rest) in records(group).filter(|(_, gid, _)| *gid != u32::MAX) {
            if rest.next().is_some_and(|members| members.split(',').any(|member| Some(member) == name)) {
                user.groups.push(gid);
            }
        }
    } else {
        let named = || records(group).find(|(name, gid, _)| *name == wanted_group && *gid != u32::MAX);
        user.gid = (number(wanted_group).or_else(|| Some(named()?.1)))
            .ok_or_else(|| format!("the sandbox's /etc/group has no group {wanted_group:?}"))?;
    }
    if !user.groups.contains(&user.gid) {
        user.groups.insert(0, user.gid);
    }
    Ok(user)
}

#[cfg(test)]
mod tests {
    use super::*;

    const PASSWD: &str =
        "\u{feff}root:x:0:0:root:/root:/bin/sh\r\nbroken\nann:x:1000:100::/home/ann:/bin/sh\n";
    const GROUP: &str = "users:x:100:\nwheel:x:10:bob,ann\r\n";

    fn user(uid: u32, gid: u32, groups: &[u32], home: &str) -> Result<User, String> {
        let name = home.rsplit('/').next().filter(|name| !name.is_empty()).map(String::from);
        Ok(User { name, uid, gid, groups: groups.into(), home: home.into() })
    }

    #[test]
    fn names_and_numbers_resolve_as_in_docker() {
        assert_eq!(resolve("", PASSWD, GROUP), user(0, 0, &[0], "/root"));
        assert_eq!(resolve("ann", PASSWD, GROUP), user(1000, 100, &[100, 10], "/home/ann"));
        assert_eq!(resolve("1000", PASSWD, GROUP), resolve("ann", PASSWD, GROUP));
        assert_eq!(resolve("ann:wheel", PASSWD, GROUP), user(1000, 10, &[10], "/home/ann"));
        assert_eq!(resolve("7:8", "", ""), user(7, 8, &[8], "/"));
        assert_eq!(resolve("root", "", ""), user(0, 0, &[0], "/"));
    }

    #[test]
    fn unknown_names_and_minus_one_are_refused() {
        for spec in ["bob", "ann:staff", "4294967295", "0:4294967295", "-1"] {
            assert!(resolve(spec, PASSWD, GROUP).is_err(), "{spec}");
        }
    }
}
