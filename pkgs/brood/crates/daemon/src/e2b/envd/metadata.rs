//! The metadata that an upload gives its files, in one header for each key.

use axum::http::HeaderMap;
use brood_core::{Result, refuse};
use brood_wire::task::{METADATA_PREFIX, Metadata};

const HEADER_PREFIX: &str = "x-metadata-";
/// Linux allows the name of an xattr 255 bytes.
const MAX_KEY_BYTES: usize = 255 - METADATA_PREFIX.len();
/// For all names and values together. ext4 keeps a file's xattrs in one block.
const MAX_BYTES: usize = 4096;

/// The keys are in lower case, as the names of headers are.
pub fn from_headers(headers: &HeaderMap) -> Result<Metadata> {
    let mut metadata = Metadata::new();
    let mut bytes = 0;
    for (name, value) in headers {
        let Some(key) = name.as_str().strip_prefix(HEADER_PREFIX) else { continue };
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) {
            refuse!(BadRequest, "a key of the metadata has 1 to {MAX_KEY_BYTES} bytes");
        }
        let Some(value) = value.to_str().ok().filter(|value| !value.contains('\t')) else {
            refuse!(BadRequest, "the metadata's value for {key:?} is not printable ASCII");
        };
        bytes += METADATA_PREFIX.len() + key.len() + value.len();
        if bytes > MAX_BYTES {
            refuse!(TooLarge, "the metadata is over the limit of {MAX_BYTES} bytes");
        }
        if metadata.insert(key.into(), value.into()).is_some() {
            refuse!(BadRequest, "the metadata has the key {key:?} twice; case does not count");
        }
    }
    Ok(metadata)
}

/// How much memory the metadata takes here beside its text. A guest can send thousands of short keys for each file.
pub fn overhead(metadata: &Metadata) -> usize {
    128 * metadata.len()
}

#[cfg(test)]
mod tests {
    use super::*;
    use axum::http::{HeaderName, HeaderValue};

    fn parse(pairs: &[(&str, &str)]) -> Result<Metadata> {
        let mut headers = HeaderMap::new();
        headers.insert("x-access-token", HeaderValue::from_static("secret"));
        for (key, value) in pairs {
            let name: HeaderName = format!("X-Metadata-{key}").parse().unwrap();
            headers.append(name, HeaderValue::from_bytes(value.as_bytes()).unwrap());
        }
        from_headers(&headers)
    }

    #[test]
    fn keys_lose_their_case_and_values_keep_theirs() {
        let expected = Metadata::from([("author".into(), "Ann B".into()), ("empty".into(), String::new())]);
        assert_eq!(parse(&[("Author", "Ann B"), ("empty", "")]).unwrap(), expected);
    }

    #[test]
    fn what_cannot_be_stored_as_it_was_sent_is_refused() {
        parse(&[(&"k".repeat(246), &"v".repeat(4096 - 255))]).unwrap();
        for (pairs, complaint) in [
            (&[("", "v")][..], "1 to 246"),
            (&[(&"k".repeat(247), "v")], "1 to 246"),
            (&[("k", "é")], "ASCII"),
            (&[("k", "a\tb")], "ASCII"),
            (&[("k", "1"), ("K", "2")], "twice"),
            (&[("a", &"v".repeat(2048)), ("b", &"v".repeat(2048))], "4096"),
        ] {
            assert!(parse(pairs).unwrap_err().to_string().contains(complaint), "{complaint}");
        }
    }
}
