//! What Dockerfiles mean. The modules hold what is refused, hostile input, and `.dockerignore`.

#[path = "dockerfile/hostile.rs"]
mod hostile;
#[path = "dockerfile/ignore.rs"]
mod ignore;
#[path = "dockerfile/refused.rs"]
mod refused;

use brood_api::{Env, Healthcheck};
use brood_dockerfile::{Action, Base, Config, Copy, Dockerfile, Error, Plan, Run};

const SERVICE: &str = include_str!("dockerfile/service.Dockerfile");

fn env(pairs: &[(&str, &str)]) -> Env {
    pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
}

fn image(name: &str) -> Config {
    Config {
        env: vec!["PATH=/bin".into(), "LANG=C".into()],
        cmd: vec!["python3".into()],
        on_build: if name == "triggers" { vec!["RUN make".into()] } else { Vec::new() },
        ..Config::default()
    }
}

fn build(text: &str, args: &[(&str, &str)], target: Option<&str>) -> Result<Plan, Error> {
    let file = Dockerfile::parse(text)?;
    let args = env(args);
    let configs = file.images(&args, target)?.into_iter().map(|(_, name)| (name.clone(), image(&name)));
    file.plan(&args, target, &configs.collect())
}

fn plan(text: &str) -> Plan {
    build(text, &[], None).unwrap_or_else(|error| panic!("{error}, in:\n{text}"))
}

fn config(body: &str) -> Config {
    plan(&format!("FROM a\n{body}")).stages.pop().unwrap().config
}

fn last(mut plan: Plan) -> Action {
    plan.stages.pop().unwrap().steps.pop().unwrap().action
}

fn last_run(plan: Plan) -> Run {
    let Action::Run(run) = last(plan) else { panic!("not a RUN") };
    run
}

fn run(body: &str) -> Run {
    last_run(plan(&format!("FROM a\n{body}")))
}

fn copy(body: &str) -> Copy {
    let Action::Copy(copy) = last(plan(&format!("FROM a\n{body}"))) else { panic!("not a COPY") };
    copy
}

#[test]
fn a_service_builds_only_the_stages_that_it_needs() {
    let args = [("PYTHON", "3.13"), ("TYPO", "1")];
    let images = Dockerfile::parse(SERVICE).unwrap().images(&env(&args), None).unwrap();
    assert_eq!(images, [(5, "python:3.13-slim".into()), (14, "tools:1".into())]);

    let Plan { stages, warnings } = build(SERVICE, &args, None).unwrap();
    let bases: Vec<_> = stages.iter().map(|stage| (stage.line, stage.base.clone())).collect();
    assert_eq!(
        bases,
        [(5, Base::Image("python:3.13-slim".into())), (13, Base::Stage(0)), (22, Base::Stage(0))]
    );
    assert_eq!(warnings.len(), 2);
    assert!(
        warnings[0].ends_with("TYPO") && warnings[1].starts_with("line 15: a cache mount"),
        "{warnings:?}"
    );

    let steps = &stages[1].steps;
    assert_eq!(steps[1].action, Action::MakeFolder { path: "/root/.cache".into(), user: String::new() });
    assert_eq!(steps[2].text, "RUN --mount=type=cache,target=/root/.cache tool sync && tool build");
    let built = Copy {
        from: Some(Base::Stage(1)),
        sources: vec!["srv/app/dist".into()],
        inline: Vec::new(),
        destination: "/srv/app/".into(),
        chown: Some("1000:1000".into()),
        chmod: Some(0o750),
        unpack: false,
    };
    assert_eq!(stages[2].steps[0].action, Action::Copy(built));

    let Config { user, env, entrypoint, cmd, notes, .. } = &stages[2].config;
    assert_eq!(*env, ["PATH=/srv/app/bin:/bin", "LANG=C", "GREETING=hello there"]);
    assert_eq!((user.as_str(), entrypoint.join(" "), cmd.len()), ("1000", "serve --port 8000".into(), 0));
    assert_eq!(notes.exposed_ports, ["8000/tcp"]);

    let tests = build(SERVICE, &[], Some("TEST")).unwrap();
    assert_eq!(tests.stages[1].base, Base::Image("node:22".into()));
}

