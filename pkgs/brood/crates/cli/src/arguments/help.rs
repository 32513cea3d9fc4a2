//! Lines of help that several subcommands share.

pub const JSON: &str = "Print JSON";

pub const NUMBER: &str = "The command's number, from `exec -d` or `ps`";
