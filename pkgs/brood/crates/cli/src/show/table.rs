//! Text in columns.

use super::text::inert;

pub fn table<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().map(|row| row.map(|cell| inert(&cell))).collect();
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>()
    };
    rows.iter().map(|row| line(row).trim_end().to_owned() + "\n").collect()
}

pub fn headed<T, const N: usize>(
    headings: [&str; N],
    items: &[T],
    row: impl Fn(&T) -> [String; N],
) -> String {
    table([headings.map(String::from)].into_iter().chain(items.iter().map(row)))
}

/// The heading of a last column that is left out while it is empty.
pub fn heading_if<'a, T>(heading: &'a str, items: &[T], cell: impl Fn(&T) -> String) -> &'a str {
    if items.iter().all(|item| cell(item).is_empty()) { "" } else { heading }
}

/// Names beside their values, less those that have none.
pub fn fields<'a>(rows: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    table(rows.into_iter().filter_map(|(name, value)| Some([name.into(), value?])))
}
