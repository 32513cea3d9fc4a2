//! The arguments of `cp` and `file`.

use super::help::JSON;
use super::values::mode;
use clap::{Args, Subcommand};
use std::path::PathBuf;

const USER: &str = "Act as this NAME or UID, optionally with :GROUP or :GID [default: the image's]";

#[derive(Args)]
pub struct CopyOptions {
    /// A local path, ID:PATH, or - for a tar on standard input; end a folder with /. for its contents
    #[arg(value_name = "SRC")]
    pub source: PathBuf,
    /// ID:PATH, a local path, or - for a tar on standard output; write a local a:b as ./a:b
    #[arg(value_name = "DST")]
    pub destination: PathBuf,
    #[arg(short, long, help = USER)]
    pub user: Option<String>,
    /// Show no progress
    #[arg(short, long)]
    pub quiet: bool,
}

#[derive(Args)]
pub struct FileOptions {
    #[arg(short, long, global = true, help = USER)]
    pub user: Option<String>,
    #[command(subcommand)]
    pub action: FileAction,
}

#[derive(Subcommand)]
pub enum FileAction {
    /// List a folder
    Ls {
        id: String,
        #[arg(default_value = ".")]
        path: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Describe a file, folder or link
    Stat {
        id: String,
        path: String,
        /// Describe what a link points to
        #[arg(short = 'L', long)]
        follow: bool,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Print files
    Cat {
        id: String,
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Replace a file with standard input, making its parent folders
    Write {
        id: String,
        path: String,
        /// In octal, such as 755
        #[arg(long, value_parser = mode)]
        mode: Option<u32>,
    },
    /// Make folders, with their parents
    Mkdir {
        id: String,
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
    },
    /// Rename a file or folder
    Mv {
        id: String,
        from: String,
        /// The new path itself; a file that is there is replaced
        to: String,
    },
    /// Remove files and empty folders
    Rm {
        id: String,
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<String>,
        /// Remove folders with all that they hold
        #[arg(short, long)]
        recursive: bool,
        /// Ignore what does not exist
        #[arg(short, long)]
        force: bool,
    },
    /// Print changes, until interrupted; none is missed after the first line
    Watch {
        id: String,
        path: String,
        /// Also in the folders below
        #[arg(short, long)]
        recursive: bool,
        /// Print one JSON object to a line
        #[arg(long)]
        json: bool,
    },
}
