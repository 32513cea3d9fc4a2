//! A sandbox's life, as a pure state machine. Events and a clock go in, and actions come out.
//!
//! ```text
//!            ┌──────── failed ────────┐              ┌────────── failed ─────────┐
//!            v                        │              v                           │
//! create ─> Running ──── pause ───> Saving ──────> Paused ──── resume ────> Resuming ──> Running
//!            │  │                                    ^
//!            │  └─── its VM crashed, and it has a last pause or a checkpoint to go back to
//!            │
//!            └─── its VM ended ───> Closing ───> Ended
//!
//! Running, Paused or Ended ─── remove ───> Gone      (by way of WritingOut, if it writes to volumes)
//! Running ─── a new timeout or network ───> Amending ───> Running
//! Running or Paused ─── a change to its records alone ───> Recording ───> the same again
//! Running or Paused ─── a checkpoint is taken or removed ───> Checkpointing ───> the same again
//! Running ─── roll back ───> RollingBack ───> Resuming ───> Running
//! Paused ─── roll back ───> RollingBack ───> Paused      (and on to Resuming, if it was interrupted)
//! ```
//!
//! `Running`, `Paused` and `Ended` are the states that clients see and that are stored. In each of the others, the
//! machine waits for the outcome of exactly one [`Step`].
//!
//! Requests take turns, in the order of their arrival. A removal goes before them all. It cuts short a save, a
//! checkpoint or an amendment, since a guest could hold those up. It waits for a resume or a rollback, which
//! `ready_timeout` bounds.
//!
//! The database decides whether a sandbox is paused. The guest stands still from before it is saved until its row says
//! paused, and from when it is loaded until its row says running. So whenever a daemon dies, the next one finds either
//! files that are current, or a worker to let go on.

mod adoption;
mod amending;
mod checkpointing;
mod ending;
mod lifecycle;
mod messages;
mod pausing;
mod resuming;
mod retention;
mod rolling_back;
#[cfg(test)]
mod samples;
#[cfg(test)]
mod simulation;
mod state;
#[cfg(test)]
mod tests;
mod transition;

pub use adoption::{Found, FoundWorker};
pub use lifecycle::Machine;
pub use messages::{
    Action, Activity, Amendment, Announcement, Chore, Event, NewCheckpoint, Outcome, Pauser, Request,
    Resumer, Step, Ticket,
};
