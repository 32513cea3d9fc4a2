//! Wildcards. Every way to match is followed at once, so no pattern makes it backtrack.

#[derive(Clone, Debug, PartialEq)]
pub enum Token {
    Char(char),
    /// One character within the ranges, or outside them.
    Class {
        ranges: Vec<(char, char)>,
        outside: bool,
    },
    /// Any text.
    Any,
    /// Any text without a slash.
    Name,
    /// Nothing, or any text that ends with a slash.
    Folders,
}

pub struct Matcher<'a> {
    tokens: &'a [Token],
    /// The tokens that may come next, in order. One past the last stands for a match.
    places: Vec<usize>,
    spare: Vec<usize>,
}

impl<'a> Matcher<'a> {
    pub fn new(tokens: &'a [Token]) -> Self {
        let mut matcher = Self { tokens, places: Vec::new(), spare: Vec::new() };
        matcher.restart();
        matcher
    }

    pub fn restart(&mut self) {
        self.places.clear();
        self.enter(0);
    }

    pub fn matches(&self) -> bool {
        self.places.last() == Some(&self.tokens.len())
    }

    /// How many ways are still open, which is also the cost of the next character.
    pub fn ways(&self) -> usize {
        self.places.len()
    }

    pub fn feed(&mut self, next: char) {
        let mut before = std::mem::replace(&mut self.places, std::mem::take(&mut self.spare));
        for place in before.drain(..) {
            match self.tokens.get(place) {
                Some(Token::Char(wanted)) if *wanted == next => self.enter(place + 1),
                Some(Token::Class { ranges, outside })
                    if ranges.iter().any(|&(low, high)| (low..=high).contains(&next)) != *outside =>
                {
                    self.enter(place + 1);
                }
                Some(Token::Any) => self.enter(place),
                Some(Token::Name) if next != '/' => self.enter(place),
                Some(Token::Folders) if next == '/' => self.enter(place),
                Some(Token::Folders) if self.places.last() < Some(&place) => self.places.push(place),
                _ => {}
            }
        }
        self.spare = before;
    }

    /// Adds a place, and those after it that take no text to reach.
    fn enter(&mut self, mut place: usize) {
        while self.places.last() < Some(&place) {
            self.places.push(place);
            if matches!(self.tokens.get(place), Some(Token::Any | Token::Name | Token::Folders)) {
                place += 1;
            }
        }
    }
}
