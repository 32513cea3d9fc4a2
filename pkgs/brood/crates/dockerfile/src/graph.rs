//! Works out what each stage starts and copies from, and which stages a target needs.

use crate::instruction::Instruction;
use crate::limits::{self, Budget};
use crate::outcome::{At, Outcome};
use crate::plan::{Base, Error};
use crate::scope::Scope;
use crate::sections::{ParsedFile, Section};
use crate::text::show;
use brood_api::Env;

pub struct Graph {
    /// The automatic arguments, and those declared before the first FROM.
    pub globals: Env,
    /// For each stage of the file, what it uses and on which line, its base first. A stage is given by its
    /// place in the file.
    pub uses: Vec<Vec<(usize, Base)>>,
    /// The stages that the target needs, each after the ones that it uses.
    pub order: Vec<usize>,
    pub images: Vec<(usize, String)>,
}

impl Graph {
    pub fn new(
        file: &ParsedFile,
        args: &Env,
        target: Option<&str>,
        budget: &mut Budget,
    ) -> Result<Self, Error> {
        for (name, value) in args {
            if value.len() > limits::WORD || value.contains('\0') {
                let name = show(name);
                let limit = limits::WORD >> 10;
                return Err(Error::whole(format!(
                    "the build argument {name} is over {limit} KiB or holds a NUL"
                )));
            }
        }
        let sections = &file.sections;
        let target = match target.filter(|name| !name.is_empty()) {
            None => sections.len() - 1,
            Some(name) => named(sections, name).ok_or_else(|| unknown_target(sections, name))?,
        };
        let variables = automatic(sections[target].name.as_deref().unwrap_or("default"), args);
        let mut scope = Scope { variables, escape: file.escape, budget };
        for (line, declared) in &file.globals {
            scope.declare(declared, args, &Env::new()).at(*line)?;
        }
        let mut uses = Vec::new();
        for (index, section) in sections.iter().enumerate() {
            let mut used =
                vec![(section.line, base(section, &sections[..index], &mut scope).at(section.line)?)];
            for entry in &section.entries {
                if let Instruction::Copy(request) = &entry.instruction
                    && let Some(from) = &request.from
                {
                    used.push((entry.line, source(from, sections).at(entry.line)?));
                }
            }
            uses.push(used);
        }
        // The other stages are visited only to find cycles.
        let mut order = Vec::new();
        visit(target, &uses, &mut Vec::new(), &mut order)?;
        let needed = order.len();
        (0..uses.len()).try_for_each(|index| visit(index, &uses, &mut Vec::new(), &mut order))?;
        order.truncate(needed);
        let images = images(&uses, &order)?;
        Ok(Self { globals: scope.variables, uses, order, images })
    }
}

pub fn automatic(target: &str, args: &Env) -> Env {
    let parts =
        [("PLATFORM", "linux/amd64"), ("OS", "linux"), ("OSVERSION", ""), ("ARCH", "amd64"), ("VARIANT", "")];
    let platforms =
        ["BUILD", "TARGET"].map(|side| parts.map(|(part, value)| (format!("{side}{part}"), value)));
    let all = platforms.into_iter().flatten().chain([("TARGETSTAGE".into(), target)]);
    all.map(|(name, value)| (name.clone(), args.get(&name).map_or(value, String::as_str).into())).collect()
}

fn named(sections: &[Section], name: &str) -> Option<usize> {
    sections
        .iter()
        .position(|section| section.name.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(name)))
}

fn unknown_target(sections: &[Section], name: &str) -> Error {
    let names: Vec<_> = sections.iter().filter_map(|section| section.name.as_deref()).collect();
    let instead = match names.is_empty() {
        true => "name one with FROM IMAGE AS NAME".into(),
        false => format!("choose from {}", crate::text::clip(&names.join(", "), 400)),
    };
    Error::whole(format!("no stage is named `{}`; {instead}", show(name)))
}

fn base(section: &Section, earlier: &[Section], scope: &mut Scope) -> Outcome<Base> {
    if let Some(platform) = &section.platform {
        let platform = scope.word(platform)?.to_ascii_lowercase();
        let processor = platform.strip_prefix("linux/").unwrap_or(&platform);
        if !matches!(processor, "linux" | "amd64" | "amd64/v1" | "x86_64" | "x86-64") {
            return Err(format!("the platform `{}` is not supported; use linux/amd64", show(&platform)));
        }
    }
    let name = scope.word(&section.image)?;
    if name.is_empty() {
        return Err(format!(
            "`{}` comes out empty; give it a value in an ARG before the first FROM",
            show(&section.image)
        ));
    }
    Ok(stage_or_image(&name, earlier))
}

fn source(from: &str, sections: &[Section]) -> Outcome<Base> {
    if !from.bytes().all(|byte| byte.is_ascii_digit()) {
        return Ok(stage_or_image(from, sections));
    }
    let index = from.parse().ok().filter(|&index| index < sections.len());
    index.map(Base::Stage).ok_or_else(|| format!("there is no stage {}; they are counted from 0", show(from)))
}

fn stage_or_image(name: &str, sections: &[Section]) -> Base {
    match named(sections, name) {
        Some(index) => Base::Stage(index),
        None if name == "scratch" => Base::Scratch,
        None => Base::Image(name.into()),
    }
}

/// It goes no deeper than there are stages.
fn visit(
    index: usize,
    uses: &[Vec<(usize, Base)>],
    path: &mut Vec<usize>,
    order: &mut Vec<usize>,
) -> Result<(), Error> {
    if order.contains(&index) {
        return Ok(());
    }
    path.push(index);
    for (line, base) in &uses[index] {
        let Base::Stage(other) = base else { continue };
        if path.contains(other) {
            return Err("this makes a stage depend on itself; use only earlier stages".into()).at(*line);
        }
        visit(*other, uses, path, order)?;
    }
    path.pop();
    order.push(index);
    Ok(())
}

fn images(uses: &[Vec<(usize, Base)>], order: &[usize]) -> Result<Vec<(usize, String)>, Error> {
    let mut images: Vec<(usize, String)> = Vec::new();
    for (line, base) in (0..uses.len()).filter(|index| order.contains(index)).flat_map(|index| &uses[index]) {
        if let Base::Image(name) = base
            && images.iter().all(|(_, known)| known != name)
        {
            if images.len() == limits::IMAGES {
                return Err(format!("the build uses over {} images; split it", limits::IMAGES)).at(*line);
            }
            images.push((*line, name.clone()));
        }
    }
    Ok(images)
}
