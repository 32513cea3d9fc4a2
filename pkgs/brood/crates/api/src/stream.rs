//! The streamed answer of `run`, `exec` and `code`: frames of a kind byte, a big-endian `u32` length and a
//! payload. Clients skip kinds that they do not know.

pub const MEDIA_TYPE: &str = "application/vnd.brood.stream";
pub const HEADER: usize = 5;

/// First: [`crate::Started`] as JSON.
pub const STARTED: u8 = 0;
pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
/// Last: [`crate::Exit`] as JSON.
pub const EXIT: u8 = 3;
/// Last, in place of `EXIT`: [`crate::Error`] as JSON.
pub const ERROR: u8 = 4;
/// Of a cell, whose answer has no `STARTED`: [`crate::CellResult`] as JSON.
pub const RESULT: u8 = 5;
/// Last for a cell, in place of `EXIT`: [`crate::CellEnd`] as JSON.
pub const CELL_END: u8 = 6;

pub fn encode(kind: u8, payload: &[u8]) -> Vec<u8> {
    let length = u32::try_from(payload.len()).expect("payloads come from frames, which are bounded");
    [&[kind], &length.to_be_bytes()[..], payload].concat()
}

/// The kind and payload of the frame at the start of `bytes`, once it is whole.
pub fn decode(bytes: &[u8]) -> Option<(u8, &[u8])> {
    let (&[kind, a, b, c, d], rest) = bytes.split_first_chunk::<HEADER>()?;
    Some((kind, rest.get(..u32::from_be_bytes([a, b, c, d]) as usize)?))
}
