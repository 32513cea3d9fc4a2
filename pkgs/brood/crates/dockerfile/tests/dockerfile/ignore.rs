use brood_dockerfile::Ignore;

#[test]
fn patterns_match_from_the_root() {
    for (text, excluded, kept) in [
        ("\u{feff}.git\r\n# a\r\n\r\n  /b/  \r\n", ".git .git/x/y b b/c", ".github x/.git a"),
        ("*.md\n!README*.md\nREADME-secret.md", "a.md README-secret.md", "README.md docs/a.md"),
        ("*/temp?", "a/temp1 a/tempé/x", "temp1 a/temp a/temp/x a/b/temp1"),
        ("**/*.pyc", "a.pyc a/b/c.pyc", "a.pyc.txt"),
        ("**.log", "a.log a/b.log", "log"),
        ("a/**/z", "a/z a/b/c/z", "a/bz z"),
        ("a/**", "a/b a/b/c", "a ab"),
        ("[a-c]x\n[^a-y]z\n\\[q", "bx zz [q", "dx az q"),
        ("./a/../b//c\n../d\n.\n/", "b/c", "a d ."),
        ("*\n! src", "a .env", "src src/a ."),
    ] {
        let ignore = Ignore::parse(text).unwrap();
        excluded.split(' ').for_each(|path| assert!(ignore.excludes(path), "{text:?} keeps {path}"));
        kept.split(' ').for_each(|path| assert!(!ignore.excludes(path), "{text:?} excludes {path}"));
    }
    assert!(!Ignore::default().excludes("a"));
}

#[test]
fn only_folders_that_an_exception_can_reach_are_walked() {
    let ignore = Ignore::parse("*\n!a/*/keep\n!b/keep\nb").unwrap();
    let walked = ["a", "a/x", "a/x/y", "b", "c"].map(|folder| ignore.may_include_below(folder));
    assert_eq!(walked, [true, true, false, false, false]);
    assert!(Ignore::parse("*\n!**/keep").unwrap().may_include_below("a/b"));
}

#[test]
fn a_broken_pattern_is_refused_with_its_line() {
    for pattern in ["!", "[a", "[]", "[z-a]", "a\\", "a\0", &"a".repeat(4097)] {
        assert!(Ignore::parse(&format!("a\n\n{pattern}")).unwrap_err().starts_with("line 3: "), "{pattern}");
    }
}

#[test]
fn many_stars_do_not_backtrack() {
    assert!(!Ignore::parse(&("*a".repeat(100) + "b")).unwrap().excludes(&"a".repeat(255)));
}
