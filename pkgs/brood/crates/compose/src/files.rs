//! Finding a project's files, its variables and its name.

use crate::options::Options;
use crate::variables::Variables;
use crate::{env_file, merge, text_file, yaml};
use brood_api::Env;
use serde_json::Value;
use std::path::{Path, PathBuf};

const MAX_NAME_BYTES: usize = 63;
const NAMES: [&str; 4] = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];

pub struct Sources {
    pub files: Vec<PathBuf>,
    directory: PathBuf,
    pub variables: Variables,
}

impl Sources {
    /// There may be no files.
    pub fn find(options: &Options) -> Result<Self, String> {
        let here = &options.current_directory;
        let given = options.project_directory.as_ref().map(|folder| here.join(folder));
        let start = given.as_ref().unwrap_or(here);
        let mut files: Vec<_> = options.files.iter().map(|file| here.join(file)).collect();
        if files.is_empty() {
            files = match variables(options, start)?.setting("COMPOSE_FILE") {
                Some(list) => list.split(':').map(|file| here.join(file)).collect(),
                None => start.ancestors().find_map(usual_files).unwrap_or_default(),
            };
        }
        let directory = given.as_deref().or(files.first().and_then(|file| file.parent())).unwrap_or(here);
        let directory = tidy(directory);
        Ok(Self { variables: variables(options, &directory)?, files, directory })
    }

    /// Every file's paths are from the project's folder.
    pub fn path(&self, path: &Path) -> PathBuf {
        match (path.strip_prefix("~"), self.variables.setting("HOME")) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest),
            _ => self.directory.join(path).components().collect(),
        }
    }

    /// Of all the files, with their variables still in them.
    pub fn documents(&self) -> Result<Vec<Value>, String> {
        if self.files.is_empty() {
            let folder = self.directory.display();
            let names = NAMES.join(", ");
            return Err(format!("none of {names} is in {folder} or above it; name a file with -f"));
        }
        let mut documents = Vec::new();
        for file in &self.files {
            let found =
                yaml::parse(&text_file::read(file)?).map_err(|why| format!("{}: {why}", file.display()))?;
            if !found.iter().all(Value::is_object) {
                return Err(format!("{}: expected a map with the key services", file.display()));
            }
            documents.extend(found);
        }
        Ok(documents)
    }

    /// The files' documents as one, or every error in their variables.
    pub fn merged(&self, documents: Vec<Value>) -> Result<Value, Vec<String>> {
        let mut tree = Value::Null;
        let mut errors = Vec::new();
        for mut document in documents {
            merge::clear(&mut tree, &mut document);
            self.variables.expand_tree(&mut document, "", &mut errors);
            merge::normalise(&mut document);
            merge::merge(&mut tree, document, &[]);
        }
        if errors.is_empty() { Ok(tree) } else { Err(errors) }
    }

    /// `documents` is called only if the name has to come from the files.
    pub fn name(
        &self,
        options: &Options,
        documents: impl FnOnce() -> Result<Vec<Value>, String>,
    ) -> Result<String, String> {
        if let Some(name) = options.name.as_deref().or(self.variables.setting("COMPOSE_PROJECT_NAME")) {
            return check_name(name);
        }
        let written = documents()?.iter().rev().find_map(|it| it["name"].as_str().map(String::from));
        let written = self.variables.expand(&written.unwrap_or_default(), &Env::new());
        let mut name = written.map_err(|why| format!("name: {why}"))?;
        if name.is_empty() {
            name = self.directory.file_name().unwrap_or_default().to_string_lossy().into();
        }
        let plain = name.to_ascii_lowercase().replace(|c| !is_plain(c), "");
        check_name(Some(plain.trim_start_matches(['_', '-'])).filter(|it| !it.is_empty()).unwrap_or(&name))
    }
}

fn is_plain(c: char) -> bool {
    matches!(c, 'a'..='z' | '0'..='9' | '_' | '-')
}

pub fn check_name(name: &str) -> Result<String, String> {
    if (1..=MAX_NAME_BYTES).contains(&name.len())
        && name.chars().all(is_plain)
        && !name.starts_with(['_', '-'])
    {
        return Ok(name.into());
    }
    Err(format!(
        "{name:?} is not a project name: 1 to {MAX_NAME_BYTES} of a-z, 0-9, '_' and '-', starting with a letter or digit; give one with -p"
    ))
}

/// Without `..`, so that it has a name. Links stay, since the name is the one that the user knows.
fn tidy(folder: &Path) -> PathBuf {
    folder.components().fold(PathBuf::new(), |mut path, part| {
        match part {
            std::path::Component::ParentDir => _ = path.pop(),
            _ => path.push(part),
        }
        path
    })
}

/// The folder's Compose file, and its override file if it has one.
fn usual_files(folder: &Path) -> Option<Vec<PathBuf>> {
    let first =
        |names: [String; 4]| names.map(|name| folder.join(name)).into_iter().find(|path| path.is_file());
    let file = first(NAMES.map(String::from))?;
    Some([file].into_iter().chain(first(NAMES.map(|name| name.replace('.', ".override.")))).collect())
}

/// Ours, over those of `--env-file`, or else of the folder's `.env`.
fn variables(options: &Options, folder: &Path) -> Result<Variables, String> {
    let mut files: Vec<_> =
        options.env_files.iter().map(|file| options.current_directory.join(file)).collect();
    if files.is_empty() {
        // Python's virtual environments are folders of that name.
        files.extend(Some(folder.join(".env")).filter(|path| path.is_file()));
    }
    let mut variables = Variables::new(options.environment.clone());
    let mut env = Env::new();
    files.iter().try_for_each(|file| env_file::read(file, &variables, &mut env))?;
    env.append(&mut variables.values);
    variables.values = env;
    Ok(variables)
}
