//! How a failure gets the number of its line.

use crate::plan::Error;

/// A failure that does not yet have its line.
pub type Outcome<T = ()> = Result<T, String>;

pub trait At<T> {
    fn at(self, line: usize) -> Result<T, Error>;
}

impl<T> At<T> for Outcome<T> {
    fn at(self, line: usize) -> Result<T, Error> {
        self.map_err(|message| Error { line: Some(line), message })
    }
}

impl Error {
    /// An error of the whole file, with no line.
    pub(crate) fn whole(message: String) -> Self {
        Self { line: None, message }
    }
}
