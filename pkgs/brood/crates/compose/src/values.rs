//! Times, sizes and command lines.

/// The number at the start, and the rest.
fn number(text: &str) -> Option<(f64, &str)> {
    let (number, rest) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    Some((number.parse().ok()?, rest))
}

#[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "the range is checked")]
pub fn round_up(number: f64) -> Option<u32> {
    (0.0..=u32::MAX.into()).contains(&number).then(|| number.ceil() as u32)
}

/// As Go writes a duration.
pub fn milliseconds(text: &str) -> Result<u64, String> {
    const UNITS: [(&str, f64); 7] =
        [("ns", 1e-6), ("us", 1e-3), ("µs", 1e-3), ("ms", 1.0), ("s", 1e3), ("m", 6e4), ("h", 3.6e6)];
    let read = |mut rest: &str| {
        let mut sum = 0.0;
        loop {
            let (count, after) = number(rest)?;
            let (unit, factor) = UNITS.iter().find(|(unit, _)| after.starts_with(unit))?;
            sum += count * factor;
            rest = &after[unit.len()..];
            if rest.is_empty() {
                return round_up(sum);
            }
        }
    };
    let time = if text == "0" { Some(0) } else { read(text) };
    time.map(u64::from)
        .ok_or_else(|| format!("{text:?} is not a time such as 10s or 1m30s, of up to 49 days"))
}

/// A bare number is bytes.
pub fn mebibytes(text: &str) -> Result<u32, String> {
    let read = || {
        let (count, unit) = number(text)?;
        let unit = unit.trim_start().to_ascii_lowercase();
        let unit = unit.strip_suffix("ib").or(unit.strip_suffix('b')).unwrap_or(&unit);
        let (_, power) = ["", "k", "m", "g", "t"].into_iter().zip(-2..).find(|(known, _)| *known == unit)?;
        round_up(count * 1024f64.powi(power))
    };
    read().ok_or_else(|| format!("{text:?} is not a size such as 512m or 2g"))
}

/// Quotes and backslashes group words, and nothing else of a shell applies.
pub fn words(line: &str) -> Result<Vec<String>, String> {
    let mut words = Vec::new();
    let mut word = None::<String>;
    let mut quote = None;
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match (quote, c) {
            (None | Some('"'), '\\') => match chars.next().ok_or("it ends with a backslash")? {
                '\n' => {}
                next => word.get_or_insert_default().push(next),
            },
            (Some(open), _) if c == open => quote = None,
            (None, '"' | '\'') => {
                quote = Some(c);
                word.get_or_insert_default();
            }
            (None, ' ' | '\t' | '\r' | '\n') => words.extend(word.take()),
            // Docker Compose drops the rest of the line in silence.
            (None, ';' | '&' | '|' | '<' | '>') => {
                return Err(format!("no shell reads this line, so quote the {c}, or use sh -c '…'"));
            }
            _ => word.get_or_insert_default().push(c),
        }
    }
    match quote {
        Some(open) => Err(format!("a {open} is never closed")),
        None => Ok(words.into_iter().chain(word).collect()),
    }
}

pub fn whole<T: std::str::FromStr>(text: &str) -> Result<T, String> {
    text.parse().map_err(|_| format!("{text:?} is not a whole number, or is too large"))
}
