//! From a Dockerfile and its context to a root disk.
//!
//! Each step boots a VM on its base image's root and the writable disk that the step before it left. The last one's
//! files are then read out, and become a root disk like an image's.

mod build;
mod builder;
mod files;
mod machine;
mod options;
mod planning;
mod steps;

pub use build::build;
pub use options::{check, shape_of};
pub use steps::Steps;
