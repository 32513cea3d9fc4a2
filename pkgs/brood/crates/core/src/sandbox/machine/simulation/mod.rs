//! Takes the machine through seeded runs of requests, failures, crashes and races, and checks that nothing is lost.
//!
//! [`world`] is what outlives a daemon, [`daemon`] carries out the machine's actions on it one at a time, and
//! [`scenario`] decides what happens between any two of them.

mod daemon;
mod scenario;
mod world;
