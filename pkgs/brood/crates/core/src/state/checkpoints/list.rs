//! One sandbox's checkpoints, and the rules for which of them stay.

use crate::error::{Error, Result};
use brood_api::ErrorCode;
use serde::{Deserialize, Serialize};

/// The most that a sandbox's owner can take. Undo steps do not count.
pub const MAX_CHECKPOINTS: usize = 32;
/// A further undo step takes the place of the oldest.
const MAX_UNDO_STEPS: usize = 16;

/// A checkpoint's record. Later releases read it, so new fields need defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: String,
    pub name: Option<String>,
    /// It is later than that of each earlier checkpoint and pause, even if the host's date has gone back.
    pub created_at: String,
    /// Only an undo step has it: what the sandbox was about to do.
    pub before: Option<String>,
    /// The undo step that was the newest when this was taken.
    pub previous_undo_step: Option<String>,
    /// The room that it takes beyond the checkpoint `measured_after`.
    pub bytes: u64,
    pub measured_after: Option<String>,
}

impl Checkpoint {
    pub fn is_undo_step(&self) -> bool {
        self.before.is_some()
    }

    /// Returns the name that its files have in `saved/` while it is the last pause of the sandbox `sandbox_id`.
    pub fn saved_name(&self, sandbox_id: &str) -> String {
        format!("{sandbox_id}-{}", self.id)
    }

    pub fn describe(&self) -> brood_api::Checkpoint {
        let Self { id, name, created_at, before, bytes, .. } = self.clone();
        brood_api::Checkpoint { id, name, created_at, before, bytes }
    }
}

/// Oldest first.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Checkpoints(pub(super) Vec<Checkpoint>);

impl std::ops::Deref for Checkpoints {
    type Target = [Checkpoint];

    fn deref(&self) -> &[Checkpoint] {
        &self.0
    }
}

impl FromIterator<Checkpoint> for Checkpoints {
    fn from_iter<I: IntoIterator<Item = Checkpoint>>(checkpoints: I) -> Self {
        let mut all = Vec::from_iter(checkpoints);
        all.sort_by(|a, b| a.created_at.cmp(&b.created_at));
        Self(all)
    }
}

impl Checkpoints {
    pub fn bytes(&self) -> u64 {
        self.iter().map(|checkpoint| checkpoint.bytes).sum()
    }

    pub fn find(&self, id_or_name: &str) -> Result<&Checkpoint> {
        let is_meant = |it: &&Checkpoint| it.id == id_or_name || it.name.as_deref() == Some(id_or_name);
        self.iter().find(is_meant).ok_or_else(|| {
            let message = format!("there is no checkpoint {id_or_name:?}; `brood checkpoints ls` lists them");
            Error::new(ErrorCode::NotFound, message)
        })
    }

    /// Returns those that the sandbox's owner asked for.
    pub fn explicit(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.iter().filter(|checkpoint| !checkpoint.is_undo_step())
    }

    pub fn undo_steps(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.iter().filter(|checkpoint| checkpoint.is_undo_step())
    }

    /// Returns the ids that `other` lacks.
    pub fn missing_from(&self, other: &Self) -> Vec<String> {
        let missing = self.iter().filter(|ours| other.iter().all(|theirs| theirs.id != ours.id));
        missing.map(|checkpoint| checkpoint.id.clone()).collect()
    }

    /// Adds the newest. The oldest undo step may have to go for it.
    pub fn with(&self, new: Checkpoint) -> Self {
        let mut all = self.clone();
        all.0.push(new);
        let newest_to_go = all.undo_steps().nth_back(MAX_UNDO_STEPS);
        newest_to_go.map_or_else(|| all.clone(), |step| all.without(step))
    }

    /// An undo step takes the older ones along, since no undo may revert two steps at once.
    pub fn without(&self, gone: &Checkpoint) -> Self {
        let goes_along =
            |it: &Checkpoint| gone.is_undo_step() && it.is_undo_step() && it.created_at < gone.created_at;
        self.filtered(|it| it.id != gone.id && !goes_along(it))
    }

    /// Keeps only the undo steps that led to `target`, so that an undo goes on backwards from there.
    ///
    /// The undo steps always form one chain, since those that leave it go here. So if the step before `target` is still
    /// there, then all older ones led to it too.
    pub fn after_rollback_to(&self, target: &Checkpoint) -> Self {
        let previous = self.undo_steps().find(|step| target.previous_undo_step.as_ref() == Some(&step.id));
        self.filtered(|it| {
            !it.is_undo_step() || previous.is_some_and(|step| it.created_at <= step.created_at)
        })
    }

    fn filtered(&self, stays: impl Fn(&Checkpoint) -> bool) -> Self {
        Self(self.iter().filter(|checkpoint| stays(checkpoint)).cloned().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Lower-case letters are undo steps, and the others are explicit checkpoints.
    fn take(mut list: Checkpoints, letters: &str) -> Checkpoints {
        for letter in letters.chars() {
            let previous_undo_step = list.undo_steps().next_back().map(|step| step.id.clone());
            list = list.with(Checkpoint {
                id: letter.into(),
                created_at: letter.to_ascii_lowercase().into(),
                before: letter.is_lowercase().then(|| "a command".into()),
                previous_undo_step,
                ..Checkpoint::default()
            });
        }
        list
    }

    fn ids(list: &Checkpoints) -> String {
        list.iter().map(|checkpoint| checkpoint.id.as_str()).collect()
    }

    fn roll_back(list: &Checkpoints, id: &str) -> Checkpoints {
        list.after_rollback_to(list.find(id).unwrap())
    }

    #[test]
    fn only_undo_steps_are_crowded_out() {
        assert_eq!(ids(&take(Checkpoints::default(), "AbcdefghijklmnopqRst")), "AdefghijklmnopqRst");
    }

    #[test]
    fn an_undo_never_leads_to_a_state_that_the_present_one_did_not_come_from() {
        let list = take(Checkpoints::default(), "abCdEf");
        assert_eq!(ids(&roll_back(&list, "f")), "abCdE");
        let list = take(roll_back(&list, "C"), "g");
        assert_eq!(ids(&list), "abCEg");
        assert_eq!(ids(&roll_back(&list, "E")), "CE");
    }

    #[test]
    fn a_removed_undo_step_takes_the_older_ones_along() {
        let list = take(Checkpoints::default(), "aBcd");
        assert_eq!(ids(&list.without(list.find("c").unwrap())), "Bd");
        assert_eq!(ids(&list.without(list.find("B").unwrap())), "acd");
    }
}
