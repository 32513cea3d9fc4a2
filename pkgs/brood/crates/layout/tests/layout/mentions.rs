//! Collects the paths that a piece of code mentions, without yet knowing where they lead.

use proc_macro2::{Spacing, TokenStream, TokenTree};
use syn::visit::{self, Visit};
use syn::{Attribute, Expr, Ident, ImplItem, Item, ItemImpl, Meta, Type, UseTree, Visibility};

/// A path's segments.
pub type Segments = Vec<String>;

pub struct Mention {
    pub path: Segments,
    pub line: usize,
}

/// One leaf of a `use` tree.
pub struct Use {
    pub target: Mention,
    /// The name that it brings into scope. A glob has none.
    pub name: Option<String>,
    pub is_public: bool,
}

/// A method of the type at `owner`.
pub struct Method {
    pub owner: Segments,
    pub name: String,
    pub line: usize,
}

/// All that one module's own code mentions. A `use` within a function counts for the whole module.
#[derive(Default)]
pub struct Mentions {
    pub uses: Vec<Use>,
    pub paths: Vec<Mention>,
    /// The methods in its `impl` blocks, other than those of traits.
    pub defined_methods: Vec<Method>,
    /// The methods that it calls on `self` or `Self`.
    pub called_methods: Vec<Method>,
    /// What `Self` is, while an `impl` block is being read.
    self_type: Option<Segments>,
}

pub fn is_for_tests(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|attribute| match &attribute.meta {
        Meta::List(list) if list.path.is_ident("cfg") => {
            let condition = list.tokens.to_string().replace(' ', "");
            condition == "test" || condition.starts_with("all(test,")
        }
        other => other.path().segments.last().is_some_and(|last| last.ident == "test"),
    })
}

fn attributes_of(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}

fn segments(path: &syn::Path) -> Segments {
    path.segments.iter().map(|segment| segment.ident.to_string()).collect()
}

fn line_of(ident: &Ident) -> usize {
    ident.span().start().line
}

impl Mentions {
    fn note_path(&mut self, path: Segments, line: usize) {
        match &path[..] {
            [owner, name] if owner == "Self" => self.note_call_on_self(name.clone(), line),
            _ => self.paths.push(Mention { path, line }),
        }
    }

    fn note_call_on_self(&mut self, name: String, line: usize) {
        if let Some(owner) = self.self_type.clone() {
            self.called_methods.push(Method { owner, name, line });
        }
    }

