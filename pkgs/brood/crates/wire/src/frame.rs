//! Messages on a byte stream: a little-endian `u32` length, then that many bytes of postcard.

use serde::{Serialize, de::DeserializeOwned};

/// The largest message. It fits the largest command that the API accepts.
pub const MAX_FRAME: usize = 2 << 20;
const HEADER: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error("a message of {0} bytes is over the limit of {MAX_FRAME}")]
    TooLarge(usize),
    #[error("malformed message: {0}")]
    Malformed(#[from] postcard::Error),
}

/// Appends `message` to `out` as one frame.
pub fn encode_into(out: &mut Vec<u8>, message: &impl Serialize) {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER]);
    postcard::to_io(message, &mut *out).expect("our messages serialise, and a Vec takes any write");
    // The receiver refuses whatever is over MAX_FRAME.
    let length = u32::try_from(out.len() - start - HEADER).unwrap_or(u32::MAX);
    out[start..start + HEADER].copy_from_slice(&length.to_le_bytes());
}

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut out = Vec::with_capacity(128);
    encode_into(&mut out, message);
    out
}

/// Collects bytes as they arrive and yields whole messages.
#[derive(Default)]
pub struct Decoder {
    buffer: Vec<u8>,
    consumed: usize,
}

impl Decoder {
    pub fn push(&mut self, bytes: &[u8]) {
        self.buffer.drain(..self.consumed);
        self.consumed = 0;
        self.buffer.extend_from_slice(bytes);
    }

    /// Whether no part of a message is waiting.
    pub fn is_empty(&self) -> bool {
        self.consumed == self.buffer.len()
    }

    /// What has arrived of the next messages.
    pub fn waiting(&self) -> &[u8] {
        &self.buffer[self.consumed..]
    }

    pub fn pop<T: DeserializeOwned>(&mut self) -> Result<Option<T>, FrameError> {
        Ok(self.pop_body()?.map(postcard::from_bytes).transpose()?)
    }

    /// The next message, not yet decoded.
    pub fn pop_body(&mut self) -> Result<Option<&[u8]>, FrameError> {
        let Some((header, rest)) = self.buffer[self.consumed..].split_first_chunk() else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(*header) as usize;
        if length > MAX_FRAME {
            return Err(FrameError::TooLarge(length));
        }
        let Some(body) = rest.get(..length) else {
            return Ok(None);
        };
        self.consumed += HEADER + length;
        Ok(Some(body))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agent::FromAgent;
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let mut decoder = Decoder::default();
        decoder.push(&u32::MAX.to_le_bytes());
        assert!(matches!(decoder.pop::<u8>(), Err(FrameError::TooLarge(_))));
    }

    proptest! {
            #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

            #[test]
            fn messages_survive_any_chunking(messages in vec(vec(any::<u8>(), 0..300), 0..8), chunk in 1..64usize) {
                let bytes: Vec<u8> = messages.iter().flat_map(encode).collect();
                let mut decoder = Decoder::default();
    let mut decoded = Vec::new();
                for piece in bytes.chunks(chunk) {
                    decoder.push(piece);
                    while let Some(message) = decoder.pop::<Vec<u8>>().unwrap() {
                        decoded.push(message);
                    }
                }
                prop_assert_eq!(decoded, messages);
                prop_assert!(decoder.is_empty());
            }

            #[test]
            fn a_hostile_body_is_consumed_whole(body in vec(prop_oneof![0..4u8, any::<u8>()], 0..40)) {
                let mut decoder = Decoder::default();
                decoder.push(&u32::try_from(body.len()).unwrap().to_le_bytes());
                decoder.push(&body);
                prop_assert!(!matches!(decoder.pop::<FromAgent>(), Ok(None)));
                prop_assert!(decoder.is_empty());
            }
        }
}
