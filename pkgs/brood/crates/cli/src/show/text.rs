//! Makes text fit to show.

/// Replaces what a terminal would obey. Parts of a message can come from a guest or an image.
pub fn inert(text: &str) -> String {
    text.replace(steers, " ")
}

/// Whether a terminal would obey the character rather than show it.
pub fn steers(c: char) -> bool {
    let reorders = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || reorders
}

/// Cuts each digest or id in a name to 12 digits.
pub fn short(name: &str) -> String {
    let shorten = |part: &str| {
        let digits = part.bytes().take_while(u8::is_ascii_hexdigit).count();
        if digits >= 32 { format!("{}{}", &part[..12], &part[digits..]) } else { part.into() }
    };
    let name = name.strip_prefix("sha256:").unwrap_or(name);
    name.split_inclusive(|c: char| !c.is_ascii_hexdigit()).map(shorten).collect()
}

pub fn line(text: &str) -> String {
    inert(text) + "\n"
}