    fn note_use(&mut self, mut path: Segments, tree: &UseTree, is_public: bool) {
        let (last, alias) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.note_use(path, &step.tree, is_public);
            }
            UseTree::Group(group) => {
                for tree in &group.items {
                    self.note_use(path.clone(), tree, is_public);
                }
                return;
            }
            UseTree::Glob(glob) => {
                let line = glob.star_token.span.start().line;
                return self.uses.push(Use { target: Mention { path, line }, name: None, is_public });
            }
            UseTree::Name(leaf) => (&leaf.ident, None),
            UseTree::Rename(leaf) => (&leaf.ident, Some(leaf.rename.to_string())),
        };
        if last != "self" {
            path.push(last.to_string());
        }
        let name = alias.or_else(|| path.last().cloned());
        self.uses.push(Use { target: Mention { path, line: line_of(last) }, name, is_public });
    }

    /// Finds paths in the arguments of a macro or an attribute, which need not be valid Rust.
    fn scan(&mut self, tokens: TokenStream) {
        let tokens = Vec::from_iter(tokens);
        let mut rest = &tokens[..];
        while let [first, tail @ ..] = rest {
            rest = tail;
            match first {
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Ident(ident) => rest = self.scan_path(ident, tail),
                TokenTree::Punct(dot) if dot.as_char() == '.' => match tail {
                    // A range's second dot may be followed by a path.
                    [TokenTree::Punct(_), tail @ ..] if dot.spacing() == Spacing::Joint => rest = tail,
                    // A field or a method is no path.
                    [TokenTree::Ident(_), tail @ ..] => rest = tail,
                    _ => {}
                },
                _ => {}
            }
        }
    }

    /// Notes the path that starts with `first`, and returns the tokens after it.
    fn scan_path<'a>(&mut self, first: &Ident, mut rest: &'a [TokenTree]) -> &'a [TokenTree] {
        use TokenTree::{Group, Ident, Punct};
        let mut path = vec![first.to_string()];
        while let [Punct(one), Punct(two), Ident(next), tail @ ..] = rest
            && [one.as_char(), two.as_char()] == [':', ':']
        {
            path.push(next.to_string());
            rest = tail;
        }
        match rest {
            [Punct(dot), Ident(method), Group(_), ..] if first == "self" && dot.as_char() == '.' => {
                self.note_call_on_self(method.to_string(), line_of(method));
            }
            _ => self.note_path(path, line_of(first)),
        }
        rest
    }

    /// Serde takes the paths of functions, modules and types as strings.
    fn scan_serde(&mut self, tokens: TokenStream) {
        const KEYS: &[&str] = &[
            "with",
            "serialize_with",
            "deserialize_with",
            "default",
            "skip_serializing_if",
            "from",
            "try_from",
            "into",
        ];
        for window in Vec::from_iter(tokens).windows(3) {
            if let [TokenTree::Ident(key), _, TokenTree::Literal(value)] = window
                && KEYS.iter().any(|known| key == known)
                && let Ok(path) = syn::parse_str(value.to_string().trim_matches('"'))
            {
                let mut path = segments(&path);
                if key == "with" {
                    path.push("deserialize".into());
                }
                self.note_path(path, line_of(key));
            }
        }
    }
}

impl Visit<'_> for Mentions {
    fn visit_item(&mut self, item: &Item) {
        if is_for_tests(attributes_of(item)) {
            return;
        }
        match item {
            Item::Use(item) if item.leading_colon.is_some() => {}
            Item::Use(item) => {
                self.note_use(Vec::new(), &item.tree, !matches!(item.vis, Visibility::Inherited))
            }
            _ => visit::visit_item(self, item),
        }
    }

    fn visit_item_impl(&mut self, block: &ItemImpl) {
        let own_type = match &*block.self_ty {
            Type::Path(own_type) => Some(segments(&own_type.path)),
            _ => None,
        };
        for item in &block.items {
            if let ImplItem::Fn(method) = item
                && block.trait_.is_none()
                && let Some(owner) = own_type.clone()
            {
                let name = &method.sig.ident;
                self.defined_methods.push(Method { owner, name: name.to_string(), line: line_of(name) });
            }
        }
        let outer = std::mem::replace(&mut self.self_type, own_type);
        visit::visit_item_impl(self, block);
        self.self_type = outer;
    }

    fn visit_impl_item_fn(&mut self, method: &syn::ImplItemFn) {
        if !is_for_tests(&method.attrs) {
            visit::visit_impl_item_fn(self, method);
        }
    }

    fn visit_expr_method_call(&mut self, call: &syn::ExprMethodCall) {
        if matches!(&*call.receiver, Expr::Path(receiver) if receiver.path.is_ident("self")) {
            self.note_call_on_self(call.method.to_string(), line_of(&call.method));
        }
        visit::visit_expr_method_call(self, call);
    }

    fn visit_path(&mut self, path: &syn::Path) {
        if path.leading_colon.is_none() {
            self.note_path(segments(path), line_of(&path.segments[0].ident));
        }
        visit::visit_path(self, path);
    }

    fn visit_macro(&mut self, call: &syn::Macro) {
        self.visit_path(&call.path);
        self.scan(call.tokens.clone());
    }

    fn visit_attribute(&mut self, attribute: &Attribute) {
        match &attribute.meta {
            Meta::List(list) if list.path.is_ident("serde") => self.scan_serde(list.tokens.clone()),
            Meta::List(list) => self.scan(list.tokens.clone()),
            _ => {}
        }
    }
}
