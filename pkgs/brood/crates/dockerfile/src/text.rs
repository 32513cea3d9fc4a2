//! Splitting a user's text into lines, and quoting it in messages.

/// The lines of a file, however it was saved.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    let end = if text.contains('\n') { '\n' } else { '\r' };
    text.trim_start_matches('\u{feff}').split_terminator(end).map(|line| line.trim_end_matches('\r'))
}

/// A user's text, fit for a message.
pub fn show(text: &str) -> String {
    clip(text, 120)
}

/// Cuts the text to so many bytes, and replaces what a terminal would obey.
pub fn clip(text: &str, bytes: usize) -> String {
    if text.len() <= bytes {
        return text.replace(char::is_control, "?");
    }
    let end = text.floor_char_boundary(bytes - 3);
    text[..end].replace(char::is_control, "?") + "..."
}
