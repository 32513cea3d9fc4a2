//! Reading a file that a person wrote.

use std::fs::File;
use std::io::Read;
use std::path::Path;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Returns the text without a BOM, and with plain newlines.
pub fn read(path: &Path) -> Result<String, String> {
    let mut bytes = Vec::new();
    let shown = path.display();
    let length = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    let length = length.map_err(|error| format!("cannot read {shown}: {error}"))?;
    if length as u64 > MAX_FILE_BYTES {
        return Err(format!("{shown} is over the limit of {} MiB", MAX_FILE_BYTES >> 20));
    }
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| format!("{shown} is not UTF-8 text; save it as that"))?;
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}
