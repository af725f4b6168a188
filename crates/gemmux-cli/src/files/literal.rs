//! The Python literal in an `.npy` header.

use anyhow::{Result, anyhow, ensure};
use py_literal::Value;

/// An array of numbers has 2. The parser's time doubles with each that is nested.
const MAX_BRACKETS: usize = 10;

pub(super) fn parse(text: &str) -> Result<Value> {
    let (plain, brackets) = simplified(text);
    ensure!(brackets <= MAX_BRACKETS, "its type is a record, not a number");
    // The parser's own message is a drawing of several lines, which quotes the text unescaped.
    plain.trim().parse().map_err(|_| anyhow!("its header is damaged: {:?}", text.trim()))
}

/// Removes what Python reads and `py_literal` doesn't: line breaks, comments, the prefixes of
/// strings, and the `L` after Python 2's integers. It also counts the opening brackets.
fn simplified(text: &str) -> (String, usize) {
    let (mut plain, mut brackets, mut quote) = (String::new(), 0, None);
    let mut rest = text.chars().peekable();
    while let Some(next) = rest.next() {
        match (quote, next) {
            (Some(_), '\\') => plain.extend([next].into_iter().chain(rest.next())),
            (Some(end), _) => {
                quote = (next != end).then_some(end);
                plain.push(next);
            }
            (None, '\'' | '"') => {
                quote = Some(next);
                plain.push(next);
            }
            (None, '#') => while rest.next_if(|it| !matches!(it, '\n' | '\r')).is_some() {},
            (None, '\\') if matches!(rest.peek(), Some('\n' | '\r')) => {}
            (None, '\n' | '\r') => plain.push(' '),
            (None, 'u' | 'U' | 'r' | 'R') if matches!(rest.peek(), Some('\'' | '"')) => {}
            (None, 'L') if plain.trim_end().ends_with(|it: char| it.is_ascii_hexdigit()) => {
                plain.push(' ');
            }
            (None, _) => {
                brackets += usize::from("[({".contains(next));
                plain.push(next);
            }
        }
    }
    (plain, brackets)
}
