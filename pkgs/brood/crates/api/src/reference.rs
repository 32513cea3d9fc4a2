//! `TRANSPORT:PATH[:TAG]`, as skopeo and Podman write it.

use crate::name::Name;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Oci,
    OciArchive,
    DockerArchive,
}

const NAMES: [(&str, Transport); 3] = [
    ("oci", Transport::Oci),
    ("oci-archive", Transport::OciArchive),
    ("docker-archive", Transport::DockerArchive),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub transport: Transport,
    pub path: PathBuf,
    /// Picks one of several images.
    pub tag: Option<String>,
}

/// Where an image is.
#[derive(Clone, Debug, PartialEq)]
pub enum Location {
    Path(Reference),
    Registry(Name),
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once(':').is_some_and(|(first, _)| NAMES.iter().any(|(known, _)| *known == first)) {
            true => text.parse().map(Self::Path),
            false => text.parse().map(Self::Registry),
        }
    }
}

impl FromStr for Reference {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut parts = text.splitn(3, ':');
        let name = parts.next();
        let Some(&(_, transport)) = NAMES.iter().find(|(known, _)| Some(*known) == name) else {
            return Err(format!("{text:?} is not oci:DIR, oci-archive:FILE or docker-archive:FILE"));
        };
        let path = parts.next().unwrap_or_default();
        if path.is_empty() {
            return Err(format!("{text:?} names no path"));
        }
        Ok(Self {
            transport,
            path: path.into(),
            tag: parts.next().filter(|tag| !tag.is_empty()).map(String::from),
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (name, _) = NAMES.iter().find(|(_, known)| *known == self.transport).ok_or(fmt::Error)?;
        write!(f, "{name}:{}", self.path.display())?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))
    }
}
