//! Completions and manual pages, both made from the arguments.

use crate::arguments::Arguments;
use crate::show;
use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;
use std::path::Path;
use std::{fs, io};

pub fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "brood", &mut script);
    show::pass_on(io::stdout(), &script)
}

pub fn pages(folder: Option<&Path>) -> Result<()> {
    let command = Arguments::command().disable_help_subcommand(true);
    if let Some(folder) = folder {
        let written = fs::create_dir_all(folder).and_then(|()| clap_mangen::generate_to(command, folder));
        return written.with_context(|| format!("cannot write the manual into {folder:?}"));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(command).render(&mut page)?;
    show::pass_on(io::stdout(), &page)
}
