//! Reads a crate's tree of modules, leaving out what is compiled only for tests.

use crate::mentions::{Mentions, is_for_tests};
use std::fs;
use std::path::{Path, PathBuf};
use syn::visit::Visit;
use syn::{Expr, ExprLit, Item, ItemMod, Lit};

/// A module's place in the list that [`modules`] returns.
pub type ModuleId = usize;
pub const ROOT: ModuleId = 0;

#[derive(Default)]
pub struct Module {
    /// The file that holds it, from the crate's folder of sources. An inline module shares its parent's.
    pub file: String,
    pub parent: Option<ModuleId>,
    pub children: Vec<(String, ModuleId)>,
    /// The names of the items that it defines itself.
    pub items: Vec<String>,
    pub mentions: Mentions,
}

/// The files from which the compiler starts.
pub fn roots(sources: &Path) -> Vec<PathBuf> {
    let mut roots = vec![sources.join("lib.rs"), sources.join("main.rs")];
    for program in fs::read_dir(sources.join("bin")).into_iter().flatten() {
        let path = program.unwrap().path();
        roots.push(if path.is_dir() { path.join("main.rs") } else { path });
    }
    roots.retain(|root| root.exists());
    roots
}

pub fn modules(sources: &Path, root: &Path) -> Vec<Module> {
    let mut reader = Reader { sources, modules: Vec::new() };
    reader.read_file(None, root, root.parent().unwrap());
    reader.modules
}

struct Reader<'a> {
    sources: &'a Path,
    modules: Vec<Module>,
}

impl Reader<'_> {
    /// The files of the module's children lie in `folder`.
    fn read_file(&mut self, parent: Option<ModuleId>, file: &Path, folder: &Path) -> ModuleId {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        let mut syntax = syn::parse_file(&text).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
        if is_for_tests(&syntax.attrs) {
            syntax.items.clear();
        }
        self.read_items(parent, file, folder, &syntax.items)
    }

    fn read_items(
        &mut self,
        parent: Option<ModuleId>,
        file: &Path,
        folder: &Path,
        items: &[Item],
    ) -> ModuleId {
        let id = self.modules.len();
        let short_name = file.strip_prefix(self.sources).unwrap_or(file).display().to_string();
        self.modules.push(Module { file: short_name, parent, ..Module::default() });
        for item in items {
            match item {
                Item::Mod(child) if is_for_tests(&child.attrs) => {}
                Item::Mod(child) => {
                    let child_id = self.read_child(id, file, folder, child);
                    self.modules[id].children.push((child.ident.to_string(), child_id));
                }
                _ => {
                    self.modules[id].items.extend(name_of(item));
                    self.modules[id].mentions.visit_item(item);
                }
            }
        }
        id
    }

    fn read_child(&mut self, parent: ModuleId, file: &Path, folder: &Path, child: &ItemMod) -> ModuleId {
        let own_folder = folder.join(child.ident.to_string().trim_start_matches("r#"));
        if let Some((_, items)) = &child.content {
            return self.read_items(Some(parent), file, &own_folder, items);
        }
        if let Some(path) = path_attribute(child) {
            let own_file = file.with_file_name(path);
            return self.read_file(Some(parent), &own_file, own_file.parent().unwrap());
        }
        let flat_file = own_folder.with_extension("rs");
        let own_file = if flat_file.exists() { flat_file } else { own_folder.join("mod.rs") };
        self.read_file(Some(parent), &own_file, &own_folder)
    }
}

fn path_attribute(module: &ItemMod) -> Option<String> {
    let attribute = module.attrs.iter().find(|attribute| attribute.path().is_ident("path"))?;
    match &attribute.meta.require_name_value().ok()?.value {
        Expr::Lit(ExprLit { lit: Lit::Str(path), .. }) => Some(path.value()),
        _ => None,
    }
}

fn name_of(item: &Item) -> Option<String> {
    let name = match item {
        Item::Const(item) => &item.ident,
        Item::Enum(item) => &item.ident,
        Item::Fn(item) => &item.sig.ident,
        Item::Macro(item) => item.ident.as_ref()?,
        Item::Static(item) => &item.ident,
        Item::Struct(item) => &item.ident,
        Item::Trait(item) => &item.ident,
        Item::Type(item) => &item.ident,
        Item::Union(item) => &item.ident,
        _ => return None,
    };
    Some(name.to_string())
}
