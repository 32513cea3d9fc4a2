//! The command line of `brood mcp`: what the person who starts the server allows. No tool can change it.

use super::sandboxes::NetworkOptions;
use super::values::milliseconds;
use clap::{Args, builder::RangedU64ValueParser};

#[derive(Args)]
#[group(id = "McpOptions")]
pub struct Options {
    /// The template of a sandbox for which the model names none
    #[arg(long, default_value = "base", value_name = "NAME")]
    pub template: String,
    /// The template of a sandbox that run_code makes
    #[arg(long, default_value = brood_api::INTERPRETER_TEMPLATE, value_name = "NAME")]
    pub code_template: String,
    /// The registries whose images the model may name; '' for none
    #[arg(long, default_value = "docker.io", value_delimiter = ',', value_name = "LIST")]
    pub registries: Vec<String>,
    /// Servers with the same scope share their sandboxes, and see no others
    #[arg(long, default_value = "default", value_name = "NAME")]
    pub scope: String,
    /// End a sandbox after this long, unless the model asks for another time
    #[arg(long, default_value = "1h", value_parser = milliseconds, value_name = "TIME")]
    pub timeout: u64,
    /// The longest that a sandbox may be given
    #[arg(long, default_value = "24h", value_parser = milliseconds, value_name = "TIME")]
    pub max_timeout: u64,
    /// How many sandboxes the scope may have at once
    #[arg(long, default_value_t = 16, value_name = "N")]
    pub max_sandboxes: usize,
    /// The most that one answer has of each output of a command, or of a file
    #[arg(long, default_value_t = 16 << 10, value_name = "BYTES")]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1 << 10..=16 << 20))]
    pub max_output: usize,
    #[command(flatten)]
    pub network: NetworkOptions,
}
