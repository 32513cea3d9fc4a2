//! COPY and ADD.

use crate::outcome::Outcome;
use crate::plan::{Base, Copy};
use crate::read::{self, Document, Word};
use crate::scope::Scope;
use crate::text::show;
use crate::words::{self, Flags};
use crate::{expand, limits};

/// Its words are not yet expanded.
pub struct Request {
    pub from: Option<String>,
    sources: Vec<String>,
    documents: Vec<Document>,
    destination: String,
    chown: Option<String>,
    chmod: Option<String>,
    unpack: bool,
}

impl Request {
    pub fn parse(
        keyword: &str,
        text: &str,
        flags: &mut Flags,
        documents: Vec<Document>,
        escape: char,
    ) -> Outcome<Self> {
        let mut given = |name| flags.one(name).map(|value| value.filter(|value| !value.is_empty()));
        let from = given("from")?;
        let chown = given("chown")?;
        let chmod = given("chmod")?;
        // It is about how layers are cached.
        flags.switch("link")?;
        let unpack = keyword == "ADD" && flags.switch("unpack")?.unwrap_or(true);
        let mut paths: Vec<_> = match words::json(text)? {
            Some(paths) => paths.into_iter().map(Some).collect(),
            None if text.starts_with("[\"") || text.starts_with("['") => {
                return Err(r#"this is not valid JSON; write ["SOURCE", "DESTINATION"]"#.into());
            }
            None => (read::with_openers(text, escape).into_iter())
                .map(|word| if let Word::Plain(path) = word { Some(path.into()) } else { None })
                .collect(),
        };
        let Some(destination) = paths.pop().flatten().filter(|_| !paths.is_empty()) else {
            return Err(format!("{keyword} needs a source and then a destination"));
        };
        let sources: Vec<String> = paths.into_iter().flatten().collect();
        sources.iter().try_for_each(|source| check_local(&words::unquote(source, escape)))?;
        if from.as_ref().is_some_and(|from| from.contains('$')) {
            return Err("--from takes no variable; name a stage with FROM $VARIABLE AS NAME".into());
        }
        chmod.as_deref().filter(|text| !text.contains('$')).map(mode).transpose()?;
        let is_name = |name: &str| !name.contains('/') && !matches!(name, "." | "..");
        if let Some(document) = documents.iter().find(|document| !is_name(&document.name)) {
            return Err(format!("`{}` cannot name a file; use a word such as EOF", show(&document.name)));
        }
        Ok(Self { from, sources, documents, destination, chown, chmod, unpack })
    }

    pub fn expand(&self, from: Option<Base>, workdir: &str, scope: &mut Scope) -> Outcome<Copy> {
        let mut sources = Vec::new();
        for source in &self.sources {
            let source = scope.word(source)?;
            check_local(&source)?;
            let path = absolute("/", &source)?;
            sources.push(if path == "/" { ".".into() } else { path[1..].into() });
        }
        let mut inline = Vec::new();
        for Document { name, content, quoted } in &self.documents {
            let content = match quoted {
                true => content.clone(),
                false => expand::document(content, &scope.variables, scope.budget)?,
            };
            inline.push((name.clone(), content));
        }
        let written = scope.word(&self.destination)?;
        let mut destination = absolute(workdir, &written)?;
        if matches!(written.rsplit('/').next(), Some("" | "." | "..")) && destination != "/" {
            destination.push('/');
        }
        scope.budget.keep([&destination])?;
        let mut flag = |text: &Option<String>| {
            scope
                .word(text.as_deref().unwrap_or_default())
                .map(|text| Some(text).filter(|text| !text.is_empty()))
        };
        let chown = flag(&self.chown)?;
        let chmod = flag(&self.chmod)?.as_deref().map(mode).transpose()?;
        Ok(Copy { from, sources, inline, destination, chown, chmod, unpack: self.unpack })
    }
}

fn check_local(source: &str) -> Outcome {
    let scp = source.starts_with("git@") && source.contains(':');
    if scp || ["http://", "https://", "git://", "ssh://"].iter().any(|scheme| source.starts_with(scheme)) {
        // The address is not shown, since it may hold a token.
        return Err(
            "a URL or git address as a source is not supported; download in a RUN, with curl or git".into()
        );
    }
    Ok(())
}

fn mode(text: &str) -> Outcome<u32> {
    let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o7777 && !text.starts_with('+'));
    mode.ok_or_else(|| {
        format!("--chmod={} is not supported; give the mode in octal, such as 755", show(text))
    })
}

/// Without `.`, `..` or a last slash. A `..` at the root stays there.
pub fn absolute(folder: &str, path: &str) -> Outcome<String> {
    let mut parts = Vec::new();
    for part in (if path.starts_with('/') { "" } else { folder }).split('/').chain(path.split('/')) {
        match part {
            "" | "." => {}
            ".." => drop(parts.pop()),
            _ => parts.push(part),
        }
    }
    let path = format!("/{}", parts.join("/"));
    limits::fits(path.len(), limits::WORD).map(|()| path)
}
