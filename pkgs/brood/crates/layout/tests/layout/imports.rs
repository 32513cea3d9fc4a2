//! Works out which file of a crate uses which.
//!
//! A file imports the file that defines an item that it mentions, through any number of re-exports. Declaring a child
//! module is no import, and neither is re-exporting from one.
//!
//! A type's methods may be spread over files, so a call on `self` imports the file that defines the method. Calls on
//! other values go unseen, because only the compiler knows their types.

use crate::mentions::{Mention, Method};
use crate::parse::{Module, ModuleId, ROOT};
use std::collections::BTreeMap;
use std::fmt;

pub struct Import {
    pub from: String,
    pub to: String,
    pub item: String,
    /// Where `from` first mentions the item.
    pub line: usize,
}

impl fmt::Display for Import {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{} uses `{}` of {}", self.from, self.line, self.item, self.to)
    }
}

/// Where a path leads.
#[derive(Clone, PartialEq)]
enum Target {
    Module(ModuleId),
    /// An item that this module defines.
    Item(ModuleId, String),
}

pub fn between_files(modules: &[Module]) -> Vec<Import> {
    let mut resolver = Resolver { modules, in_progress: Vec::new() };
    let mut first_lines = BTreeMap::new();
    for (id, module) in modules.iter().enumerate() {
        let mut used = resolver.used_items(id);
        used.extend(resolver.used_methods(id));
        for UsedItem { home, name, line } in used {
            let first_line = first_lines.entry((&module.file, &modules[home].file, name)).or_insert(line);
            *first_line = line.min(*first_line);
        }
    }
    let across_files = first_lines.into_iter().filter(|((from, to, _), _)| from != to);
    across_files
        .map(|((from, to, item), line)| Import { from: from.clone(), to: to.clone(), item, line })
        .collect()
}

struct UsedItem {
    home: ModuleId,
    name: String,
    line: usize,
}

struct Resolver<'a> {
    modules: &'a [Module],
    /// The look-ups under way. Globs may import one another, so a look-up can lead back to itself.
    in_progress: Vec<(ModuleId, String)>,
}

impl Resolver<'_> {
    fn used_items(&mut self, id: ModuleId) -> Vec<UsedItem> {
        let mentions = &self.modules[id].mentions;
        let mut used = Vec::new();
        for Mention { path, line } in &mentions.paths {
            for target in self.resolve(id, path) {
                if let Target::Item(home, name) = target {
                    used.push(UsedItem { home, name, line: *line });
                }
            }
        }
        // A trait can be used without ever being named again, so a `use` counts by itself.
        for import in &mentions.uses {
            for target in self.resolve(id, &import.target.path) {
                let (home, name) = match target {
                    Target::Item(home, name) => (home, name),
                    Target::Module(home) if import.name.is_none() => (home, "*".into()),
                    Target::Module(_) => continue,
                };
                let is_reexport_from_child = import.is_public && self.is_within(home, id);
                if !is_reexport_from_child {
                    used.push(UsedItem { home, name, line: import.target.line });
                }
            }
        }
        used
    }

    fn used_methods(&mut self, id: ModuleId) -> Vec<UsedItem> {
        let modules = self.modules;
        let mut used = Vec::new();
        for Method { owner, name, line } in &modules[id].mentions.called_methods {
            let receiver = self.resolve(id, owner);
            let homes: Vec<ModuleId> =
                (0..modules.len()).filter(|home| self.defines_method(*home, &receiver, name)).collect();
            // `Device<Disk>` and `Device<Net>` may each have a method of one name. The caller then means its own.
            if receiver.is_empty() || homes.contains(&id) {
                continue;
            }
            for home in homes {
                used.push(UsedItem { home, name: format!("{}::{name}", owner.join("::")), line: *line });
            }
        }
        used
    }

    fn defines_method(&mut self, id: ModuleId, owner: &[Target], name: &str) -> bool {
        let mut methods = self.modules[id].mentions.defined_methods.iter();
        methods.any(|method| method.name == name && self.resolve(id, &method.owner) == owner)
    }

    fn is_within(&self, module: ModuleId, ancestor: ModuleId) -> bool {
        module == ancestor
            || self.modules[module].parent.is_some_and(|parent| self.is_within(parent, ancestor))
    }

    /// A path that leaves the crate has no target. One has several if `cfg` chooses among them, or if a module and a
    /// function share a name.
    fn resolve(&mut self, from: ModuleId, path: &[String]) -> Vec<Target> {
        let mut targets = vec![Target::Module(from)];
        for (depth, segment) in path.iter().enumerate() {
            let has_module = targets.iter().any(|target| matches!(target, Target::Module(_)));
            if !has_module {
                // The rest names a variant or a method of the item.
                break;
            }
            let mut next = Vec::new();
            for target in targets {
                if let Target::Module(module) = target {
                    let found = self.look_up(module, segment);
                    // The code compiles, so a name that a module seems to lack was defined there by a macro.
                    if found.is_empty() && depth > 0 && !self.imports_name(module, segment) {
                        next.push(Target::Item(module, segment.clone()));
                    }
                    next.extend(found);
                }
            }
            targets = next;
        }
        targets
    }

    fn imports_name(&self, module: ModuleId, name: &str) -> bool {
        self.modules[module].mentions.uses.iter().any(|import| import.name.as_deref() == Some(name))
    }

    fn look_up(&mut self, id: ModuleId, name: &str) -> Vec<Target> {
        let module = &self.modules[id];
        match name {
            "crate" => return vec![Target::Module(ROOT)],
            "self" => return vec![Target::Module(id)],
            "super" => return module.parent.map(Target::Module).into_iter().collect(),
            _ => {}
        }
        let children = module.children.iter().filter(|(child_name, _)| child_name == name);
        let mut found: Vec<Target> = children.map(|(_, child)| Target::Module(*child)).collect();
        if module.items.iter().any(|item| item == name) {
            found.push(Target::Item(id, name.into()));
        }
        let look_up = (id, name.to_owned());
        if self.in_progress.contains(&look_up) {
            return found;
        }
        self.in_progress.push(look_up);
        for import in module.mentions.uses.iter().filter(|import| import.name.as_deref() == Some(name)) {
            found.extend(self.resolve(id, &import.target.path));
        }
        if found.is_empty() && !self.imports_name(id, name) {
            found = self.look_up_in_globs(id, name);
        }
        self.in_progress.pop();
        found
    }

    fn look_up_in_globs(&mut self, id: ModuleId, name: &str) -> Vec<Target> {
        let mut found = Vec::new();
        for glob in self.modules[id].mentions.uses.iter().filter(|import| import.name.is_none()) {
            for target in self.resolve(id, &glob.target.path) {
                if let Target::Module(source) = target {
                    found.extend(self.look_up(source, name));
                }
            }
        }
        found
    }
}
