//! The file name of a form's part. The parser of forms misreads one that has a backslash.

/// Finds `filename` in a `Content-Disposition`. It is `None` too if the header is malformed.
pub fn file_name(header: &str) -> Option<String> {
    let mut rest = header;
    loop {
        let (_, parameter) = rest.split_once(';')?;
        let (name, after_name) = parameter.split_once('=')?;
        let (value, after_value) = split_value(after_name.trim_start())?;
        if name.trim().eq_ignore_ascii_case("filename") {
            return Some(value);
        }
        rest = after_value;
    }
}

/// Returns the value at the start of the text, and what follows it.
fn split_value(text: &str) -> Option<(String, &str)> {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_at(text.find(';').unwrap_or(text.len()));
        return Some((value.trim_end().into(), rest));
    };
    let mut value = String::new();
    let mut characters = quoted.chars();
    loop {
        match characters.next()? {
            '"' => return Some((value, characters.as_str())),
            // Python's clients double a backslash. JavaScript's send it as it is, so any other one stands for itself.
            '\\' if characters.as_str().starts_with(['\\', '"']) => value.extend(characters.next()),
            other => value.push(other),
        }
    }
}

#[test]
fn a_name_is_read_as_each_kind_of_client_writes_it() {
    for (parameters, expected) in [
        (r#"name="file"; filename="/tmp/a\\b""#, Some(r"/tmp/a\b")),
        (r#"name="file"; filename="/tmp/a\b""#, Some(r"/tmp/a\b")),
        (r#"name="file"; filename="ends in \\""#, Some(r"ends in \")),
        (r#"FileName = "ü; \"q\""; name=file"#, Some(r#"ü; "q""#)),
        (r#"name="; filename=other"; filename=plain ; size=1"#, Some("plain")),
        (r#"name="file"; filename="no end\""#, None),
        (r#"name="file""#, None),
    ] {
        assert_eq!(file_name(&format!("form-data; {parameters}")).as_deref(), expected, "{parameters}");
    }
}
