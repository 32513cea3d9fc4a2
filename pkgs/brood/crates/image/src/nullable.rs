//! Reading the fields of an image's JSON that may be `null`.

use serde::{Deserialize, Deserializer};

/// Docker writes `null` for what is empty.
pub fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(from: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
