//! The command line of `brood code`.

use super::commands::EnvOptions;
use super::help::JSON;
use super::sandboxes::NetworkOptions;
use super::values::milliseconds;
use brood_api::INTERPRETER_TEMPLATE;
use clap::Args;
use std::path::PathBuf;

#[derive(Args)]
pub struct CodeOptions {
    /// By default, standard input
    pub code: Option<String>,
    /// python, javascript or bash [default: that of the context, or else python]
    #[arg(short, long)]
    pub language: Option<String>,
    /// Run it in this sandbox, which keeps its state from one cell to the next [default: a fresh one]
    #[arg(short, long, value_name = "ID", conflicts_with_all = ["template", "NetworkOptions"])]
    pub sandbox: Option<String>,
    /// The template of the fresh sandbox
    #[arg(long, default_value = INTERPRETER_TEMPLATE, value_name = "NAME")]
    pub template: String,
    /// The state to run in, which is made if it is new [default: one for each language]
    #[arg(long, requires = "sandbox", value_name = "NAME")]
    pub context: Option<String>,
    /// Empty the context first
    #[arg(long, requires = "sandbox")]
    pub restart: bool,
    #[command(flatten)]
    pub env: EnvOptions,
    /// Interrupt the cell after this long, such as 30 or 500ms or 2m, and exit 124
    #[arg(long, value_parser = milliseconds, value_name = "TIME")]
    pub timeout: Option<u64>,
    /// Save charts and other images in this folder, and print their paths
    #[arg(long, conflicts_with = "json", value_name = "DIR")]
    pub images: Option<PathBuf>,
    #[arg(long, help = JSON)]
    pub json: bool,
    #[command(flatten)]
    pub network: NetworkOptions,
}