#[test]
fn a_file_means_the_same_however_it_was_saved() {
    let lower = ["FROM ", " AS ", "RUN ", "COPY ", "ENV ", "ARG ", "USER "]
        .iter()
        .fold(SERVICE.to_string(), |text, word| text.replace(word, &word.to_lowercase()));
    for text in [
        format!("\u{feff}{}", SERVICE.replace('\n', "\r\n")),
        SERVICE.replace('\n', "\r"),
        SERVICE.replace("\\\n", "\\ \t\n"),
        SERVICE.replace("FROM ", "  FROM\t").replace("COPY ", "\tCOPY\t\t"),
        SERVICE.replace("# check=skip=all", "#Escape = `").replace("\\\n", "`\n"),
        SERVICE
            .replace("dockerfile:1", "dockerfile:1.7-labs@sha256:00")
            .replace("=docker", "=docker.io/docker"),
        SERVICE.trim_end().into(),
        lower,
    ] {
        assert_eq!(plan(&text), plan(SERVICE), "{text}");
    }
}

#[test]
fn continuations_skip_comments_and_blank_lines() {
    assert_eq!(run("RUN a\\\n# why \\\n\n  # more\nb \\\n c # kept").argv[2], "ab  c # kept");
    assert_eq!(run("RUN a \\").argv[2], "a");
    assert_eq!(run("RUN a \\\\\nRUN b").argv[2], "b");
    assert_eq!(run("# escape=`\nRUN a `\nRUN b").argv[2], "b");
}

