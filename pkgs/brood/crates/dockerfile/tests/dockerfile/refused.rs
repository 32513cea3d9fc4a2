use crate::build;

#[track_caller]
pub fn refused(text: &str, line: Option<usize>, words: &str) {
    let start: String = text.chars().take(200).collect();
    let Err(error) = build(text, &[], None) else { panic!("accepted: {start}") };
    assert!(error.line == line && error.message.contains(words), "{error}, for: {start}");
    assert!(error.message.len() < 500 && !error.message.contains(char::is_control), "{error}");
}

#[test]
fn what_is_not_supported_is_refused_even_in_an_unused_stage() {
    for (instruction, words) in [
        ("apt-get install x", "`APT-GET` is not an instruction"),
        ("\u{1b}[2J x", "is not an instruction"),
        ("ONBUILD RUN x", "ONBUILD is not supported"),
        ("RUN", "needs arguments"),
        ("RUN []", "needs a command"),
        ("RUN [1]", "only strings"),
        ("RUN [\"\\u0000\"]", "NUL"),
        ("RUN a\0", "NUL"),
        ("RUN <<EOF\nx\nEOF ", "has no end"),
        ("RUN --fast x", "--fast is not supported"),
        ("RUN --security=insecure x", "--security is not supported"),
        ("RUN --network=host x", "use default or none"),
        ("RUN --network none x", "needs a value"),
        ("RUN --mount=target=/x x", "type=bind is not supported"),
        ("RUN --mount=type=secret,id=a x", "type=secret is not supported"),
        ("RUN --mount=type=tmpfs,target=/x x", "type=tmpfs is not supported"),
        ("RUN --mount=type=cache x", "needs target"),
        ("RUN --mount=type=cache,target=/x,from=b x", "`from` is not supported"),
        ("ADD https://example.org/a /", "download in a RUN"),
        ("ADD git@example.org:a/b.git /", "download in a RUN"),
        ("ADD --checksum=sha256:0 a /", "download in a RUN"),
        ("COPY --parents a b", "a COPY for each"),
        ("COPY --exclude=*.md a b", ".dockerignore"),
        ("COPY --chmod=u+x a b", "octal"),
        ("COPY --chmod=17777 a b", "octal"),
        ("COPY --link=maybe a b", "true or false"),
        ("COPY --chown=a --chown=b a b", "twice"),
        ("COPY --from=$X a b", "no variable"),
        ("COPY --from=7 a b", "no stage 7"),
        ("COPY --from=one a b", "depend on itself"),
        ("COPY a", "a source and then a destination"),
        ("COPY a <<EOF\nEOF", "a source and then a destination"),
        ("COPY <<../a /b/\n../a", "cannot name a file"),
        ("COPY ['a', 'b']", "not valid JSON"),
        ("ENV A", "has no value"),
        ("ENV A=b c", "`c` has no value"),
        ("ARG A = b", "a name is missing"),
        ("USER --x=1 a", "no flags"),
        ("SHELL bash -c", "JSON list"),
        ("HEALTHCHECK curl x", "HEALTHCHECK CMD"),
        ("HEALTHCHECK CMD []", "needs a command"),
        ("HEALTHCHECK --interval=5 CMD x", "such as 30s"),
        ("HEALTHCHECK --retries=-1 CMD x", "whole number"),
        ("FROM a b", "FROM IMAGE AS NAME"),
        ("FROM a AS 1st", "cannot name a stage"),
        ("FROM a AS ONE", "line 2 has this name"),
        ("FROM $NONE", "comes out empty"),
        ("FROM --platform=linux/arm64 a", "use linux/amd64"),
    ] {
        refused(&format!("# A comment.\nFROM a AS one\n\n{instruction}\nFROM b"), Some(4), words);
    }
}

#[test]
fn what_depends_on_values_is_refused_with_its_line() {
    for (instruction, words) in [
        ("ADD $URL /", "download in a RUN"),
        ("COPY --chmod=$URL a b", "octal"),
        ("ENV A=\"b", "not closed"),
        ("ENV A=${B", "lacks its `}`"),
        ("ENV A=${B/c}", "lacks its `/`"),
        ("ENV A=${}", "needs a variable's name"),
        ("ENV A=${URL:0:4}", "is not supported"),
        ("ENV A=${B:?\"set it\"}", "B needs a value: set it"),
        ("ENV $B=c", "comes out empty"),
        ("ENV $URL=c", "holds ="),
        ("EXPOSE 70000", "not a port"),
        ("EXPOSE 80/http", "not a port"),
        ("VOLUME $B", "empty"),
        ("STOPSIGNAL SIGNOPE", "not a signal"),
        ("FROM triggers", "ONBUILD"),
    ] {
        refused(&format!("FROM a\nARG \\\n URL=https://example.org/?a=b\n{instruction}"), Some(4), words);
    }
}

#[test]
fn a_wrong_file_or_request_is_refused() {
    refused("# Nothing.\nARG A", None, "no FROM");
    refused("RUN x\nFROM a", Some(1), "only ARG");
    refused("# syntax=example.org/other:1\nFROM a", Some(1), "frontend");
    refused("# escape=x\nFROM a", Some(1), "escape character");
    refused("# escape=`\n# escape=`\nFROM a", Some(2), "twice");
    refused("FROM a AS b\nCOPY --from=c x y\nFROM b AS c", Some(2), "depend on itself");
    let error = build("FROM a AS b\nFROM a AS c", &[], Some("d")).unwrap_err();
    assert_eq!(error.to_string(), "Dockerfile: no stage is named `d`; choose from b, c");
    assert!(build("FROM a", &[("A", "\0")], None).unwrap_err().message.contains("NUL"));
}
