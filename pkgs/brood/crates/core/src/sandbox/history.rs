//! The order in which sandboxes ended, so that the oldest are forgotten.
//!
//! Each key has lists of its own, so that it cannot crowd out another's idempotency keys. Kept sandboxes have a list to
//! themselves, so that runs cannot crowd them out.

use std::collections::{HashMap, VecDeque};

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct List {
    pub owner: Option<String>,
    pub is_kept: bool,
}

/// The ids of ended sandboxes, oldest first in each list.
#[derive(Default)]
pub struct History(HashMap<List, VecDeque<String>>);

impl History {
    /// Adds an id to a list, and returns the ids that it crowds out.
    pub fn add(&mut self, list: List, id: String, limit: usize) -> Vec<String> {
        let ids = self.0.entry(list).or_default();
        ids.push_back(id);
        ids.drain(..ids.len().saturating_sub(limit)).collect()
    }

    pub fn remove(&mut self, list: List, id: &str) {
        for list in [List { owner: None, ..list.clone() }, list] {
            if let Some(ids) = self.0.get_mut(&list) {
                ids.retain(|other| other != id);
            }
        }
    }

    /// What keys that are gone have left joins the host's own lists, and is the first to go from them.
    pub fn retire(&mut self, is_gone: impl Fn(&str) -> bool) {
        let retired: Vec<_> =
            self.0.extract_if(|list, _| list.owner.as_deref().is_some_and(&is_gone)).collect();
        for (list, mut ids) in retired {
            let own = self.0.entry(List { owner: None, ..list }).or_default();
            ids.append(own);
            *own = ids;
        }
    }
}

#[test]
fn a_key_crowds_out_only_its_own_and_a_revoked_ones_do_not_stay_for_ever() {
    let list = |owner: Option<&str>| List { owner: owner.map(Into::into), is_kept: true };
    let mut history = History::default();
    assert!(history.add(list(Some("ann")), "anns".into(), 2).is_empty());
    let flood = (0..5).flat_map(|number| history.add(list(Some("bob")), number.to_string(), 2));
    assert_eq!(flood.collect::<Vec<_>>(), ["0", "1", "2"]);

    assert!(history.add(list(None), "first".into(), 2).is_empty());
    history.retire(|owner| owner == "ann");
    assert_eq!(history.add(list(None), "second".into(), 2), ["anns"]);
}
