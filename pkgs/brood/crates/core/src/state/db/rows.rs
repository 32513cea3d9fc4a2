//! Reading a table whose rows hold JSON.

/// One row that cannot be read must not put all the others out of reach.
pub struct Rows<T> {
    pub readable: Vec<T>,
    /// The names or ids of those that are damaged, or from a later release. They are left as they are.
    pub unreadable: Vec<String>,
}

impl<T> Rows<T> {
    /// Takes each row after its name. `what` says what a row stands for, for the warning.
    pub(super) fn sort(what: &str, rows: Vec<(String, serde_json::Result<T>)>) -> Self {
        let mut sorted = Self { readable: Vec::new(), unreadable: Vec::new() };
        for (name, row) in rows {
            match row {
                Ok(row) => sorted.readable.push(row),
                Err(error) => {
                    tracing::warn!(
                        "the {what} {name} is left as it is, since its record cannot be read: {error}"
                    );
                    sorted.unreadable.push(name);
                }
            }
        }
        sorted
    }
}
