//! Cutting a listing into pages.

use crate::http::Answer;
use axum::Json;
use axum::response::{IntoResponse, Response};
use brood_core::refuse;
use serde::Serialize;

const DEFAULT_PAGE: usize = 100;
const MAX_PAGE: usize = 1000;

/// A page begins after an item, not at a number, so that no item is missed when others are removed meanwhile.
#[derive(Default)]
pub struct Paging {
    pub after: Option<String>,
    pub limit: Option<usize>,
    pub is_descending: bool,
    /// Another host has items beyond the full page that it sent.
    pub has_more: bool,
}

impl Paging {
    /// Answers with one page. Each item comes with its position, which gives the order. A position must be unique
    /// and visible ASCII, because the last one goes into a header as the token for the next page.
    pub fn answer<T: Serialize>(self, mut items: Vec<(String, T)>) -> Answer<Response> {
        let limit = self.limit.unwrap_or(DEFAULT_PAGE);
        if !(1..=MAX_PAGE).contains(&limit) {
            refuse!(BadRequest, "the limit is {limit}, and must be 1 to {MAX_PAGE}");
        }
        let order = |a: &String, b: &String| if self.is_descending { b.cmp(a) } else { a.cmp(b) };
        if let Some(after) = &self.after {
            items.retain(|(position, _)| order(position, after).is_gt());
        }
        items.sort_by(|(a, _), (b, _)| order(a, b));

        let has_next_page = self.has_more || items.len() > limit;
        let last = items.get(limit - 1).filter(|_| has_next_page);
        let next_token = last.map(|(position, _)| [("x-next-token", position.clone())]);
        let page: Vec<_> = items.into_iter().take(limit).map(|(_, item)| item).collect();
        Ok((next_token, Json(page)).into_response())
    }
}
