//! Waiting for what happens in the background.

use std::fmt::Debug;
use std::time::{Duration, Instant};

/// It only ends a test that would otherwise hang.
pub const PATIENCE: Duration = Duration::from_secs(120);
const INTERVAL: Duration = Duration::from_millis(10);

/// Looks until the look succeeds. If it never does, the test fails with the last complaint.
#[track_caller]
pub fn eventually<T>(mut look: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match look() {
            Ok(value) => return value,
            Err(complaint) => assert!(Instant::now() < deadline, "{complaint}"),
        }
        std::thread::sleep(INTERVAL);
    }
}

#[track_caller]
pub fn until_some<T>(mut look: impl FnMut() -> Option<T>) -> T {
    eventually(|| look().ok_or_else(|| "it never happened".into()))
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    until_some(|| condition().then_some(()));
}

#[track_caller]
pub fn until_eq<T: PartialEq<U> + Debug, U: Debug>(mut look: impl FnMut() -> T, expected: U) {
    eventually(|| expect_eq("the value", &look(), &expected));
}

pub fn expect_eq<T: PartialEq<U> + Debug, U: Debug>(
    what: &str,
    found: &T,
    expected: &U,
) -> Result<(), String> {
    if found == expected { Ok(()) } else { Err(format!("{what}: found {found:?}, expected {expected:?}")) }
}
