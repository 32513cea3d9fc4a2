//! The command line of `brood checkpoints`.

use super::help::JSON;
use clap::Subcommand;

#[derive(Subcommand)]
pub enum CheckpointsAction {
    /// List a sandbox's checkpoints and undo steps, oldest first
    Ls {
        id: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Remove checkpoints; an undo step takes the older undo steps along
    Rm {
        id: String,
        /// Their ids or names
        #[arg(required = true, value_name = "CHECKPOINT")]
        checkpoints: Vec<String>,
    },
}
