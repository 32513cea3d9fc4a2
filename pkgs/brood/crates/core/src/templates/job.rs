//! One request for a template, with who waits for it and what it has been charged.

use super::progress::BuildProgress;
use super::recipe::Recipe;
use super::uploads::Uploaded;
use crate::error::Result;
use crate::host::keys::Caller;
use crate::host::quotas::{Amounts, Intent, Ledger, Reservation};
use crate::support::lock;
use brood_api::BuildTemplate;
use std::sync::Mutex;

pub struct BuildJob<'a> {
    pub request: BuildTemplate,
    /// The image, or a Dockerfile's context.
    pub upload: Option<Uploaded>,
    /// It stands in place of the Dockerfile's text and context.
    pub recipe: Option<Recipe>,
    pub caller: &'a Caller,
    pub progress: BuildProgress,
    ledger: &'a Ledger,
    /// They count against the caller's quotas until the template's true size is known.
    estimates: Mutex<Vec<Reservation>>,
}

impl<'a> BuildJob<'a> {
    pub fn new(
        request: BuildTemplate,
        caller: &'a Caller,
        progress: BuildProgress,
        ledger: &'a Ledger,
    ) -> Self {
        Self { request, upload: None, recipe: None, caller, progress, ledger, estimates: Mutex::default() }
    }

    pub fn reserve(&self, amounts: Amounts) -> Result<()> {
        let reservation = self.ledger.reserve(Intent::new(self.caller.owner().as_deref(), amounts))?;
        lock(&self.estimates).push(reservation);
        Ok(())
    }

    /// Charges the caller for so many bytes that are about to be written.
    pub fn charge(&self, bytes: u64) -> Result<()> {
        self.reserve(Amounts::storage(bytes >> 20))
    }

    pub fn drop_estimates(&self) {
        lock(&self.estimates).clear();
    }
}