#[test]
fn words_are_expanded() {
    for (word, expected) in [
        (r#"$V-${V}x"#, "a.b.c-a.b.cx"),
        (r#"'$V \'"$V \" \n"\$V\ $"#, r#"$V \a.b.c " \n$V $"#),
        ("${E:-d},${E-d},${U-d},${V:-d}", "d,,d,a.b.c"),
        ("${E:+d},${E+d},${U+d},${V:+d}", ",d,,d"),
        ("${E?no}${V:?no}", "a.b.c"),
        ("${U:-${E:-'x }'$V}}", "x }a.b.c"),
        ("${V#*.},${V##*.},${V%.*},${V%%.*}", "b.c,c,a.b,a"),
        ("${V#x},${V#*},${V##*},${V#?},${V%\\*}", "a.b.c,a.b.c,,.b.c,a.b.c"),
        ("${V/./-},${V//./},${V/.*/é},${V//?/xy},${U/a/b}", "a-b.c,abc,aé,xyxyxyxyxy,"),
        ("${P//\\//_},${P%?},${P##*/}", "_x_é,/x/,é"),
        ("$1a$$b", "ab"),
    ] {
        assert_eq!(run(&format!("ENV V=a.b.c E= P=/x/é\nENV X={word}\nRUN x")).env["X"], expected, "{word}");
    }
}

#[test]
fn env_has_two_forms_and_sees_only_earlier_lines() {
    let config = config("ENV A=1\nENV A=2 B=$A\nENV C  two \"$A\"  words=x\nENV LANG=");
    assert_eq!(config.env, ["PATH=/bin", "LANG=", "A=2", "B=1", "C=two 2  words=x"]);
    assert!(plan("FROM scratch").stages[0].config.env[0].starts_with("PATH=/usr/local/sbin:"));
}

#[test]
fn arguments_have_scopes() {
    let text = "ARG G=g HIDDEN=h\nARG H=${G}2\nFROM a AS one\nARG H A=1 B=$A NONE TARGETARCH\n\
                FROM one AS child\nRUN x\nFROM a AS other\nRUN x";
    let child = build(text, &[("A", "given"), ("http_proxy", "p")], Some("child")).unwrap();
    assert_eq!((&child.stages[1].config.env, child.warnings.len()), (&image("a").env, 0));
    let base = [("PATH", "/bin"), ("LANG", "C")];
    let own = [("A", "given"), ("B", "given"), ("H", "g2"), ("TARGETARCH", "amd64")];
    let proxies = [("http_proxy", "p"), ("HTTP_PROXY", "p")];
    assert_eq!(last_run(child).env, env(&[&base[..], &own, &proxies].concat()));
    assert_eq!(last_run(build(text, &[("A", "given")], None).unwrap()).env, env(&base));
    assert_eq!(run("ARG A=arg\nENV A=env\nRUN x").env["A"], "env");
    assert_eq!(run("ENV A=env\nARG A=arg\nRUN x").env["A"], "arg");
}

#[test]
fn commands_take_the_shell_user_and_folder() {
    let step =
        run("SHELL [\"bash\", \"-ec\"]\nUSER me:us\nWORKDIR /a/b\nWORKDIR ../c d/\nRUN --network=none $X");
    assert_eq!(step.argv, ["bash", "-ec", "$X"]);
    assert_eq!((step.user.as_str(), step.workdir.as_str(), step.network), ("me:us", "/a/c d", false));
    assert_eq!(run(r#"RUN ["a", "$b <<EOF"]"#).argv, ["a", "$b <<EOF"]);
    assert_eq!(run("RUN [ -f x ]").argv, ["/bin/sh", "-c", "[ -f x ]"]);
    assert_eq!(run("RUN --network=default x").workdir, "/");
    let folder = Action::MakeFolder { path: "/x".into(), user: "me".into() };
    assert_eq!(last(plan("FROM a\nUSER me\nWORKDIR x")), folder);
    assert_eq!(config("CMD [\"a\"]\nENTRYPOINT b").cmd, ["a"]);
    assert_eq!(config("USER me").cmd, ["python3"]);
    assert!(config("CMD []").cmd.is_empty());
    assert!(plan("FROM a AS b\nCMD c\nFROM b\nENTRYPOINT d").stages[1].config.cmd.is_empty());
}

#[test]
fn here_documents_run() {
    assert_eq!(run("RUN <<EOF\n# a \\\n\n\t$b\nEOF").argv[2], "# a \\\n\n\t$b\n");
    assert_eq!(run("RUN <<-'END'\n\ta\n\tEND").argv[2], "a\n");
    assert_eq!(run("RUN a <<A && b 3<< \"B\"\n1\nA\n2\nB").argv[2], "a <<A && b 3<< \"B\"\n1\nA\n2\nB");
    let script = run("RUN <<EOF\r\n#!/bin/awk -f\r\nx\r\nEOF\r\n");
    assert_eq!((script.argv.len(), script.script.as_deref()), (0, Some("#!/bin/awk -f\nx\n")));
    for text in ["echo '<<EOF' \"a <<B\"", "cat <<<word", "echo $((1 << 4))"] {
        assert_eq!(run(&format!("RUN {text}")).argv[2], text);
    }
}

#[test]
fn copies_have_clean_paths() {
    assert_eq!(copy("COPY ./a/ /b ../../c/*.txt . a/.. /d/").sources, ["a", "b", "c/*.txt", ".", "."]);
    assert_eq!(copy("ARG N=n\nCOPY [\"a b\", \"$N\", \"/c d/\"]").sources, ["a b", "n"]);
    for (written, expected) in
        [(".", "/w/"), ("x", "/w/x"), ("x/.", "/w/x/"), ("/y//", "/y/"), ("../..", "/")]
    {
        assert_eq!(copy(&format!("WORKDIR /w\nCOPY --link a {written}")).destination, expected);
    }
    assert!(copy("ADD a.tar /").unpack && !copy("ADD --unpack=false a.tar /").unpack);
    assert_eq!(copy("ARG M=0644\nCOPY --chmod=\"$M\" a b").chmod, Some(0o644));
    let files = copy("ARG V=1\nCOPY <<a.conf <<\"B\" c /etc/\n'$V' \\$V\na.conf\n$V\nB");
    assert_eq!(files.inline, [("a.conf".into(), "'1' $V\n".into()), ("B".into(), "$V\n".into())]);
    assert_eq!(files.sources, ["c"]);
    let plan = plan("FROM unused\nFROM a\nFROM b AS b\nCOPY --from=1 x y");
    assert_eq!(plan.stages[1].base, Base::Image("b".into()));
    assert!(matches!(last(plan), Action::Copy(Copy { from: Some(Base::Stage(0)), .. })));
}

#[test]
fn notes_are_kept_and_inherited() {
    let text = "FROM a AS b\nMAINTAINER Me <me@example.org>\nLABEL \"a b\"=\"c d\" e=$LANG\nARG P=\"80 53/UDP\"\n\
                EXPOSE $P 7-8 8080:80\nVOLUME /a /b\nVOLUME [\"/a\", \"/c d\"]\nSTOPSIGNAL SIGRTMIN+3\n\
                HEALTHCHECK --interval=1m30s --timeout=1.5s --start-period=0s --retries=2 CMD up\n\
                FROM b\nHEALTHCHECK none";
    let stages = plan(text).stages;
    let mut notes = stages[0].config.notes.clone();
    let authors = ("org.opencontainers.image.authors", "Me <me@example.org>");
    assert_eq!(notes.labels, env(&[("a b", "c d"), ("e", "C"), authors]));
    assert_eq!(notes.exposed_ports, ["53/udp", "7/tcp", "8/tcp", "80/tcp"]);
    assert_eq!(notes.volumes, ["/a", "/b", "/c d"]);
    assert_eq!(notes.stop_signal.as_deref(), Some("SIGRTMIN+3"));
    let check = Healthcheck {
        command: ["/bin/sh", "-c", "up"].map(String::from).into(),
        interval_ms: Some(90_000),
        timeout_ms: Some(1500),
        retries: Some(2),
        ..Healthcheck::default()
    };
    assert_eq!(notes.healthcheck.take(), Some(check));
    assert_eq!(stages[1].config.notes, notes);
}
